"""The operator by which torch's compiler records a call, and runs it later.

One operator serves every op and its gradient. Its first argument is a key to the rest of the call,
which only this process knows. No saved program has it, since export records torch's own ops.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_tensors import TO_TORCH, is_tracked
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.operation import Operation, Values
from cudnn_act.torch import keys
from cudnn_act.torch.tensors import TENSORS, check_devices, is_number, selecting, settled

LIBRARY = torch.library.Library("cudnn_act", "DEF")


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors and numbers."""

    operation: Operation
    #: Each dy and then the arguments. ``Tensor`` and ``float`` mark the operator's own.
    template: Values
    backend: str | None
    #: For gradients, the positions of their arguments.
    wrt: tuple[int, ...]
    #: Whether the formula returns a tuple.
    is_tuple: bool

    def _split(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> tuple[Values, Values]:
        """Each dy, and the arguments."""
        given: dict[object, object] = {Tensor: iter(tensors), float: iter(numbers)}
        both = tuple(next(given[v]) if v in (Tensor, float) else v for v in self.template)  # type: ignore[call-overload]
        count = len(both) - len(self.operation.names)
        return both[:count], both[count:]

    def allocate(self, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
        """Real calls allocate here too, so that their strides are those that the compiler saw."""
        values = self._split(tensors, numbers)[1]
        if self.wrt:
            return [torch.empty_like(values[n]) for n in self.wrt]  # type: ignore[arg-type]
        trace, shape, _ = self.operation.infer(TENSORS.abstracted(values))
        model = values[(trace.floats or trace.positions)[0]]
        assert isinstance(model, Tensor)
        if model.ndim != len(shape) or model.shape != shape:
            return [model.new_empty(shape, dtype=TO_TORCH[dtype]) for dtype in trace.dtypes]
        return [torch.empty_like(model, dtype=TO_TORCH[dtype]) for dtype in trace.dtypes]

    def run(
        self, tensors: Sequence[Tensor], numbers: Sequence[float], out: list[Tensor] | None
    ) -> list[Tensor]:
        (dys, values), operation = self._split(tensors, numbers), self.operation
        if self.wrt:
            dy, names = (
                dys if self.is_tuple else dys[0],
                tuple(operation.names[n] for n in self.wrt),
            )
            return list(operation.backward(dy, values, names, out, None, self.backend))
        if self.is_tuple:
            return list(operation.forward(values, out, None, self.backend))
        return [operation.forward(values, out and out[0], None, self.backend)]


def forward(operation: Operation, values: Values, backend: str | None) -> object:
    is_tuple = TENSORS.trace(operation, values := settled(operation, values)).is_tuple
    results = backward(operation, (), is_tuple, values, (), backend)
    return results if is_tuple else results[0]


def backward(
    operation: Operation,
    dys: Values,
    is_tuple: bool,
    values: Values,
    wrt: Sequence[int],
    backend: str | None,
) -> tuple[Tensor, ...]:
    both = dys + settled(operation, values)
    fixed = {len(dys) + n for n in selecting(operation, both[len(dys) :])}
    passed = [is_number(value) and n not in fixed for n, value in enumerate(both)]
    template = tuple(
        Tensor if isinstance(value, Tensor) else float if is_passed else value
        for value, is_passed in zip(both, passed, strict=True)
    )
    call = _Call(operation, template, backend, tuple(wrt), is_tuple)
    shown = [keys.of(v) if callable(v) and not isinstance(v, type) else v for v in template]
    key = keys.keep(call, f"{keys.of(operation)} {shown} {backend} {call.wrt}")
    tensors = [value for value in both if isinstance(value, Tensor)]
    numbers = [
        n if isinstance(n, int | torch.SymInt | torch.SymFloat) else float(n)  # type: ignore[arg-type]
        for n in itertools.compress(both, passed)
    ]
    return tuple(torch.ops.cudnn_act.call(key, tensors, numbers))


@untraced
def _run(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    call: _Call = keys.find(key)
    return call.run(tensors, numbers, call.allocate(tensors, numbers))


@untraced
def _take_the_route(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """A recorded graph may be differentiated in turn. Its call then starts over, as an op's."""
    call: _Call = keys.find(key)
    return call.run(tensors, numbers, None)


@untraced
def _track(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Any:
    if any(map(is_tracked, tensors)):
        return _take_the_route(key, tensors, numbers)
    with torch_internals.below_autograd():
        return torch.ops.cudnn_act.call(key, tensors, numbers)


def _allocate(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    check_devices(tensors)
    call: _Call = keys.find(key)
    return call.allocate(tensors, numbers)


LIBRARY.define(
    "call(str key, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
LIBRARY.impl("call", _track, "Autograd")
LIBRARY.impl("call", _take_the_route, "FuncTorchDynamicLayerFrontMode")
torch.library.register_fake("cudnn_act::call", _allocate, lib=LIBRARY)
