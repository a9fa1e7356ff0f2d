"""The compiled runtime as Python sees it: it picks the way to call it that a job needs."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from cudnn_act.backends.cpu import jit, openmp, threads
from cudnn_act.backends.cpu.job import Job
from cudnn_act.backends.cpu.kernel import Frame
from cudnn_act.backends.cpu.runtime import print_runtime, stack_bytes
from cudnn_act.support.caches import built_once

#: A job that is likely to need more stack than this runs on stacks from the heap. It is half of
#: the least that threads commonly have, which is musl's 128 KiB.
STACK_BYTES = 64 << 10
#: Room on such a stack for the C library and for signal handlers.
_STACK_MARGIN = 128 << 10

#: Takes the job's address, the uniforms and the arrays' addresses, packed in a row.
Run: TypeAlias = Callable[[bytes], object]


class Launcher:
    """Its functions release the GIL. It is never unloaded, as the pool sleeps in its code."""

    def __init__(self, target: jit.Target) -> None:
        image = jit.compile_object(print_runtime(target), target, optimise=True)
        others = ("run_with",) if target.is_windows else ("run_with", "retire")
        self._code = code = jit.Code(image, "run", *others)
        self._run: Run = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(code.address)
        #: The address of ``run_with``, for compiled callers of a job that ``fits_on_stack``.
        self.address = code.addresses["run_with"]
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 3)
        self._run_with = prototype(self.address)
        if hasattr(os, "register_at_fork"):
            # From 3.12 on, Python warns a program that forks while it has threads.
            os.register_at_fork(before=ctypes.CFUNCTYPE(None)(code.addresses["retire"]))

    def choose(self, job: Job, frame: Frame, setting: Callable[[], int] | None) -> Run:
        """What runs ``job``. ``setting`` gives the thread count of the arrays' library."""
        several, fits, run_with = job.threads > 1, fits_on_stack(job, frame), self._run_with
        if several:
            openmp.look_for_team()
        if fits and not (several and setting):
            return self._run
        if fits:
            return lambda call: run_with(call, threads.limit(setting), 0, 0)
        size, most = stack_bytes(job) + frame.most + _STACK_MARGIN, job.items if several else 1

        def run(call: bytes) -> None:
            limit = threads.limit(setting)
            stacks = np.empty((min(limit, most), size), np.uint8)
            run_with(call, limit, stacks.ctypes.data, size)

        return run


def fits_on_stack(job: Job, frame: Frame) -> bool:
    return stack_bytes(job) + frame.likely <= STACK_BYTES


@built_once(None)
def launcher(target: jit.Target) -> Launcher:
    return Launcher(target)
