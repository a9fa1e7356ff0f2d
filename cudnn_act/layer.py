"""``ca.Layer``: an op by its ONNX or OpenCV name, with its parameters and its own weights."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cudnn_act import ops
from cudnn_act.arrays import library_of
from cudnn_act.arrays.numpy_arrays import LIBRARY as NUMPY
from cudnn_act.arrays.torch_compiler import untraced
from cudnn_act.fixed import FixedOp, normalise
from cudnn_act.op import Op

_OPS: dict[str, Op] = {normalise(name): getattr(ops, name) for name in ops.__all__}
#: The ONNX and OpenCV names that are not an op's own, letter case and underscores aside.
_ALIASES = {
    "absval": "abs",
    "bnll": "softplus",
    "channelsprelu": "prelu",
    "geluapproximation": "gelu",
    "pow": "power",
    "scale": "scaleshift",
    "min": "minimum",
    "max": "maximum",
}
_WEIGHTS = ("weights", "bias", "slope")
_WEIGHTED = (ops.scale_shift, ops.prelu)


class Layer(FixedOp):
    """An op with its parameters fixed, named as here, in ONNX or in OpenCV.

    It copies its weights when it is made, and uploads them once to each device that it runs on.
    A ``"Scale"`` layer with neither weights nor bias takes its weights as a second input.

    >>> with ca.Layer("PReLU", slope=[0.1, 0.2]) as layer:
    ...     layer.forward(np.array([[-1.0, -1.0]]))
    array([[-0.1, -0.2]])
    """

    def __init__(self, name: str, **parameters: Any) -> None:
        op = _find(name)
        inputs = op._definition.required
        if normalise(name) == "geluapproximation":
            parameters.setdefault("approximate", "tanh")
        if op in _WEIGHTED:
            given = [key for key in _WEIGHTS if parameters.get(key) is not None]
            inputs = 1 if given or op is ops.prelu else 2
            if inputs == 2:
                parameters.pop("weights", None)
            parameters |= {key: _host_copy(parameters[key]) for key in given}
        self._fix(op, inputs, (), parameters)
        is_array = [isinstance(value, np.ndarray) and op in _WEIGHTED for value in self._parameters]
        self._validate(
            tuple(
                np.zeros((), value.dtype) if array else value
                for value, array in zip(self._parameters, is_array, strict=True)
            )
        )
        self._has_weights = any(is_array)
        self._uploading = threading.Lock()
        self._own({}, dict.clear)

    @untraced
    def forward(
        self, *inputs: Any, out: Any = None, stream: object = None, backend: str | None = None
    ) -> Any:
        """The layer's result."""
        return self._op._forward(self._arguments(inputs), out, stream, backend)

    __call__ = forward

    @untraced
    def backward(
        self,
        dy: Any,
        *inputs: Any,
        wrt: str | tuple[str, ...] | None = None,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
    ) -> Any:
        """The gradient for the first input, or for the inputs and weights named in ``wrt``."""
        return self._op._backward(dy, self._arguments(inputs), wrt, out, stream, backend)

    def flops(self, shape: Sequence[int]) -> int:
        """An estimate of the floating-point operations of ``forward`` on float32 of this shape."""
        self._owner.get()
        stand_ins = self._stand_ins(_sizes(shape), np.float32)
        (step,) = self._op._dry_run((*stand_ins, *self._parameters)).steps
        return step.flops

    def _arguments(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        uploaded = self._owner.get()
        if len(inputs) != self._inputs:
            names = ", ".join(self._op._names[: self._inputs])
            raise TypeError(f"this layer takes the inputs ({names}), got {len(inputs)} of them")
        library = library_of(inputs[0]) if self._has_weights else None
        if library is None:
            return inputs + self._parameters
        key = library, library.locate(inputs[0])
        if key not in uploaded:
            with self._uploading:
                if key not in uploaded:
                    uploaded[key] = tuple(
                        library.upload(value, inputs[0]) if isinstance(value, np.ndarray) else value
                        for value in self._parameters
                    )
        result: tuple[Any, ...] = inputs + uploaded[key]
        return result


def _find(name: str) -> Op:
    if not isinstance(name, str):
        raise TypeError(f"a layer's name must be a string, got {name!r}")
    key = normalise(name)
    if (op := _OPS.get(_ALIASES.get(key, key))) is None:
        raise ValueError(f"there is no layer {name!r}; choose from {', '.join(ops.__all__)}")
    return op


def _sizes(shape: Any) -> tuple[int, ...]:
    """A model's shape may have None, a name or -1 for a size that is not known yet."""
    complaint = f"shape must be a sequence of integers that are 0 or more, got {shape!r}"
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(complaint) from None
    if any(size < 0 for size in sizes):
        raise ValueError(complaint)
    return sizes


def _host_copy(weights: Any) -> Any:
    """A private NumPy copy of any array. A number stays one."""
    library = None if isinstance(weights, np.generic) else library_of(weights)
    if library is None:
        return weights
    return NUMPY.view(library.download(weights), False).array.copy()
