"""Every write of a run by the exporter."""
