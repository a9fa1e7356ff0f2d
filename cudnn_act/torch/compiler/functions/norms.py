"""How the table's reductions and norms are written out. Each function here is an ``Entry.expand``.

A norm becomes several statements, so that its statistics are values that can be saved.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from cudnn_act import ops
from cudnn_act.formula.channels import over
from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Value, fma, real, where
from cudnn_act.formula.reductions import Axes, count, sampled_mean
from cudnn_act.ops import rowwise
from cudnn_act.torch.compiler.functions.entry import Entry, Expansion, Objection, Ref, Saves
from cudnn_act.torch.compiler.metadata import example, hints, is_always, is_row_major

UNKNOWN_OPTION = "it has an option that no kernel has"
#: A group norm saves two float32 values for each channel of each sample.
_LEAST_PLANE = 8


def _shrunk_variance(factor: float, x: Value, rough: Value, missed: Value, *stages: Axes) -> Value:
    """``variance_about``, from deviations times ``factor``, a small power of two.

    The sum of their squares is then in range where that of the plain ones would overflow. torch's
    ``var`` and batch norm get that by adding in float64, on a CPU.
    """
    shrunk = rowwise.variance_about((x - rough) * factor, real(0.0), missed * factor, *stages)
    return differentiated_as(shrunk / factor**2, rowwise.variance_about(x, rough, missed, *stages))


def _variance_at_any_scale(x: Value, rough: Value, missed: Value, *stages: Axes) -> Value:
    """It takes two sums, because tiny deviations would underflow if they were shrunk."""
    plain = rowwise.variance_about(x, rough, missed, *stages)
    shrunk = _shrunk_variance(2.0**-24, x, rough, missed, *stages)
    return differentiated_as(where(plain < math.inf, plain, shrunk), plain)


def _unbiased(variance: Value, x: Value, axes: Axes, correction: float) -> Value:
    return variance * (count(x, axes) / (count(x, axes) - correction))


def _affine(y: Value, weight: Value | None, bias: Value | None, axes: Axes) -> Value:
    return rowwise.affine(y, y, weight, bias, axes)


def _gain(scale: Value, weight: Value | None, x: Value, channels: Axes) -> Value:
    return scale if weight is None else scale * over(weight, x, channels, "weight")


def _offset(missed: Value, gain: Value, bias: Value | None, x: Value, channels: Axes) -> Value:
    return fma(-missed, gain, 0.0 if bias is None else over(bias, x, channels, "bias"))


def _moving_average(running: Value, new: Value, x: Value, axes: Axes, momentum: Value) -> Value:
    return momentum * new + (1 - real(momentum)) * over(running, x, axes, "running statistic")


def _frozen_norm(
    x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: Value
) -> Any:
    scale = (1.0 if weight is None else weight) * ops.rsqrt(variance + eps)
    return ops.scale_shift(x, scale, (0.0 if bias is None else bias) - mean * scale)


#: The statements inside norms, which are no functions of torch's.
PARTS = {
    "rough_mean": Entry(rowwise.rough_mean, Saves.NOTHING, is_statistic=True),
    "sampled_mean": Entry(
        lambda x, axes: ops.stop_gradient(sampled_mean(x, axes)), Saves.NOTHING, is_statistic=True
    ),
    "mean_about": Entry(rowwise.mean_about, Saves.NOTHING, is_statistic=True),
    "variance_about": Entry(rowwise.variance_about, is_statistic=True),
    # A norm's epsilon hides the loss of a variance below 1e-33.
    "variance_of_many": Entry(functools.partial(_shrunk_variance, 2.0**-8), is_statistic=True),
    "variance_at_any_scale": Entry(_variance_at_any_scale, is_statistic=True),
    "unbiased": Entry(_unbiased, Saves.NOTHING, is_statistic=True),
    "standardised": Entry(rowwise.standardised),
    "affine": Entry(_affine, addend="bias"),
    "gain": Entry(_gain, is_statistic=True),
    "offset": Entry(_offset, is_statistic=True, addend="bias"),
    "scaled_about": Entry(lambda x, rough, gain, offset: fma(x - rough, gain, offset)),
    "moving_average": Entry(_moving_average),
    "frozen_norm": Entry(_frozen_norm, addend="bias"),
}


def reduction(
    name: str,
    to: Expansion,
    input: Node,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: object = None,
) -> None:
    """One statement of the entry ``name``, whose formula takes the operand and the axes."""
    to.is_squeezed = not keepdim
    to.emit(name, input, _set_axes(to, input, dim))


def softmax(name: str, to: Expansion, input: Node, dim: int, *rest: Any, **named: Any) -> None:
    """The other arguments only choose the result's dtype."""
    to.cost += not is_row_major(example(input))  # torch first makes it contiguous
    to.emit(name, input, _set_axes(to, input, [dim]))


def rotation(to: Expansion, input: Node, interleaved: bool) -> None:
    _set_axes(to, input, -1)
    to.emit("rotate", input, interleaved)


def variance(
    to: Expansion,
    input: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> None:
    axes, to.is_squeezed = _set_axes(to, input, dim), not keepdim
    correction = int(unbiased) if correction is None else correction
    length = math.prod(example(input).shape[axis] for axis in axes)
    if isinstance(correction, Node) or not is_always(length > math.floor(correction)):
        raise Objection("it may have no degrees of freedom, for which torch has a rule of its own")
    *_, spread = _moments(to, "variance_at_any_scale", input, axes)
    to.emit("unbiased", spread, input, axes, correction)


def rms_norm(
    to: Expansion, input: Node, normalized_shape: Any, weight: Node | None = None, eps: Any = None
) -> None:
    axes, to.is_given_its_shape = _set_axes(to, input, _last(len(normalized_shape))), True
    _set_parameters(to, [weight], autocast_widens=True)
    to.saves_copies |= example(input).is_cpu and to.dtype.itemsize == 2  # in float32
    eps = _default_eps(to.dtype, example(input).device) if eps is None else eps
    mean_square = to.emit("mean", to.emit("square", input), axes)
    y = to.emit("mul", input, to.emit("rsqrt", to.emit("add", mean_square, eps)))
    if to.parameters:
        to.emit("affine", y, weight, None, axes)


@functools.cache
def _default_eps(dtype: torch.dtype, device: torch.device) -> float:
    """For 16 bits it is that of their dtype or of float32, by torch's version and the device."""
    x = torch.full((1,), 2.0**-8, dtype=dtype, device=device)
    is_wide = dtype.itemsize == 2 and torch.nn.functional.rms_norm(x, (1,)).item() > 0.5
    return torch.finfo(torch.float32 if is_wide else dtype).eps


def layer_norm(
    to: Expansion,
    input: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: object = 1e-5,
    cudnn_enable: bool = True,
) -> None:
    axes, to.is_given_its_shape = _set_axes(to, input, _last(len(normalized_shape))), True
    _set_parameters(to, [weight, bias], autocast_widens=True)
    to.cost += not is_row_major(example(input))  # torch first makes it contiguous
    rough, missed, spread = _moments(to, "variance_about", input, axes)
    scale = to.emit("rsqrt", to.emit("add", spread, eps))
    y = to.emit("standardised", input, rough, missed, scale)
    if to.parameters:
        to.emit("affine", y, weight, bias, axes)


def group_norm(
    to: Expansion,
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: object = 1e-5,
    cudnn_enabled: bool = True,
) -> None:
    shape = hints(example(input).shape)
    if math.prod(shape[2:]) < _LEAST_PLANE:
        raise Objection("its statistics for each channel would take as much memory as its result")
    if type(num_groups) is not int:
        raise Objection(UNKNOWN_OPTION)
    _set_axes(to, input, _last(len(shape) - 1))
    _set_parameters(to, [weight, bias], autocast_widens=True, are_vectors=True)
    to.groups, to.is_channel_norm = num_groups, True
    to.saves_copies |= not is_row_major(example(input))
    _by_channel(to, input, (-len(shape), 1 - len(shape)), weight, bias, eps)


def instance_norm(
    to: Expansion,
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: object = 0.1,
    eps: object = 1e-5,
) -> None:
    rank = example(input).ndim
    if running_mean or running_var or use_input_stats is not True or rank < 3:
        raise Objection(UNKNOWN_OPTION)
    _set_axes(to, input, _last(rank - 2))
    _set_parameters(to, [weight, bias], are_vectors=True)
    to.saves_copies = True  # for a batch norm of one long sample
    _by_channel(to, input, (1 - rank,), weight, bias, eps)


def batch_norm(
    to: Expansion,
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: object = 0.1,
    eps: object = 1e-5,
) -> None:
    rank, running = example(input).ndim, [each for each in (running_mean, running_var) if each]
    if not isinstance(training, bool) or len(running) == 1:
        raise Objection(UNKNOWN_OPTION)
    _set_parameters(to, [weight, bias, *running], are_vectors=True)
    if training:
        _set_axes(to, input, (-rank, *_last(rank - 2)))
        to.is_channel_norm = True
        _by_channel(to, input, (1 - rank,), weight, bias, eps, running, momentum)
    else:
        to.cost += 1
        to.emit("frozen_norm", input, running_mean, running_var, weight, bias, eps)


def _by_channel(
    to: Expansion,
    x: Node,
    channels: Axes,
    weight: Node | None,
    bias: Node | None,
    eps: object,
    running: Sequence[Node] = (),
    momentum: object = None,
) -> None:
    """A norm whose weights and running statistics lie along ``channels``.

    The weights are folded into the statistics. The gradient then takes two sums for each channel,
    from which all else follows. A group's moments are likewise made of those of its channels.
    """
    within = tuple(axis for axis in to.axes if axis not in channels)
    across = tuple(axis for axis in to.axes if axis in channels)
    # A batch norm's channel or a group is no row that a kernel holds, so a mean would cost a pass.
    mean = "sampled_mean" if to.is_channel_norm else "rough_mean"
    stages = filter(None, (within, across))
    rough, missed, spread = _moments(to, "variance_of_many", x, *stages, mean=mean)
    if running:
        news = to.emit("add", rough, missed), to.emit("unbiased", spread, x, to.axes, 1)
        for old, new in zip(running, news, strict=True):
            to.updates[old] = to.emit("moving_average", old, new, x, channels, momentum)
    gain = to.emit("gain", to.emit("rsqrt", to.emit("add", spread, eps)), weight, x, channels)
    to.emit("scaled_about", x, rough, gain, to.emit("offset", missed, gain, bias, x, channels))


def _moments(
    to: Expansion, variance: str, x: Node, *stages: Axes, mean: str = "rough_mean"
) -> tuple[Ref, Ref, Ref]:
    """The mean as a sum of two values, and the variance. The names are those of their statements.

    The first value need only be near the mean, compared with the spread.
    """
    rough = to.emit(mean, x, to.axes)
    missed = to.emit("mean_about", x, rough, *stages)
    return rough, missed, to.emit(variance, x, rough, missed, *stages)


def _last(length: int) -> Axes:
    return tuple(range(-length, 0))


def _set_axes(to: Expansion, operand: Node, dim: Any) -> Axes:
    """``dim`` is one axis, several, or None for all."""
    x = example(operand)
    if not x.ndim or 0 in hints(x.shape):
        raise Objection("its operand is empty, or has no axes")
    if torch.promote_types(x.dtype, to.dtype) is not to.dtype or x.dtype is torch.bool:
        raise Objection("it converts its operand first")
    to.saves_copies |= x.dtype is not to.dtype
    given = range(x.ndim) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if not given or any(type(axis) is not int for axis in given):
        raise Objection(UNKNOWN_OPTION)
    to.axes = tuple(sorted(axis % x.ndim - x.ndim for axis in given))
    return to.axes


def _set_parameters(
    to: Expansion,
    given: Sequence[Node | None],
    *,
    autocast_widens: bool = False,
    are_vectors: bool = False,
) -> None:
    """``autocast_widens`` says that CUDA's autocast converts the norm's tensors to float32."""
    to.parameters = tuple(filter(None, given))
    dtypes = {example(each).dtype for each in to.parameters}
    if dtypes not in (set(), {to.dtype}, {torch.promote_types(to.dtype, torch.float32)}):
        if not (autocast_widens and to.dtype is torch.float32):
            raise Objection("its parameters have a dtype that does not suit its input")
        to.needs_autocast = to.saves_copies = True
    if are_vectors and any(example(each).ndim != 1 for each in to.parameters):
        raise Objection("its parameters are not vectors")
