"""Wrap a callable or a class so that each call is reported as one run."""

import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from jobwatch_exporter.client.run import Run

# On a class, the first of these methods that exists is wrapped.
ENTRY_METHOD_NAMES = ("run", "execute", "__call__")

Function = Callable[..., Any]
RunFactory = Callable[[Function, tuple[Any, ...], dict[str, Any]], Run]


def wrap_target(target: Any, run_factory: RunFactory) -> Any:
    """Return `target` wrapped so that each call runs inside a `Run` from `run_factory`. A class is changed in place."""
    if isinstance(target, staticmethod | classmethod):
        return type(target)(wrap_target(target.__func__, run_factory))
    if not inspect.isclass(target):
        return functools.wraps(target)(_build_wrapper(target, run_factory))
    for method_name in ENTRY_METHOD_NAMES:
        if any(method_name in vars(base) for base in target.__mro__):
            setattr(target, method_name, wrap_target(inspect.getattr_static(target, method_name), run_factory))
            break
    return target


def _build_wrapper(function: Function, run_factory: RunFactory) -> Function:
    """Return a wrapper of the same kind as `function`: plain, coroutine, generator or async generator.

    Schedulers use `inspect` to decide how to call a function, so the kind must not change.
    """

    async def coroutine_wrapper(*args: Any, **kwargs: Any) -> Any:
        async with run_factory(function, args, kwargs):
            return await function(*args, **kwargs)

    def generator_wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with run_factory(function, args, kwargs):
            return (yield from function(*args, **kwargs))

    async def async_generator_wrapper(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with run_factory(function, args, kwargs):
            inner_generator = function(*args, **kwargs)
            next_item = inner_generator.asend(None)
            while True:  # emulates `yield from`, which async generators do not support
                try:
                    item = await next_item
                except StopAsyncIteration:
                    return
                try:
                    next_item = inner_generator.asend((yield item))
                except BaseException as error:
                    next_item = inner_generator.athrow(error)

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(run := run_factory(function, args, kwargs))
            result = function(*args, **kwargs)
            if not inspect.iscoroutine(result):
                return result
            stack.pop_all()  # another decorator wraps an `async def`: the run ends when the coroutine does
            outer_coroutine = _await_and_finish(run, result)
            weakref.finalize(outer_coroutine, _fail_if_never_started, run, result).atexit = False
            return outer_coroutine

    if inspect.iscoroutinefunction(function):
        return coroutine_wrapper
    if inspect.isasyncgenfunction(function):
        return async_generator_wrapper
    return generator_wrapper if inspect.isgeneratorfunction(function) else sync_wrapper


async def _await_and_finish(run: Run, awaitable: Awaitable[Any]) -> Any:
    async with AsyncExitStack() as stack:
        stack.push_async_exit(run)
        return await awaitable


def _fail_if_never_started(run: Run, coroutine: Coroutine[Any, Any, Any]) -> None:
    """Finish `run` as a failure if `coroutine` was cancelled or garbage-collected before its first step."""
    if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
        coroutine.close()
        run.finish(succeeded=False, wait=False)
