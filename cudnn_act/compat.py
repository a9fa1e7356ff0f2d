"""What CuPy 14 removed from ``cupy.cudnn``: change the import, and the old calls work again.

As in CuPy, the ReLUs map NaN to 0. Unlike there, host arrays work too.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from cudnn_act.descriptor import ActivationDescriptor

CUDNN_ACTIVATION_SIGMOID = 0
CUDNN_ACTIVATION_RELU = 1
CUDNN_ACTIVATION_TANH = 2
CUDNN_ACTIVATION_CLIPPED_RELU = 3
CUDNN_ACTIVATION_ELU = 4
CUDNN_ACTIVATION_IDENTITY = 5

__all__ = [
    "CUDNN_ACTIVATION_CLIPPED_RELU",
    "CUDNN_ACTIVATION_ELU",
    "CUDNN_ACTIVATION_IDENTITY",
    "CUDNN_ACTIVATION_RELU",
    "CUDNN_ACTIVATION_SIGMOID",
    "CUDNN_ACTIVATION_TANH",
    "activation_backward",
    "activation_forward",
]

_MODES = {
    CUDNN_ACTIVATION_SIGMOID: "sigmoid",
    CUDNN_ACTIVATION_RELU: "relu",
    CUDNN_ACTIVATION_TANH: "tanh",
    CUDNN_ACTIVATION_CLIPPED_RELU: "clipped_relu",
    CUDNN_ACTIVATION_ELU: "elu",
    CUDNN_ACTIVATION_IDENTITY: "identity",
}


def _descriptor(mode: int, coef: float) -> ActivationDescriptor:
    if not isinstance(mode, Hashable) or mode not in _MODES:
        raise ValueError(f"mode must be one of the CUDNN_ACTIVATION_* constants, got {mode!r}")
    try:
        coef = float(coef)
    except (TypeError, ValueError):
        raise TypeError(f"coef must be a number, got {coef!r}") from None
    return _shared(mode, coef)


@functools.lru_cache(maxsize=64)
def _shared(mode: int, coef: float) -> ActivationDescriptor:
    used = (coef,) if mode in (CUDNN_ACTIVATION_CLIPPED_RELU, CUDNN_ACTIVATION_ELU) else ()
    return ActivationDescriptor(_MODES[mode], *used, propagate_nan=False)


def activation_forward(x: Any, mode: int, coef: float = 0.0) -> Any:
    """The activation of ``x``. ``coef`` is clipped ReLU's ceiling or ELU's alpha."""
    return _descriptor(mode, coef).forward(x)


def activation_backward(x: Any, y: Any, gy: Any, mode: int, coef: float = 0.0) -> Any:
    """The gradient for ``x``, given the forward result ``y`` and its gradient ``gy``."""
    return _descriptor(mode, coef).backward(gy, x, y)
