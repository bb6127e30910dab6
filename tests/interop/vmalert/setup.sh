ensure_programs vmalert=victoria-metrics victoria-metrics=victoria-metrics
