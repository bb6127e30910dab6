"""Test the `Monitor` API against a real Redis."""

import asyncio
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta

import pytest
import redis

from jobwatch_exporter import Monitor
from jobwatch_exporter.client import outbox
from jobwatch_exporter.model.job_declarations import JOB_DECLARATIONS
from tests.support.client_processes import CAPTURE_OPTIONS, DELIVERY_TIMEOUT, spawn_python, wait_for_result
from tests.support.helpers import read_run_record, wait_until


@pytest.fixture
def monitor(redis_url, monkeypatch):
    """A monitor that waits until each report is stored."""
    monkeypatch.setattr(outbox, "SEND_WAIT_TIMEOUT", DELIVERY_TIMEOUT)
    return Monitor()


@pytest.fixture
def read_run_counts(client):
    def read_run_counts(shard_name="job"):
        record = read_run_record(client, shard_name)
        return len(record.get("open", ())), record.get("successes", 0), record.get("failures", 0)

    return read_run_counts


def test_run_block_is_open_until_exit_then_counted(monitor, read_run_counts):
    with monitor.run("job", shard="0=Beijing"):
        assert read_run_counts("job:0=Beijing") == (1, 0, 0)
    assert read_run_counts("job:0=Beijing") == (0, 1, 0)


def test_return_values_and_exceptions_propagate(monitor, read_run_counts):
    error = KeyError("mine")

    @monitor.job("job", cron="not even a schedule")
    def run_job(should_fail):
        """Docs."""
        if should_fail:
            raise error
        return run_job

    assert (run_job(False), run_job.__name__, run_job.__doc__) == (run_job, "run_job", "Docs.")
    with pytest.raises(KeyError) as exc_info:
        run_job(True)
    assert (exc_info.value, error.__context__, read_run_counts()) == (error, None, (0, 1, 1))


@pytest.mark.parametrize(("exit_code", "expected_counts"), [(None, (0, 1, 0)), (0, (0, 1, 0)), (3, (0, 0, 1))])
def test_sys_exit_outcome_depends_on_exit_code(monitor, read_run_counts, exit_code, expected_counts):
    with pytest.raises(SystemExit), monitor.run("job"):
        sys.exit(exit_code)
    assert read_run_counts() == expected_counts


def test_shard_is_resolved_from_call_arguments(monitor, read_run_counts):
    job_with_shard_arg = monitor.job("job", shard_arg="region")(lambda day, region="eu": day)
    job_with_shard_callable = monitor.job("job", shard=lambda number: number % 2)(lambda number: number)
    assert (
        job_with_shard_arg(1),
        job_with_shard_arg(2, "us"),
        job_with_shard_arg(3, region="us"),
        job_with_shard_callable(4),
    ) == (1, 2, 3, 4)
    assert [read_run_counts(f"job:{shard}")[1] for shard in ("eu", "us", 0)] == [1, 2, 1]


def test_invalid_name_or_shard_warns_and_job_runs(monitor, caplog):
    assert monitor.job("a{b}")(lambda: 1)() == 1
    assert monitor.job("job", shard=lambda: 1 / 0)(lambda: 2)() == 2
    assert ["may not contain" in message for message in caplog.messages] == [True, False]


def test_decorated_methods_and_classes_are_reported(monitor, read_run_counts):
    @monitor.job("job")
    class Task:
        def run(self):
            return 1

        @monitor.job("job")
        @classmethod
        def clean(cls):
            return cls

    assert (Task().run(), Task.clean(), read_run_counts()) == (1, Task, (0, 2, 0))


def test_generator_iteration_is_one_run(monitor, read_run_counts):
    @monitor.job("job")
    def generate_values():
        yield read_run_counts()

    @monitor.job("job")
    async def generate_values_async():
        yield 1
        yield 2

    async def collect_values():
        return [number async for number in generate_values_async()]

    assert (list(generate_values()), asyncio.run(collect_values())) == ([(1, 0, 0)], [1, 2])
    assert wait_until(lambda: read_run_counts() == (0, 2, 0))


def test_coroutine_is_reported_and_cancellation_is_failure(monitor, read_run_counts):
    @monitor.job("job")
    async def run_job(seconds):
        return await asyncio.sleep(seconds, "done")

    async def main():
        assert await run_job(0) == "done"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run_job(99), 0.01)

    asyncio.run(main())
    assert inspect.iscoroutinefunction(run_job)
    assert wait_until(lambda: read_run_counts() == (0, 1, 1))


def test_pending_future_times_out_without_being_cancelled(monitor, engine_factory, read_run_counts):
    engine, future = engine_factory("jobs: [{name: job, every: 1h, timeout: 10s}]"), Future()
    assert monitor.watch("job", future) is future
    wait_until(lambda: read_run_counts() == (1, 0, 0))
    assert engine.read_snapshot(evaluation_time=time.time() + 11).shard_views[0].problems == ["timeout"]
    future.set_result(1)
    assert wait_until(lambda: read_run_counts() == (0, 1, 0))


def test_failed_task_still_logs_exception_never_retrieved(monitor, read_run_counts, caplog):
    async def raise_key_error():
        raise KeyError

    async def main():
        await asyncio.wait([monitor.watch("job", asyncio.create_task(raise_key_error()))])

    asyncio.run(main())
    gc.collect()
    assert "never retrieved" in caplog.text
    assert wait_until(lambda: read_run_counts() == (0, 0, 1))


def test_task_result_repr_is_never_called(monitor, read_run_counts):
    repr_calls = []

    class LazyQuerySet:  # like Django's QuerySet, whose repr executes its query
        def __repr__(self):
            repr_calls.append(self)
            return "rows"

    async def main():
        await monitor.watch("job", asyncio.create_task(asyncio.sleep(0, LazyQuerySet())))

    asyncio.run(main())
    assert wait_until(lambda: read_run_counts() == (0, 1, 0))
    assert repr_calls == []


def test_monitor_is_thread_safe(monitor, read_run_counts):
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(monitor.job("job")(abs), range(400))) == 79800
    assert wait_until(lambda: read_run_counts() == (0, 400, 0))


def test_user_supplied_client_is_used_and_not_closed(redis_url, read_run_counts):
    user_client = redis.Redis.from_url(redis_url, decode_responses=True)
    with Monitor(user_client).run("job"):
        pass
    assert wait_until(lambda: read_run_counts() == (0, 1, 0))
    assert user_client.get("JobDownException:job").isdigit()


def test_monitor_per_run_leaks_no_threads(redis_url, read_run_counts):
    initial_threads = set(threading.enumerate())
    for _ in range(20):
        with Monitor().run("job"):
            pass
    assert wait_until(lambda: set(threading.enumerate()) <= initial_threads and read_run_counts() == (0, 20, 0))


def test_long_run_renews_lease(monitor, client, monkeypatch):
    monkeypatch.setattr(outbox, "RENEW_INTERVAL", 0.05)
    with monitor.run("job"):
        [open_run] = read_run_record(client, "job")["open"]
        assert wait_until(lambda: read_run_record(client, "job")["open"][0]["renewed"] > open_run["renewed"])


def test_forked_child_reports_only_child_runs(redis_url, read_run_counts):
    code = """
import os, sys
with monitor.run("parent"):
    if not os.fork():
        with monitor.run("child"):
            pass
        sys.exit(5)
    os.wait()
"""
    assert spawn_python(code, stderr=subprocess.DEVNULL).wait() == 0
    assert (read_run_counts("parent"), read_run_counts("child")) == ((0, 1, 0), (0, 1, 0))


@pytest.mark.parametrize("warning_action", ["default", "error"])
@pytest.mark.parametrize(("job_thread_count", "should_warn"), [(0, False), (1, True)])
def test_fork_warning_is_emitted_only_for_job_threads(redis_url, warning_action, job_thread_count, should_warn):
    code = f"""
import os, threading, warnings
warnings.simplefilter({warning_action!r})
with monitor.run("job"):
    for thread_count in 0, {job_thread_count}:
        if thread_count:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        if not os.fork():
            os._exit(0)
        os.wait()
"""
    exit_status, _, stderr = wait_for_result(spawn_python(code, **CAPTURE_OPTIONS))
    assert ("multi-threaded" in stderr, exit_status) == (should_warn, should_warn and warning_action == "error")


def test_shard_arg_resolves_despite_undefined_annotation(redis_url, read_run_counts):
    @Monitor().job("sync", shard_arg="region")
    def sync_region(region: str, rate: OnlyForTypeCheckers | None = None):  # noqa: F821
        pass

    sync_region("eu")
    assert wait_until(lambda: read_run_counts("sync:eu") == (0, 1, 0))


@pytest.mark.parametrize(
    "code",
    [
        "import os\nwith monitor.run('job'): pass\nos._exit(0)",
        "import os, asyncio\nasyncio.run(monitor.job('job')(asyncio.sleep)(0))\nos._exit(0)",
        "import time, concurrent.futures as f\nmonitor.watch('job', f.ThreadPoolExecutor().submit(time.sleep, 0.1))",
    ],
    ids=["os._exit", "asyncio", "future"],
)
def test_immediate_process_exit_loses_no_report(redis_url, read_run_counts, code):
    assert (spawn_python(code).wait(), read_run_counts()) == (0, (0, 1, 0))


def test_report_time_ignores_reporter_wall_clock(redis_url, client, stopwatch):
    spawn_python("import time\ntime.time = time.time_ns = lambda: 0\nwith monitor.run('job'): pass").wait()
    assert int(client.get("JobDownException:job")) == stopwatch.approx_timestamp(age=0)


def test_killed_process_counts_as_failed_after_lease_expires(redis_url, engine_factory, read_run_counts):
    spawn_python("import os\nwith monitor.run('job'): os.kill(os.getpid(), 9)").wait()
    engine = engine_factory("jobs: [{name: job, every: 1d}]")
    assert engine.read_snapshot(evaluation_time=time.time() + 61).shard_views[0].problems == ["failed"]


def test_eight_concurrent_processes_count_runs_exactly(redis_url, read_run_counts):
    # The default send wait lets a backlog build up, which is then sent in batches. A batch must not time out:
    # with eight writers, its run IDs may have left the deduplication window by the time it is resent.
    code = f"""
from jobwatch_exporter.client import redis_transport
outbox.SEND_WAIT_TIMEOUT = {outbox.SEND_WAIT_TIMEOUT}
redis_transport.SINGLE_SERVER_TIMEOUT = {DELIVERY_TIMEOUT}
monitor = Monitor()
for _ in range(1000):
    with monitor.run("job"): pass
"""
    assert [process.wait() for process in [spawn_python(code) for _ in range(8)]] == [0] * 8
    assert read_run_counts() == (0, 8000, 0)


def test_monitor_import_loads_no_heavy_modules():
    heavy_modules = "{'yaml', 'aiohttp', 'croniter', 'sqlalchemy', 'msgspec', 'jinja2'}"
    assert spawn_python(f"import sys; sys.exit(len({heavy_modules} & sys.modules.keys()))").wait() == 0


def test_first_run_imports_no_modules(redis_url):
    """An import would use up the send wait of the start report, and a fork during an import can deadlock."""
    code = """
import sys
loaded_modules = set(sys.modules)
with monitor.run("job"): pass
print(sorted(sys.modules.keys() - loaded_modules))
"""
    assert wait_for_result(spawn_python(code, **CAPTURE_OPTIONS)) == (0, "[]\n", "")


def test_coroutine_behind_sync_decorator_is_reported_on_completion(monitor, read_run_counts):
    async def raise_key_error():
        raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(monitor.job("job")(lambda: raise_key_error())())
    assert read_run_counts() == (0, 0, 1)


def test_coroutine_closed_before_completion_is_failure(monitor, read_run_counts):
    coroutine = monitor.job("job")(asyncio.sleep)(0)
    coroutine.send(None)
    coroutine.close()
    assert wait_until(lambda: read_run_counts() == (0, 0, 1))


def test_reentered_run_leaves_no_open_run(monitor, read_run_counts):
    run = monitor.run("job")
    with run, run:
        pass
    assert read_run_counts() == (0, 2, 0)


def test_monitor_is_picklable(monitor, read_run_counts):
    with pickle.loads(pickle.dumps(monitor)).run("job"):
        pass
    assert read_run_counts() == (0, 1, 0)


def test_indirect_coroutine_cancelled_before_start_is_failure(monitor, read_run_counts):
    async def main():
        asyncio.create_task(monitor.job("job")(lambda: asyncio.sleep(1))()).cancel()

    asyncio.run(main())
    gc.collect()
    assert wait_until(lambda: read_run_counts() == (0, 0, 1))


def test_tasks_sharing_run_have_separate_durations(monitor, client):
    run = monitor.run("job")

    async def run_job(delay):
        await asyncio.sleep(delay)
        async with run:
            await asyncio.sleep(0.4)

    async def main():
        await asyncio.gather(run_job(0), run_job(0.3))

    asyncio.run(main())
    assert [duration >= 399 for _, duration in read_run_record(client, "job")["recent"]] == [True, True]


def test_decorator_accepts_any_job_setting():
    Monitor().job("off", every=timedelta(hours=1), shards=range(2), disabled=True)(abs)
    assert JOB_DECLARATIONS["builtins", "abs", "off"].settings == {
        "name": "off",
        "every": 3600,
        "shards": [0, 1],
        "disabled": True,
    }
