"""The ways to name an activation mode."""

from __future__ import annotations

import enum
import numbers
from typing import Self

from cudnn_act.backends.base import CUDNN_MODES
from cudnn_act.errors import shown

_CUDNN_PREFIX = "cudnnactivation"
_CUDNN_SWISH = 6


def normalise(name: str) -> str:
    """A name without letter case or underscores, in which ``HardSigmoid`` is ``hard_sigmoid``."""
    return name.replace("_", "").lower()


class Mode(enum.StrEnum):
    """The one-input activations.

    A name works in any letter case, with or without underscores. So do cuDNN's enum names and
    integers for its six modes, such as ``"CUDNN_ACTIVATION_RELU"`` and 1.
    """

    @classmethod
    def _missing_(cls, value: object) -> Self:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
            raise TypeError(
                f"mode must be a ca.ActivationMode, its name or cuDNN's integer, got {shown(value)}"
            )
        wanted = normalise(value) if isinstance(value, str) else int(value)
        if isinstance(wanted, str) and not wanted.startswith(_CUDNN_PREFIX):
            for mode in cls:
                if normalise(mode) == wanted:
                    return mode
            raise ValueError(
                f"there is no activation mode {shown(value)}; choose from {', '.join(cls)}"
            )
        for name, number in CUDNN_MODES.items():
            if wanted in (number, _CUDNN_PREFIX + normalise(name)):
                return cls(name)
        listing = ", ".join(f"CUDNN_ACTIVATION_{m.upper()} ({n})" for m, n in CUDNN_MODES.items())
        swish = wanted in (_CUDNN_SWISH, f"{_CUDNN_PREFIX}swish")
        raise ValueError(
            f"{shown(value)} is none of the cuDNN modes that this library uses: {listing}"
            + "; pass 'swish' for a generated kernel, with cuDNN's beta as alpha" * swish
        )
