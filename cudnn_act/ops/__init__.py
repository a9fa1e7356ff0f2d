"""The catalogue. A function that one of these modules decorates is exported under its name."""

from cudnn_act.ops import (  # noqa: F401
    affine,
    algebraic,
    blocks,
    exponential,
    gated,
    losses,
    maths,
    piecewise,
    precisions,
    rowwise,
    self_gated,
)
from cudnn_act.ops.define import ACTIVATIONS, CATALOGUE
from cudnn_act.ops.modes import Mode

globals().update(CATALOGUE)
__all__ = sorted(CATALOGUE)  # noqa: PLE0605

ActivationMode = Mode("ActivationMode", {name.upper(): name for name in ACTIVATIONS})
ActivationMode.__doc__ = Mode.__doc__
