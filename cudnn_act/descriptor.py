"""``ca.ActivationDescriptor``: an activation and its parameters, in cuDNN's manner."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any, SupportsFloat, cast

import numpy as np

from cudnn_act import plan
from cudnn_act.arrays import overlap
from cudnn_act.arrays.base import NeedsFrontend
from cudnn_act.arrays.untraced import untraced
from cudnn_act.backends.base import CUDNN_MODES
from cudnn_act.calls import dispatch
from cudnn_act.calls.arguments import library_for
from cudnn_act.devices.base import StreamLike
from cudnn_act.errors import BackendUnavailableError, shown
from cudnn_act.op import operation_of
from cudnn_act.ops import ActivationMode  # version 0.1.0 pickled modes by this module's name
from cudnn_act.ops.define import ACTIVATIONS, of_result
from cudnn_act.ops.fixed import Factors, FixedOp, checked_blend
from cudnn_act.ops.piecewise import HIDING_NAN
from cudnn_act.plan import Explanation, Plan
from cudnn_act.support.owner import Owner

#: The parameter that cuDNN calls ``coef``, for the modes that use it.
_COEFFICIENTS = {"clipped_relu": "ceiling", "elu": "alpha"}


class ActivationDescriptor(FixedOp[Owner[int] | None]):
    """An activation with its parameters, which are given by position or by name.

    A native mode (identity, relu, clipped_relu, tanh, sigmoid, elu) owns a real
    ``cudnnActivationDescriptor_t`` whenever libcudnn loads, and takes cuDNN's names and ``coef``
    too. The other modes run as generated kernels. With ``propagate_nan=False``, relu and
    clipped_relu map NaN to 0 on every backend.

    >>> with ca.ActivationDescriptor("clipped_relu", ceiling=4.0) as act:
    ...     act.forward(np.array([-1.0, 2.0, 9.0]))
    array([0., 2., 4.])
    """

    def __init__(
        self,
        mode: ActivationMode | str | int,
        *parameters: object,
        propagate_nan: bool = True,
        coef: SupportsFloat | None = None,
        **named: object,
    ) -> None:
        self._mode = ActivationMode(cast("str", mode))
        if not isinstance(propagate_nan, bool | np.bool_):
            raise TypeError(f"propagate_nan must be True or False, got {shown(propagate_nan)}")
        self._propagate_nan = bool(propagate_nan)
        if coef is not None and not self.is_native:
            raise TypeError(f"coef is for cuDNN's modes; give {self._mode} its parameters by name")
        if coef is not None and (name := _COEFFICIENTS.get(self._mode)):
            if parameters or name in named:
                raise TypeError(f"coef is another name for {name}; give only one of the two")
            named[name] = coef
        op = ACTIVATIONS[self._mode]
        self._fix(op, 1, parameters, named)
        self._validate(self._parameters)
        self._runs = operation_of(op if propagate_nan else HIDING_NAN.get(op, op))
        self._owner = Owner(self._create(), _close, type(self).__name__)

    def _create(self) -> Owner[int] | None:
        try:
            if self.is_native:
                return dispatch.cudnn().create(self._mode.value, self._propagate_nan, self.coef)
        except BackendUnavailableError:
            pass
        return None

    @property
    def mode(self) -> ActivationMode:
        return self._mode

    @property
    def propagate_nan(self) -> bool:
        return self._propagate_nan

    @property
    def coef(self) -> float:
        """cuDNN's name for clipped_relu's ``ceiling`` and elu's ``alpha``; 0 for other modes."""
        return float(self.parameters.get(_COEFFICIENTS.get(self._mode, ""), 0.0))

    @property
    def is_native(self) -> bool:
        """Whether the mode is one of cuDNN's. It says nothing of whether libcudnn is installed."""
        return self._mode in CUDNN_MODES

    @property
    def handle(self) -> int | None:
        """The ``cudnnActivationDescriptor_t``; None for a fallback mode or without libcudnn."""
        descriptor = self._owner.get()
        return None if descriptor is None else descriptor.get()

    @property
    def _as_parameter_(self) -> ctypes.c_void_p:
        """Lets ctypes take this object wherever libcudnn wants the handle."""
        return ctypes.c_void_p(self._descriptor().get())

    def detach(self) -> int:
        """Give up the handle and close. The caller must destroy it, and nobody else will."""
        with self._owner:
            handle = self._descriptor().detach()
            self.close()
        return handle

    def _descriptor(self) -> Owner[int]:
        if (descriptor := self._owner.get()) is None:
            why = (
                "libcudnn cannot be loaded" if self.is_native else "it is not one of cuDNN's modes"
            )
            raise ValueError(f"this {self._mode} descriptor has no cuDNN handle, because {why}")
        return descriptor

    @untraced
    def forward(
        self,
        x: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        *,
        blend: Factors = None,
    ) -> Any:
        """The activation of ``x``. With ``blend=(a, b)``, ``out = a * that + b * out``."""
        factors = checked_blend(blend)
        values = (x, *self._parameters)
        return self._runs.forward(values, out, stream, backend, factors, self._owner.get())

    __call__ = forward

    @untraced
    def backward(
        self,
        dy: object,
        x: object,
        y: object = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        *,
        blend: Factors = None,
    ) -> Any:
        """The gradient for ``x``. Given the forward result ``y``, a native mode uses cuDNN.

        ELU does so only with ``alpha=1``, because cuDNN takes its slope from the sign of ``y``.

        If ``x`` is None, or has been overwritten by ``y``, the gradient comes from ``y`` alone.
        Only some modes allow that, and it is only as accurate as ``y`` is.

        >>> ca.ActivationDescriptor("sigmoid").backward(np.ones(1), None, np.array([0.5]))
        array([0.25])
        """
        descriptor, operation = self._owner.get(), self._runs
        factors = checked_blend(blend)
        if x is None and y is None:
            raise TypeError("backward needs x, the forward result y, or both; got neither")
        if y is not None and (x is None or _is_overwritten(x, y)):
            operation, x, y = of_result(self._mode), y, None
        values = (x, *self._parameters)
        return operation.backward(dy, values, None, out, stream, backend, factors, descriptor, y)

    @untraced
    def bind(
        self,
        x: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        *,
        blend: Factors = None,
    ) -> Plan:
        """A plan for ``forward``. It goes on working after this descriptor is closed."""
        self._owner.get()
        factors = checked_blend(blend)
        return Plan(self._runs, (x, *self._parameters), out, stream, backend, factors)

    @untraced
    def explain(
        self,
        x: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        *,
        blend: Factors = None,
    ) -> Explanation:
        """Say how ``forward`` would run, and run nothing."""
        self._owner.get()
        factors = checked_blend(blend)
        return plan.explain(self._runs.recipe((x, *self._parameters), out, backend, factors))

    def _settings(self) -> Mapping[str, object]:
        return {**self._named, **({} if self._propagate_nan else {"propagate_nan": False})}


def _close(descriptor: Owner[int] | None) -> None:
    if descriptor is not None:
        descriptor.close()


def _is_overwritten(x: object, y: object) -> bool:
    """Whether the two are the same memory, as after a forward pass in place."""
    if x is y:
        return True
    try:
        (start, mine, _), (other, theirs, _) = (
            library.view(library.untracked(array), False)
            for array, library in ((x, library_for(x, "x")), (y, library_for(y, "y")))
        )
    except NeedsFrontend:  # these arrays have no memory yet
        return False
    if mine.device is not theirs.device or mine.shape != theirs.shape or 0 in mine.shape:
        return False
    if start == other and mine.dtype is theirs.dtype and overlap.same_elements(mine, theirs):
        return True
    if overlap.share_memory(mine, theirs, other - start):
        raise ValueError(
            "y overlaps x without being the same array, so x is no longer the forward input; "
            "pass None for x, to take the gradient from y alone"
        )
    return False
