"""Running LLVM on a thread of its own.

An exception from a signal handler can strike between any two lines of llvmlite, and then an object
is freed twice. Python runs handlers in the main thread alone, so another thread is safe from them.
That thread also has the deep stack that LLVM needs, however small the caller's is.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cudnn_act.support.caches import COMPILING

P = ParamSpec("P")
T = TypeVar("T")

_STACK_BYTES = 8 << 20


def on_compile_thread(function: Callable[P, T]) -> Callable[P, T]:
    """Each call runs on a new thread. An interrupted caller leaves it to finish alone."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if COMPILING._is_owned():  # type: ignore[attr-defined]
            return function(*args, **kwargs)
        outcome: dict[str, Any] = {}
        finished = threading.Lock()
        finished.acquire()
        task = (functools.partial(function, *args, **kwargs), outcome, finished)
        if _start(task):
            finished.acquire()
            _let_end(outcome["thread"])
        else:
            _perform(*task)
        if "error" in outcome:
            raise outcome.pop("error")
        result: T = outcome["result"]
        return result

    return call


def _start(task: tuple[Callable[[], object], dict[str, Any], threading.Lock]) -> bool:
    """False if no thread can run, as at a limit on their number or late in the program's exit."""
    if sys.is_finalizing():
        return False
    usual: list[int] = []
    with COMPILING:
        try:
            # The size is a setting of the process. It is changed and the old one noted in one C
            # call, so that no signal handler can raise between the two.
            usual.extend(map(_thread.stack_size, [_STACK_BYTES]))
            _thread.start_new_thread(_perform, task)
        except RuntimeError:
            return False
        finally:
            if usual:
                _thread.stack_size(usual[0])
    return True


def _perform(work: Callable[[], object], outcome: dict[str, Any], finished: threading.Lock) -> None:
    outcome["thread"] = threading.get_native_id()
    with COMPILING:
        # A finalizer that ran here could wait for ever for a lock that the caller holds.
        collecting = gc.isenabled()
        gc.disable()
        try:
            outcome["result"] = work()
        except BaseException as error:
            outcome["error"] = error
        finally:
            if collecting:
                gc.enable()
            finished.release()


def _let_end(thread: int) -> None:
    """Wait briefly until the thread is gone, so that the next one takes over its malloc arena.

    Otherwise glibc opens further arenas, and each keeps the most memory that it has ever held.
    """
    if sys.platform == "linux":
        for _ in range(1000):
            if not os.path.exists(f"/proc/self/task/{thread}"):
                return
            time.sleep(5e-5)


class _LastAtExit:
    """Keeps other threads out of LLVM while the process destroys LLVM's global objects.

    ``atexit`` drops this once every handler has run, so handlers can still have kernels compiled.
    """

    def __init__(self) -> None:
        self._process = os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():  # multiprocessing clears the handlers in a new child
            COMPILING.acquire()


atexit.register(id, _LastAtExit())
