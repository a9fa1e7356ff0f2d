"""The operator by which torch's compiler records a call, and runs it later.

One operator serves every op and its gradient. Its first argument is a key to the rest of the call,
which only this process knows. No saved program has it, since export records torch's own ops.
"""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.arrays.torch_tensors import TO_TORCH, is_tracked
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.builtin import BuiltIn
from cudnn_act.calls.operation import Operation, Values
from cudnn_act.frameworks.template import CallTemplate, Hole
from cudnn_act.torch.tensors import TENSORS, check_devices, is_number, selecting, settled

LIBRARY = torch.library.Library("cudnn_act", "DEF")

#: A graph can hold a Python object only as text. It may outlive the object, so these stay for good.
_OBJECTS: dict[str, Any] = {}
_KEYS: dict[int, str] = {}


def key_for(value: object) -> str:
    """The text that stands for ``value`` in a graph.

    torch caches compiled graphs on disk. So only a built-in op has the same key in every process.
    """
    if id(value) not in _KEYS:
        name = getattr(value, "name", None) or getattr(value, "__name__", "")
        if not (isinstance(value, Operation) and type(value.definition) is BuiltIn):
            name = f"{name} {uuid.uuid4().hex}"
        _OBJECTS.setdefault(key := f"cudnn_act: {name}", value)
        _KEYS[id(value)] = key
    return _KEYS[id(value)]


def from_key(key: object) -> Any:
    """The object that ``key`` stands for. Anything that is no key stands for itself."""
    return _OBJECTS.get(key, key) if isinstance(key, str) else key


def forward(operation: Operation, values: Values, backend: str | None) -> object:
    is_tuple = TENSORS.trace(operation, values := settled(operation, values)).is_tuple
    results = backward(operation, (), is_tuple, values, (), backend)
    return results if is_tuple else results[0]


def backward(
    operation: Operation,
    dys: Values,
    is_tuple: bool,
    values: Values,
    wrt: tuple[str, ...],
    backend: str | None,
) -> tuple[Tensor, ...]:
    both = dys + settled(operation, values)
    fixed = {len(dys) + n for n in selecting(operation, both[len(dys) :])}
    passed = [is_number(value) and n not in fixed for n, value in enumerate(both)]
    template = tuple(
        Hole.ARRAY if isinstance(value, Tensor) else Hole.NUMBER if is_passed else value
        for value, is_passed in zip(both, passed, strict=True)
    )
    call = CallTemplate(operation, template, backend, wrt, is_tuple)
    shown = [key_for(v) if callable(v) and not isinstance(v, type) else v for v in template]
    key = f"{key_for(operation)} {shown} {backend} {call.wrt}"
    _OBJECTS.setdefault(key, call)
    tensors = [value for value in both if isinstance(value, Tensor)]
    numbers = [
        n if isinstance(n, int | torch.SymInt | torch.SymFloat) else float(n)  # type: ignore[arg-type]
        for n in itertools.compress(both, passed)
    ]
    return tuple(torch.ops.cudnn_act.call(key, tensors, numbers))


@untraced
def _run(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """It allocates as the fake call does, so that the strides are those that the compiler saw."""
    call: CallTemplate = from_key(key)
    return list(call.run(call.fill(tensors, numbers), _allocate(key, tensors, numbers)))


@untraced
def _redispatch(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    """Call the op anew, so that autograd or a transform of a recorded graph sees it."""
    call: CallTemplate = from_key(key)
    return list(call.run(call.fill(tensors, numbers)))


@untraced
def _track(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> Any:
    if any(map(is_tracked, tensors)):
        return _redispatch(key, tensors, numbers)
    with PRIVATE.below_autograd():
        return torch.ops.cudnn_act.call(key, tensors, numbers)


def _allocate(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    call: CallTemplate = from_key(key)
    values: Any = call.split(call.fill(tensors, numbers))[1]
    if call.wrt:
        return [torch.empty_like(values[call.operation.names.index(name)]) for name in call.wrt]
    trace, shapes, _ = call.operation.infer(TENSORS.abstracted(values))
    model = values[(trace.floats or trace.positions)[0]]
    return [
        torch.empty_like(model, dtype=TO_TORCH[dtype])
        if model.ndim == len(shape) and model.shape == shape
        else model.new_empty(shape, dtype=TO_TORCH[dtype])
        for shape, dtype in zip(shapes, trace.dtypes, strict=True)
    ]


def _fake(key: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> list[Tensor]:
    check_devices(tensors)
    return _allocate(key, tensors, numbers)


LIBRARY.define(
    "call(str key, Tensor[] tensors, Scalar[] numbers) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("call", _run, "CompositeExplicitAutograd")
LIBRARY.impl("call", _track, "Autograd")
LIBRARY.impl("call", _redispatch, "FuncTorchDynamicLayerFrontMode")
torch.library.register_fake("cudnn_act::call", _fake, lib=LIBRARY)
