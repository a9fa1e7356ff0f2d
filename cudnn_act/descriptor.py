"""``ca.ActivationDescriptor``: an activation and its parameters, in cuDNN's manner."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np

from cudnn_act.calls import dispatch
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.fixed import FixedOp, normalise
from cudnn_act.ops.define import ACTIVATIONS
from cudnn_act.ops.piecewise import HIDING_NAN


class ActivationMode(enum.StrEnum):
    """The one-input activations. A name in any letter case, with or without underscores, works."""

    IDENTITY = enum.auto()
    RELU = enum.auto()
    CLIPPED_RELU = enum.auto()
    TANH = enum.auto()
    SIGMOID = enum.auto()
    ELU = enum.auto()
    CELU = enum.auto()
    SELU = enum.auto()
    HARDSIGMOID = enum.auto()
    THRESHOLDED_RELU = enum.auto()
    RELU6 = enum.auto()
    LEAKY_RELU = enum.auto()
    CLIP = enum.auto()
    SILU = enum.auto()
    SWISH = enum.auto()
    GELU = enum.auto()
    MISH = enum.auto()
    SOFTPLUS = enum.auto()
    LOGSIGMOID = enum.auto()
    SOFTSIGN = enum.auto()
    HARDSWISH = enum.auto()
    SHRINK = enum.auto()

    @classmethod
    def _missing_(cls, value: object) -> ActivationMode:
        if not isinstance(value, str):
            raise TypeError(f"mode must be a ca.ActivationMode or its name, got {value!r}")
        for mode in cls:
            if normalise(mode) == normalise(value):
                return mode
        raise ValueError(f"there is no activation mode {value!r}; choose from {', '.join(cls)}")


class ActivationDescriptor(FixedOp):
    """An activation with its parameters, which are given by position or by name.

    A native mode (identity, relu, clipped_relu, tanh, sigmoid, elu) owns a real
    ``cudnnActivationDescriptor_t`` whenever libcudnn loads. The other modes run as generated
    kernels. With ``propagate_nan=False``, relu and clipped_relu map NaN to 0 on every backend.

    >>> with ca.ActivationDescriptor("clipped_relu", ceiling=4.0) as act:
    ...     act.forward(np.array([-1.0, 2.0, 9.0]))
    array([0., 2., 4.])
    """

    def __init__(
        self, mode: ActivationMode | str, *parameters: Any, propagate_nan: bool = True, **named: Any
    ) -> None:
        self._mode = ActivationMode(mode)
        if not isinstance(propagate_nan, bool | np.bool_):
            raise TypeError(f"propagate_nan must be True or False, got {propagate_nan!r}")
        op = ACTIVATIONS[self._mode]
        self._fix(op, 1, parameters, named)
        self._validate(self._parameters)
        self._runs = op if propagate_nan else HIDING_NAN.get(op, op)
        native = self._create(bool(propagate_nan)) if self.is_native else None
        self._own(native, lambda descriptor: descriptor and descriptor.close())

    def _create(self, propagate_nan: bool) -> Any:
        try:
            return dispatch.backend("cudnn").create(
                self._mode.value, propagate_nan, *map(float, self._parameters)
            )
        except BackendUnavailableError:
            return None

    @property
    def mode(self) -> ActivationMode:
        return self._mode

    @property
    def is_native(self) -> bool:
        """Whether cuDNN has this mode. It says nothing of whether libcudnn is installed."""
        return self._mode is ActivationMode.IDENTITY or self._op._definition.native is not None

    @property
    def handle(self) -> int | None:
        """The ``cudnnActivationDescriptor_t``; None for a fallback mode or without libcudnn."""
        native = self._owner.get()
        return None if native is None else int(native.get())

    def forward(
        self, x: Any, out: Any = None, stream: object = None, backend: str | None = None
    ) -> Any:
        """The activation of ``x``."""
        return self._runs._forward((x, *self._parameters), out, stream, backend, self._owner.get())

    __call__ = forward

    def backward(
        self,
        dy: Any,
        x: Any,
        y: Any = None,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
    ) -> Any:
        """The gradient for ``x``. Given the forward result ``y``, a native mode uses cuDNN."""
        values, native = (x, *self._parameters), self._owner.get()
        return self._runs._backward(dy, values, None, out, stream, backend, y, native)
