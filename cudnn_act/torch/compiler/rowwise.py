"""torch's reductions, softmax and norms: what a call means, and the statements that compute it.

A norm becomes several statements, so that its statistics are values that can be saved. Axes are
counted from the last, which is -1.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cudnn_act import ops
from cudnn_act.formula.channels import over
from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Value, alias, fma, real, where
from cudnn_act.formula.reductions import Axes, count, rotated, total
from cudnn_act.ops import rowwise
from cudnn_act.torch.compiler.effects import NodeCall
from cudnn_act.torch.compiler.metadata import example, hints, is_row_major
from cudnn_act.torch.functions import FROM_TORCH, ByResult, Row, Saves

#: Adds a statement, given its name and arguments, and gives a reference to its value.
Emit: TypeAlias = Callable[..., Any]


_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}
#: CUDA's autocast converts all operands of these to float32.
_WIDENED_BY_AUTOCAST = "layer_norm", "rms_norm", "group_norm"
#: torch first makes the operand of these contiguous.
_COPYING = "layer_norm", "softmax", "log_softmax"
#: A group norm saves two float32 values for each channel of each sample.
_LEAST_PLANE = 8
#: After this factor, fewer than 2**48 squares cannot overflow unless their mean does.
_SHRINK = 2.0**-24


class Rowwise(NamedTuple):
    """A call that reduces or rotates. Its first argument is its operand."""

    axes: Axes
    #: ``statements(emit, *args)`` writes it out. The last statement gives its result.
    statements: Callable[..., Any]
    args: tuple[Any, ...]
    #: Its time in torch on a CPU, as a multiple of that of this library's kernel.
    cost: int = 1
    #: Whether torch's result lacks the reduced axes.
    is_squeezed: bool = False
    #: A norm's weight, bias and running statistics.
    parameters: tuple[Node, ...] = ()
    #: Those running statistics. It updates them.
    running: tuple[Node, ...] = ()
    #: A group norm sees the channel axis as two, of which the first has this length.
    groups: int | None = None
    #: Whether torch takes its mix of dtypes only under autocast.
    needs_autocast: bool = False


def _softmax_by_result(saved: Value, input: Value, axes: Axes) -> Value:
    """The result is ``exp(input)`` times a constant, and so stands in for that."""
    weights = ByResult(lambda y: y)(saved, input)
    return weights * _known(1.0, 1 / _known(1.0, total(weights, axes)))


def _log_softmax_by_result(saved: Value, input: Value, axes: Axes) -> Value:
    weights = ByResult(lambda y: y)(real(ops.exp(saved)), input)
    return differentiated_as(saved, input - real(ops.log(_known(1.0, total(weights, axes)))))


def _known(number: float, value: Value) -> Value:
    """``value``, which is known to equal ``number`` and so need not be computed."""
    return differentiated_as(alias(real(number), value), value)


def _unbiased(variance: Value, x: Value, axes: Axes, correction: float) -> Value:
    return variance * (count(x, axes) / (count(x, axes) - correction))


def _wide_variance_about(x: Value, rough: Value, missed: Value, *stages: Axes) -> Value:
    """``variance_about``, also where the sum of the squares overflows and their mean does not.

    On a CPU, torch's ``var`` and batch norm add in float64.
    """
    plain = rowwise.variance_about(x, rough, missed, *stages)
    shrunk = rowwise.variance_about((x - rough) * _SHRINK, real(0.0), missed * _SHRINK, *stages)
    return differentiated_as(where(plain < math.inf, plain, shrunk / _SHRINK**2), plain)


def _gain(scale: Value, weight: Value | None, x: Value, channels: Axes) -> Value:
    return scale if weight is None else scale * over(weight, x, channels, "weight")


def _offset(missed: Value, gain: Value, bias: Value | None, x: Value, channels: Axes) -> Value:
    return fma(-missed, gain, 0.0 if bias is None else over(bias, x, channels, "bias"))


def _moving_average(running: Value, new: Value, x: Value, axes: Axes, momentum: Value) -> Value:
    return momentum * new + (1 - real(momentum)) * over(running, x, axes, "running statistic")


def _statistic(formula: Callable[..., Any], saves: Saves = Saves.NOTHING) -> Row:
    return Row(formula, saves, is_statistic=True)


#: The statements that are no elementwise function of torch's.
ROWS: dict[str, Row] = {
    "sum": _statistic(ops.reduce_sum),
    "mean": _statistic(ops.reduce_mean),
    "amax": Row(ops.reduce_max, is_exact=True, is_statistic=True),
    "amin": Row(ops.reduce_min, is_exact=True, is_statistic=True),
    "softmax": Row(ops.softmax, Saves.RESULT, by_result=_softmax_by_result),
    "log_softmax": Row(ops.log_softmax, Saves.RESULT, by_result=_log_softmax_by_result),
    "rotate": Row(lambda x, interleaved: rotated(real(x), interleaved), Saves.NOTHING),
    "rough_mean": _statistic(rowwise.rough_mean),
    "mean_about": _statistic(rowwise.mean_about),
    "variance_about": _statistic(rowwise.variance_about, Saves.INPUTS),
    "wide_variance_about": _statistic(_wide_variance_about, Saves.INPUTS),
    "unbiased": _statistic(_unbiased),
    "standardised": Row(rowwise.standardised),
    "affine": Row(
        lambda y, weight, bias, axes: rowwise.affine(y, y, weight, bias, axes), addend="bias"
    ),
    "gain": _statistic(_gain, Saves.INPUTS),
    "offset": Row(_offset, is_statistic=True, addend="bias"),
    "scaled_about": Row(lambda x, rough, gain, offset: fma(x - rough, gain, offset)),
    "moving_average": Row(_moving_average),
} | FROM_TORCH


# The statements


def _one(name: str) -> Callable[..., Any]:
    return lambda emit, *args: emit(name, *args)


def _moments(
    emit: Emit, x: object, *stages: Axes, variance: str = "wide_variance_about"
) -> tuple[Any, Any, Any]:
    """The mean as a sum of two values, and the variance."""
    rough = emit("rough_mean", x, *stages)
    missed = emit("mean_about", x, rough, *stages)
    return rough, missed, emit(variance, x, rough, missed, *stages)


def _write_variance(emit: Emit, x: object, axes: Axes, correction: object) -> Any:
    return emit("unbiased", _moments(emit, x, axes)[2], x, axes, correction)


def _write_rms_norm(emit: Emit, x: object, axes: Axes, weight: object, eps: object) -> Any:
    scale = emit("rsqrt", emit("add", emit("mean", emit("square", x), axes), eps))
    y = emit("mul", x, scale)
    return y if weight is None else emit("affine", y, weight, None, axes)


def _write_layer_norm(
    emit: Emit, x: object, axes: Axes, weight: object, bias: object, eps: object
) -> Any:
    rough, missed, variance = _moments(emit, x, axes, variance="variance_about")
    y = emit("standardised", x, rough, missed, emit("rsqrt", emit("add", variance, eps)))
    return y if weight is bias is None else emit("affine", y, weight, bias, axes)


def _write_channel_norm(
    emit: Emit,
    x: object,
    axes: Axes,
    channels: Axes,
    weight: object,
    bias: object,
    eps: object,
    momentum: object = None,
    *running: object,
) -> Any:
    """The weights and the running statistics lie along ``channels``.

    The weights are folded into the statistics. The gradient then takes two sums for each channel,
    from which all else follows. A group's moments are likewise made of those of its channels.
    """
    within = tuple(axis for axis in axes if axis not in channels)
    across = tuple(axis for axis in axes if axis in channels)
    rough, missed, variance = _moments(emit, x, *filter(None, (within, across)))
    if running:
        news = emit("add", rough, missed), emit("unbiased", variance, x, axes, 1)
        for old, new in zip(running, news, strict=True):
            emit("moving_average", old, new, x, channels, momentum)
    gain = emit("gain", emit("rsqrt", emit("add", variance, eps)), weight, x, channels)
    return emit("scaled_about", x, rough, gain, emit("offset", missed, gain, bias, x, channels))


# The calls. Each of these has the parameters of torch's function, or raises a TypeError.


def _last(length: int) -> Axes:
    return tuple(range(-length, 0))


def _axes(x: Node, dim: Any) -> Axes:
    rank = example(x).ndim
    given = range(rank) if dim is None else dim if isinstance(dim, tuple | list) else [dim]
    if not given or any(type(axis) is not int for axis in given):
        raise TypeError
    return tuple(sorted(axis % rank - rank for axis in given))


def _nodes(*given: Node | None) -> tuple[Node, ...]:
    return tuple(filter(None, given))


def _reduction(
    name: str, input: Node, dim: Any = None, keepdim: bool = False, *, dtype: object = None
) -> Rowwise:
    axes = _axes(input, dim)
    return Rowwise(axes, _one(name), (input, axes), is_squeezed=not keepdim)


def _variance(
    input: Node,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Rowwise:
    axes, correction = _axes(input, dim), int(unbiased) if correction is None else correction
    length = math.prod(example(input).shape[axis] for axis in axes)
    if isinstance(correction, Node) or not statically_known_true(length > math.floor(correction)):
        raise TypeError  # torch's gradient has a rule of its own where no degree of freedom is left
    return Rowwise(axes, _write_variance, (input, axes, correction), 4, not keepdim)


def _softmax(name: str, input: Node, dim: int, *rest: object, **named: object) -> Rowwise:
    """The other arguments only choose the result's dtype."""
    axes = _axes(input, [dim])
    return Rowwise(axes, _one(name), (input, axes), 2)


def _rms_norm(
    input: Node, normalized_shape: Any, weight: Node | None = None, eps: object = None
) -> Rowwise:
    axes = _last(len(normalized_shape))
    return Rowwise(axes, _write_rms_norm, (input, axes, weight, eps), 3, parameters=_nodes(weight))


@functools.cache
def _default_eps(dtype: torch.dtype, device: torch.device) -> float:
    """For 16 bits it is that of their dtype or of float32, by torch's version and the device."""
    x = torch.full((1,), 2.0**-8, dtype=dtype, device=device)
    is_wide = dtype.itemsize == 2 and torch.nn.functional.rms_norm(x, (1,)).item() > 0.5
    return torch.finfo(torch.float32 if is_wide else dtype).eps


def _channel_norm(
    input: Node, axes: Axes, channels: Axes, weight: Node | None, bias: Node | None, *rest: Any
) -> Rowwise:
    running: tuple[Node, ...] = rest[2:]
    args, parameters = (input, axes, channels, weight, bias, *rest), _nodes(weight, bias, *running)
    return Rowwise(axes, _write_channel_norm, args, parameters=parameters, running=running)


def _layer_norm(
    input: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: object = 1e-5,
    cudnn_enable: bool = True,
) -> Rowwise:
    axes = _last(len(normalized_shape))
    args = input, axes, weight, bias, eps
    return Rowwise(axes, _write_layer_norm, args, parameters=_nodes(weight, bias))


def _group_norm(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: object = 1e-5,
    cudnn_enabled: bool = True,
) -> Rowwise:
    if type(num_groups) is not int:
        raise TypeError
    rank = example(input).ndim
    found = _channel_norm(input, _last(rank - 1), (-rank, 1 - rank), weight, bias, eps)
    return found._replace(groups=num_groups)


def _instance_norm(
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: bool = True,
    momentum: object = 0.1,
    eps: object = 1e-5,
) -> Rowwise:
    rank = example(input).ndim
    if running_mean or running_var or use_input_stats is not True or rank < 3:
        raise TypeError
    return _channel_norm(input, _last(rank - 2), (1 - rank,), weight, bias, eps)


def _batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: object = 0.1,
    eps: object = 1e-5,
) -> Rowwise:
    rank, running = example(input).ndim, _nodes(running_mean, running_var)
    if training is not True or len(running) == 1:
        raise TypeError
    axes = (-rank, *_last(rank - 2))
    return _channel_norm(input, axes, (1 - rank,), weight, bias, eps, momentum, *running)


_CALLS: dict[str, Callable[..., Rowwise]] = {
    **{name: functools.partial(_reduction, name) for name in ("sum", "mean", "amax", "amin")},
    **{name: functools.partial(_softmax, name) for name in ("softmax", "log_softmax")},
    "var": _variance,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "batch_norm": _batch_norm,
    "rotate": lambda x, interleaved: Rowwise((-1,), _one("rotate"), (x, interleaved), 2),
}


def is_rowwise(call: NodeCall) -> bool:
    is_frozen = call.name == "batch_norm" and call.argument(5, "training", False) is False
    return call.name in _CALLS and not is_frozen


def parsed(node: Node, call: NodeCall) -> Rowwise | str:
    """What a call with plain tensors means, or the reason why no kernel takes it."""
    x, dtype = example(call.args[0]), example(node).dtype
    if not x.ndim or 0 in hints(x.shape):
        return "its operand is empty, or has no axes"
    if torch.promote_types(x.dtype, dtype) is not dtype or x.dtype is torch.bool:
        return "it converts its operand first"
    if call.name == "group_norm" and math.prod(hints(x.shape)[2:]) < _LEAST_PLANE:
        return "its statistics for each channel would take about as much memory as its result"
    args, named = call.args, {_NUMPYS_NAMES.get(k, k): value for k, value in call.kwargs.items()}
    if call.name == "rms_norm" and call.argument(3, "eps") is None:
        args, named = args[:3], named | {"eps": _default_eps(dtype, x.device)}
    try:
        found = _CALLS[call.name](*args, **named)
    except TypeError:
        return "it has an option that no kernel has"
    kinds = {example(each).dtype for each in found.parameters}
    if kinds not in (set(), {dtype}, {torch.promote_types(dtype, torch.float32)}):
        if not (call.name in _WIDENED_BY_AUTOCAST and dtype is torch.float32):
            return "its parameters have a dtype that does not suit its input"
        found = found._replace(needs_autocast=True)
    if call.name in _COPYING and not is_row_major(x):
        found = found._replace(cost=found.cost + 1)
    has_channels = call.name not in ("layer_norm", "rms_norm")
    if has_channels and any(example(each).ndim != 1 for each in found.parameters):
        return "its parameters are not vectors"
    return found
