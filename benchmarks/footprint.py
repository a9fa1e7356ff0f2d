"""What a training step holds, moves and launches. These depend on the device less than speed does.

Bytes and launches leave out matrix products, convolutions and attention. An op moves each of its
tensors once and counts as one launch. That flatters torch's batch norm, which takes several passes.
Each of our kernels counts by itself, and our batch norm takes about a dozen, most of them tiny.
"""

import collections
import ctypes
import gc
import itertools
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.models import Program
from cudnn_act.calls import operation
from cudnn_act.calls.planning import PlanCache
from cudnn_act.calls.runner import Recipe

_PRODUCTS = re.compile(r"(add|badd)?b?mm$|convolution|attention")
#: These only allocate, or give a view without saying so.
_IDLE = re.compile(r"empty|_unsafe_view|_local_scalar_dense")


class _Mallinfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def allocated(device: torch.device) -> int:
    """The bytes in use, by the allocator's own count. On a CPU that needs glibc."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return info.uordblks + info.hblkhd


def memory(loss: Callable[[], Tensor], model: torch.nn.Module) -> dict[str, int]:
    """The bytes that a forward pass leaves held, and the most at any time in the whole step."""
    loss().backward()  # which compiles
    loss()  # which records calls for replay
    device = next(model.parameters()).device
    model.zero_grad()
    gc.collect()
    before = allocated(device)
    value = loss()
    held = allocated(device) - before
    del value
    return {"held": held, "peak": peak(lambda: loss().backward(), device)}


def peak(step: Callable[[], object], device: torch.device) -> int:
    """The most bytes that ``step`` has allocated at any time, by torch's allocator."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = profile.profiler.kineto_results.events()
    own = [
        e for e in events if e.name() == "[memory]" and e.device_type().name == device.type.upper()
    ]
    sizes = (event.nbytes() for event in sorted(own, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(sizes, initial=0))


class Traffic(TorchDispatchMode):
    """Counts torch's ops as they are dispatched, and this library's kernels as they are planned."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: collections.Counter[str] = collections.Counter()
        self.launches: collections.Counter[str] = collections.Counter()
        #: The calls of products, and the arithmetic of those that torch has a formula for.
        self.products = self.flops = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if _PRODUCTS.search(name):
            self.products += 1
            if formula := flop_registry.get(op.overloadpacket):
                self.flops += formula(*args, **(kwargs or {}), out_val=result)
        elif not (op.is_view or _IDLE.search(name)):
            read = args[1:] if name in ("copy_", "fill_", "bernoulli_") else args
            read = () if name.endswith("_like") or name.startswith("new_") else read
            tensors = [t for t in tree_leaves((read, result)) if isinstance(t, Tensor)]
            self._count(name, sum(map(_distinct_bytes, tensors)))
        return result

    def _count(self, name: str, size: int) -> None:
        self.bytes[name] += size
        self.launches[name] += bool(size)

    def of(self, step: Callable[[], object]) -> "Traffic":
        def count(recipe: Recipe) -> None:
            for command in recipe.commands:
                self._count("cudnn_act", command.task.layout.bytes)

        with observing_calls(count), self:
            step()
        return self


def observing_calls(observe: Callable[[Recipe], None]) -> AbstractContextManager[object]:
    """Show ``observe`` each call of this library. Use it under a dispatch mode, where no call is
    replayed and so each looks its runner up.
    """
    find = PlanCache.find
    planners = {
        operation._compile_forward: operation.plan_forward,
        operation._compile_backward: operation.plan_backward,
    }

    def finding(cache: PlanCache, planner: Any, *call: Any) -> Any:
        if planner in planners:
            observe(find(cache, planners[planner], *call))
        return find(cache, planner, *call)

    return mock.patch.object(PlanCache, "find", finding)


def _distinct_bytes(tensor: Tensor) -> int:
    sizes = (n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not n)
    return math.prod(sizes) * tensor.itemsize


def measure(program: Program, *, counts: bool = True) -> dict[str, int]:
    """One training step under bfloat16 autocast. Only eager code's traffic can be counted."""
    found = memory(program.loss, program.model)
    if counts:
        program.model.zero_grad()
        traffic = Traffic().of(lambda: program.loss().backward())
        found |= {"bytes": traffic.bytes.total(), "launches": traffic.launches.total()}
        found["flops"] = traffic.flops
    return found
