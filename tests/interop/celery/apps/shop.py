"""A Celery app with a beat entry for each possible outcome of a run."""

import os
import signal

from celery import Celery
from celery.beat import Scheduler
from celery.exceptions import Ignore, Reject
from celery.schedules import crontab, solar

from jobwatch_exporter import Monitor

app = Celery("shop")
app.conf.timezone = "Europe/Berlin"
Monitor().watch_celery(app, keep_output=True)
Monitor().watch_celery(app)  # a second call must have no effect


@app.task
def return_none(): ...


@app.task
def raise_key_error():
    raise KeyError("no such order")


@app.task(bind=True, max_retries=2, default_retry_delay=0)
def retry_twice(self, should_succeed):
    if not should_succeed or self.request.retries < 2:
        raise self.retry(exc=OSError("try again"))


@app.task
def ignore_message():
    raise Ignore


@app.task(bind=True, acks_late=True)
def reject_message(self):
    raise Reject(requeue=not self.request.delivery_info["redelivered"])


@app.task
def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


@app.task
def enqueue_subtask():
    return_none.delay()


class DueEntriesScheduler(Scheduler):
    """A scheduler whose `schedule`, like RedBeat's, does not list all entries."""

    schedule = property(lambda self: {})


def build_due_entry(task_name, *args):
    """Return an entry that is due immediately, and then not for an hour."""
    return {"task": f"shop.{task_name}", "args": args, "schedule": 3600, "last_run_at": PAST_RUN_TIME}


PAST_RUN_TIME = app.now().replace(year=2020, day=1)
app.conf.beat_schedule = {
    "often": {"task": "shop.return_none", "schedule": 0.5},
    "yearly": {"task": "shop.return_none", "schedule": crontab(0, 6, "mon", "1-7", 8)},
    "sunset": {"task": "shop.return_none", "schedule": solar("sunset", 52, 13)},
    "fails": build_due_entry("raise_key_error"),
    "recovers": build_due_entry("retry_twice", True),
    "gives-up": build_due_entry("retry_twice", False),
    "skips": build_due_entry("ignore_message"),
    "rejects": build_due_entry("reject_message"),
    "dies": build_due_entry("kill_worker"),
    "parent": build_due_entry("enqueue_subtask"),
}
