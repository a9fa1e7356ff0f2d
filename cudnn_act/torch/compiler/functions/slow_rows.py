"""The reductions that torch's CPU kernels do faster than ours, which depends on the memory layout.

Our row kernel needs rows that are contiguous. Other rows are copied first, or take a pass over
memory for each reduction, where torch reduces many of them side by side in one pass. The limits
here come from the ``regions`` section of ``make bench``.
"""

from __future__ import annotations

import math

from torch import Tensor

from cudnn_act.backends.layout import is_contiguous
from cudnn_act.formula.reductions import Axes
from cudnn_act.torch.compiler.metadata import hints

#: A sum across rows is unrolled if it has this few terms. Otherwise it folds its accumulators after
#: each block of memory that holds whole sums, which is slow if a block has under so many elements.
_FEW_TERMS, _LEAST_BLOCK = 8, 8192
#: With smaller planes, a group norm's work on each channel outweighs that on its elements. The
#: second limit is for contiguous planes without a gradient, where torch's kernel is at its best.
_LEAST_PLANE, _LEAST_PLANE_IN_INFERENCE = 256, 768
#: From this many classes on, a cross entropy's gradient makes up for a slower forward pass.
_MANY_CLASSES = 128
#: The maximum of a row this short costs us as much as that of a whole vector.
_VERY_SHORT = 4

_SUMS, _EXTREMES = ("sum", "mean"), ("amax", "amin")


def why_torch_is_faster(name: str, x: Tensor, axes: Axes) -> str | None:
    """For the function ``name`` over these axes of ``x``. None if a region should take it."""
    shape, strides = hints(x.shape), hints(x.stride())
    row = [axis for axis in axes if shape[axis] != 1]
    if not (x.is_cpu and row):
        return None
    least = _LEAST_PLANE if x.requires_grad or strides[-1] > 1 else _LEAST_PLANE_IN_INFERENCE
    if name == "group_norm" and math.prod(shape[2:]) < least:
        return "torch's CPU kernel is faster on planes this small"
    length, step = math.prod(shape[axis] for axis in row), min(strides[axis] for axis in row)
    if math.prod(shape[row[0] :]) == length:  # the last axes, which we add up in their own order
        is_copied = not is_contiguous(shape[row[0] :], strides[row[0] :], 1)
        # For the others torch copies too, or is slow. But it has a fast variance of all elements.
        is_direct = name in _SUMS + _EXTREMES or (name == "var" and length == math.prod(shape))
        is_slower = is_copied and is_direct
        if name in _EXTREMES and length <= _VERY_SHORT and not x.requires_grad:
            return "torch's CPU kernel is faster on rows this short"
    elif name in _SUMS:
        is_slower = step > 1 and length > _FEW_TERMS and length * step < _LEAST_BLOCK
    elif name in _EXTREMES:
        is_slower = step > 1 and not x.requires_grad  # torch's gradient takes several passes
    elif name == "cross_entropy":
        is_slower = step > 1 and not (x.requires_grad and length >= _MANY_CLASSES)
    else:
        is_slower = step > 1 and name in ("softmax", "log_softmax")
    return "torch's CPU kernel is faster on rows that are not contiguous" if is_slower else None
