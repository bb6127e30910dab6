"""Create the background threads that run inside a job's process."""

import signal
import threading
from collections.abc import Callable

THREAD_NAME = "jobwatch"


def create_daemon_thread(target: Callable[[], object]) -> threading.Thread:
    """Return an unstarted daemon thread that runs `target` with all signals blocked.

    Otherwise a signal that the job has blocked would be delivered to this thread and terminate the process.
    """
    parent_thread_id = threading.get_native_id()

    def run_target() -> None:
        # Under gevent, this is a greenlet on the job's thread, whose mask must not change. Windows has no signal masks.
        if threading.get_native_id() != parent_thread_id and hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        target()

    return threading.Thread(target=run_target, name=THREAD_NAME, daemon=True)
