"""The Celery integration."""
