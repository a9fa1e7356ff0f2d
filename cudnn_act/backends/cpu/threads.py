"""How many threads the CPU backend may use."""

from __future__ import annotations

import ctypes
import operator
import os

MOST = 1024


def _default() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if first.isdecimal() and int(first) > 0:
        return min(int(first), MOST)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


#: The runtime reads this at every call, so it also governs plans that already exist.
LIMIT = ctypes.c_int64(_default())


def get_num_threads() -> int:
    """The most threads that one call on the CPU uses.

    The default is ``OMP_NUM_THREADS``, or else the number of cores that the process may run on.
    """
    return LIMIT.value


def set_num_threads(n: int) -> None:
    """Let each call on the CPU use up to ``n`` threads. Results do not depend on it."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, got {n!r}")
    if not 1 <= n <= MOST:
        raise ValueError(f"the number of threads must be from 1 to {MOST}, got {n}")
    LIMIT.value = operator.index(n)
