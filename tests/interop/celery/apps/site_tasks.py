from celery import Celery, shared_task

from jobwatch_exporter import Monitor

app = Celery("site")
app.config_from_object("django.conf:settings", namespace="CELERY")
Monitor().watch_celery(app)


@shared_task
def return_none(): ...
