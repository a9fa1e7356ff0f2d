"""What CuPy 14 removed from ``cupy.cudnn``: change the import, and the old calls work again.

As in CuPy, the ReLUs map NaN to 0. Unlike there, host arrays work too.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from cudnn_act.backends.base import CUDNN_MODES
from cudnn_act.descriptor import ActivationDescriptor
from cudnn_act.errors import shown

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


def _descriptor(mode: int, coef: float) -> ActivationDescriptor:
    if not isinstance(mode, Hashable) or mode not in CUDNN_MODES.values():
        raise ValueError(f"mode must be one of the CUDNN_ACTIVATION_* constants, got {shown(mode)}")
    try:
        coef = float(coef)
    except (TypeError, ValueError):
        raise TypeError(f"coef must be a number, got {shown(coef)}") from None
    return _shared(int(mode), coef)


@functools.lru_cache(maxsize=64)
def _shared(mode: int, coef: float) -> ActivationDescriptor:
    return ActivationDescriptor(mode, coef=coef, propagate_nan=False)


def activation_forward(x: object, mode: int, coef: float = 0.0) -> Any:
    """The activation of ``x``. ``coef`` is clipped ReLU's ceiling or ELU's alpha."""
    return _descriptor(mode, coef).forward(x)


def activation_backward(x: object, y: object, gy: object, mode: int, coef: float = 0.0) -> Any:
    """The gradient for ``x``, given the forward result ``y`` and its gradient ``gy``.

    If ``x`` is None, or the same memory as ``y``, it comes from ``y`` alone.
    """
    return _descriptor(mode, coef).backward(gy, x, y)
