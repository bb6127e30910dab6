"""A Celery app with a beat entry for each way of retrying a task, and for each way in which a retry fails to come."""

import sys

from celery import Celery
from celery.exceptions import Ignore, Reject, Retry

from jobwatch_exporter import Monitor

app = Celery("retries")
Monitor().watch_celery(app)
PAST_RUN_TIME = app.now().replace(year=2020, day=1)


def schedule_task(period=3600, **task_options):
    """Return a decorator that defines a bound task, with an entry that is due immediately and then every `period`."""

    def define_task(function):
        task = app.task(bind=True, default_retry_delay=0, **task_options)(function)
        entry = {"task": task.name, "schedule": period, "last_run_at": PAST_RUN_TIME}
        app.conf.beat_schedule[function.__name__] = entry
        return task

    return define_task


@schedule_task(period=2, autoretry_for=[ConnectionError], max_retries=None, retry_kwargs={"countdown": 3600})
def unlimited_retries(self):
    raise ConnectionError


@schedule_task(autoretry_for=[ConnectionError], max_retries=1)
def autoretry(self):
    raise ConnectionError


@schedule_task(max_retries=1)
def without_exc(self):
    try:
        raise KeyError
    except KeyError:
        self.retry()


@schedule_task()
def without_exception(self):
    if not self.request.retries:
        self.retry()


@schedule_task()
def without_throw(self):
    try:
        1 / self.request.retries
    except ZeroDivisionError as error:
        self.retry(exc=error, throw=False)


@schedule_task()
def without_throw_then_ignore(self):
    if not self.request.retries:
        self.retry(throw=False)
        raise Ignore


@schedule_task()
def custom_headers(self):
    if not self.request.retries:
        self.retry(exc=OSError(), headers={"tenant": "a"})


@schedule_task()
def expired_retry(self):
    self.retry(exc=OSError(), expires=PAST_RUN_TIME)


@schedule_task()
def revoked_retry(self):
    app.control.revoke(self.request.id, reply=True, limit=1, timeout=60)
    self.retry(exc=OSError())


@schedule_task()
def retry_without_message(self):
    raise Retry


@schedule_task()
def unpublishable_retry(self):
    self.retry(kwargs={}, exc=OSError(), serializer="missing")


@schedule_task()
def requeue_after_ack(self):
    raise Reject(OSError(), requeue=True)


@app.task
def raise_key_error():
    raise KeyError


@schedule_task()
def replaced(self):
    self.replace(raise_key_error.s())


@schedule_task()
def exits(self):
    sys.exit(0)
