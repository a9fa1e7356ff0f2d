"""How many threads the CPU backend may use."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable

from cudnn_act.backends.cpu import cores
from cudnn_act.backends.cpu.builder import permanent, words
from cudnn_act.errors import shown

MOST = 1024


class Settings(ctypes.Structure):
    """``limit`` is the most threads of a call, and ``chosen`` whether the program has set it."""

    _fields_ = words("limit chosen cores")


def _defaults() -> Settings:
    available = min(cores.available(), MOST)
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    asked = min(int(first), MOST) if first.isdecimal() else 0
    return Settings(limit=asked or available, cores=available)


#: The runtime reads these at every call, so they also govern plans that already exist.
SETTINGS = permanent(_defaults())


def limit(setting: Callable[[], int] | None) -> int:
    """The most threads for a call on the arrays of a library that has this ``setting``."""
    return SETTINGS.limit if setting is None or SETTINGS.chosen else min(setting(), MOST)


def get_num_threads() -> int:
    """The most threads that one call on the CPU uses.

    The default is ``OMP_NUM_THREADS``, or else the number of cores that the process may use, given
    its affinity and its cgroup's quota. Until ``set_num_threads`` is called, calls on tensors
    follow ``torch.get_num_threads()`` instead.
    """
    return int(SETTINGS.limit)


def set_num_threads(n: int) -> None:
    """Let each call on the CPU use up to ``n`` threads. Results do not depend on it."""
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"the number of threads must be an integer, got {shown(n)}")
    if not 1 <= n <= MOST:
        raise ValueError(f"the number of threads must be from 1 to {MOST}, got {shown(n)}")
    SETTINGS.limit, SETTINGS.chosen = operator.index(n), True
