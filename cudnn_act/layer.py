"""``ca.Layer``: an op by its ONNX or OpenCV name, with its parameters and its own weights."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cudnn_act import ops, plan
from cudnn_act.arrays import library_of
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.arguments import as_axes, is_integers
from cudnn_act.calls.operation import Values, Wrt
from cudnn_act.devices.base import StreamLike
from cudnn_act.errors import shown
from cudnn_act.formula.reductions import MOST_AXES
from cudnn_act.op import Op, operation_of
from cudnn_act.ops.define import CATALOGUE, definition_of
from cudnn_act.ops.fixed import Factors, FixedOp, checked_blend
from cudnn_act.ops.modes import normalise
from cudnn_act.plan import Explanation, Plan
from cudnn_act.support.dtypes import DType
from cudnn_act.support.owner import Owner
from cudnn_act.support.sizes import Shape

_OPS = {normalise(name): op for name, op in CATALOGUE.items() if op is not ops.cross_entropy}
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


class Layer(FixedOp[dict[object, Values]]):
    """An op with its parameters fixed, named as here, in ONNX or in OpenCV.

    A parameter that is an array is a weight. The layer copies it when it is made, and uploads it
    once to each device that it runs on.
    A ``"Scale"`` layer with neither weights nor bias takes its weights as a second input.

    >>> with ca.Layer("PReLU", slope=[0.1, 0.2]) as layer:
    ...     layer.forward(np.array([[-1.0, -1.0]]))
    array([[-0.1, -0.2]])
    """

    def __init__(self, name: str, **parameters: object) -> None:
        op = _find(name)
        if normalise(name) == "geluapproximation":
            parameters.setdefault("approximate", "tanh")
        if op is ops.softmax and parameters.pop("log_softmax", False):  # OpenCV's parameter
            op = ops.log_softmax
        inputs = _inputs(op, parameters)
        self._fix(
            op, inputs, (), {key: _host_copy(key, value) for key, value in parameters.items()}
        )
        self._validate(
            tuple(
                np.zeros((), value.dtype) if isinstance(value, np.ndarray) else value
                for value in self._parameters
            )
        )
        self._has_weights = any(isinstance(value, np.ndarray) for value in self._parameters)
        self._uploading = threading.Lock()
        self._owner = Owner({}, dict.clear, type(self).__name__)

    @untraced
    def forward(
        self,
        *inputs: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Factors = None,
    ) -> Any:
        """The layer's result. With ``blend=(a, b)``, ``out`` becomes ``a * that + b * out``."""
        values = self._arguments(inputs)
        return self._operation.forward(values, out, stream, backend, checked_blend(blend))

    __call__ = forward

    @untraced
    def backward(
        self,
        dy: object,
        *inputs: object,
        wrt: Wrt = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Factors = None,
    ) -> Any:
        """The gradient for the first input, or for the inputs and weights named in ``wrt``."""
        values = self._arguments(inputs)
        return self._operation.backward(dy, values, wrt, out, stream, backend, checked_blend(blend))

    @untraced
    def bind(
        self,
        *inputs: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Factors = None,
    ) -> Plan:
        """A plan for ``forward``. It goes on working after this layer is closed."""
        values = self._arguments(inputs)
        return Plan(self._operation, values, out, stream, backend, checked_blend(blend))

    @untraced
    def explain(
        self,
        *inputs: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Factors = None,
    ) -> Explanation:
        """Say how ``forward`` would run, and run nothing."""
        values = self._arguments(inputs)
        return plan.explain(self._operation.recipe(values, out, backend, checked_blend(blend)))

    def flops(self, shape: Sequence[int]) -> int:
        """An estimate of the floating-point operations of ``forward`` on float32 of this shape."""
        self._owner.get()
        stand_ins = self._stand_ins(_sizes(shape), DType.FLOAT32)
        return plan.flops(self._operation.recipe(stand_ins + self._parameters))

    def _arguments(self, inputs: Values) -> Values:
        uploaded = self._owner.get()
        if len(inputs) != len(self._inputs):
            names = ", ".join(self._inputs)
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
        return inputs + uploaded[key]


def _find(name: str) -> Op:
    if not isinstance(name, str):
        raise TypeError(f"a layer's name must be a string, got {shown(name)}")
    key = normalise(name)
    if (op := _OPS.get(_ALIASES.get(key, key))) is None:
        names = ", ".join(sorted(each.__name__ for each in _OPS.values()))
        raise ValueError(f"there is no layer {shown(name)}; choose from {names}")
    return op


def _inputs(op: Op, parameters: dict[str, object]) -> int:
    """How many of an op's arguments ``forward`` takes: those that nothing else gives a value."""
    if op is ops.scale_shift and all(parameters.get(key) is None for key in ("weights", "bias")):
        parameters.pop("weights", None)
        return 2
    required = operation_of(op).names[1 : definition_of(op).required]
    missing = list(itertools.takewhile(lambda name: name not in parameters, required))
    return 1 if op is ops.prelu else 1 + len(missing)


def _sizes(shape: Sequence[int]) -> Shape:
    """A model's shape may have None, a name or -1 for a size that is not known yet."""
    complaint = (
        f"shape must be a sequence of integers that are 0 or more, at most {MOST_AXES} of them, "
        f"got {shown(shape)}"
    )
    try:
        given = itertools.islice(shape, MOST_AXES + 1) if isinstance(shape, Iterable) else (shape,)
        sizes = tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(complaint) from None
    if len(sizes) > MOST_AXES or any(size < 0 for size in sizes):
        raise ValueError(complaint)
    return sizes


def _host_copy(name: str, value: object) -> object:
    """A private NumPy copy of any array. A number stays one, and so do several axes."""
    if name == "axis" and is_integers(value):
        return as_axes(value)
    library = library_of(value)
    return value if library is None else library.download(value).copy()
