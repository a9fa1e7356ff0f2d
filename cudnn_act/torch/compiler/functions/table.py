"""One entry for each of torch's functions that the backend knows.

An entry with a formula can join a region. One without only promises what the function does to
memory, so that regions may be moved past it. Any other function may write anywhere.

An entry's name serves for ``torch``, ``torch.nn.functional``, ``torch.special``, a tensor's method,
and the in-place forms of those. ``entry.py`` explains the fields.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from torch.fx import Node

from cudnn_act import ops
from cudnn_act.calls.builtin import BuiltIn
from cudnn_act.formula.gradient import differentiated_as
from cudnn_act.formula.graph import Real, Value, real, where
from cudnn_act.formula.monomials import power_of
from cudnn_act.formula.reductions import Axes, count, rotated, total
from cudnn_act.op import Op
from cudnn_act.ops.define import FROM_RESULT, definition_of
from cudnn_act.ops.losses import row_loss
from cudnn_act.ops.rowwise import known_as, log_sum_about, row_top
from cudnn_act.torch import kinks
from cudnn_act.torch.compiler.functions import norms, spellings
from cudnn_act.torch.compiler.functions.entry import (
    ByResult,
    Effect,
    Entry,
    Expansion,
    Family,
    Objection,
    Saves,
)
from cudnn_act.torch.compiler.metadata import example
from cudnn_act.torch.operators import from_key

#: The name for a call of one of this library's own ops, whose first argument is the op's key.
OWN = "own"
#: The cost of a function that torch computes by a polynomial.
_SLOW = 4


def _all(*args: object, **named: object) -> Sequence[object]:
    return *args, *named.values()


def _of(op: Op, *rest: Any, **fields: Any) -> Entry:
    """For a function of one tensor, which is one of our ops at its default parameters."""
    return Entry(lambda input: op(input), *rest, **fields)


def _by_result(op: Op) -> ByResult:
    own = FROM_RESULT[op.__name__].definition
    assert isinstance(own, BuiltIn)
    return ByResult(cast("Any", own.body.rule), definition_of(op).defaults[1:])


def _saving_result(op: Op, slope: Callable[[Value], Real], cost: int = 1, **fields: Any) -> Entry:
    return _of(op, Saves.RESULT, cost, by_result=ByResult(slope), **fields)


def _exponential_unit(op: Op, formula: Callable[..., Any]) -> Entry:
    return Entry(formula, Saves.RESULT_IF_IN_PLACE, _SLOW, by_result=_by_result(op))


def _comparison(compare: Callable[..., Any], *aliases: str) -> Entry:
    def formula(input: Value, other: Value) -> Any:
        return compare(real(input), other)

    return Entry(formula, Saves.NOTHING, family=Family.COMPARISON, aliases=aliases, is_exact=True)


def _logic(formula: Callable[..., Any], *aliases: str) -> Entry:
    return Entry(formula, Saves.NOTHING, family=Family.LOGIC, aliases=aliases)


def _additive(formula: Callable[..., Any], **fields: Any) -> Entry:
    return Entry(formula, Saves.NOTHING, cpu_rounds_numbers=True, **fields)


def _reduction(name: str, op: Op, saves: Saves, **fields: Any) -> Entry:
    return Entry(op, saves, expand=partial(norms.reduction, name), is_statistic=True, **fields)


def _softmax(op: Op, by_result: Callable[..., Value]) -> Entry:
    expand = partial(norms.softmax, op.__name__)
    return Entry(op, Saves.RESULT, 2, expand=expand, by_result=by_result)


def _product(saves: Saves, *factors: tuple[int, str]) -> Entry:
    return Entry(None, saves, family=Family.PRODUCT, factors=factors)


def _each(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def _own(key: str, /, *args: object, **named: object) -> Any:
    return from_key(key)(*map(from_key, args), **{k: from_key(v) for k, v in named.items()})


def _scaled(other: Value, alpha: object) -> Any:
    return other if isinstance(alpha, int) and alpha == 1 else real(other) * real(alpha)


def _pow(input: Value, exponent: Any) -> Any:
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}
    if isinstance(exponent, float) and exponent in roots:
        return roots[exponent](input)
    return real(input) ** exponent


def _edges_of_pow(*args: object, **named: object) -> Sequence[object]:
    *_, exponent = given = _all(*args, **named)
    is_polynomial = isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0
    return () if is_polynomial else given


def _edges_of_softplus(input: Node, beta: object = 1, threshold: object = 20) -> Sequence[object]:
    """It jumps at its threshold, by too little to see if that is as high as usual."""
    return () if isinstance(threshold, int | float) and threshold >= 20 else [input]


def _softshrink(to: Expansion, input: Node, lambd: object = 0.5) -> None:
    to.emit("softshrink", input, lambd, to.dtype, example(input).device.type)


def _dropout(to: Expansion, input: Node, p: Any = None, *rest: Any, **named: Any) -> None:
    if "mask" not in named:
        raise Objection("it works in place, drops all or nothing, or has a share that varies")
    to.cost *= example(input).is_cpu  # on a GPU, drawing the mask takes as long as the dropout
    to.emit("dropout", input, named["mask"], spellings.scale_of(p, example(input)))


def _row_losses(
    to: Expansion, input: Node, labels: Node, classes: Node, smoothing: float, axis: int
) -> None:
    to.axes, to.saves_copies = (axis,), True  # torch saves the log-probabilities
    x = to.emit("to", input)  # a copy, which is only saved if the input must not be
    top = to.emit("row_top", x, to.axes)
    log_sum = to.emit("log_sum_about", x, top, to.axes)
    length = to.emit("count", x, to.axes) if smoothing else None
    to.emit("row_losses", x, top, log_sum, labels, classes, smoothing or None, length, to.axes)


def _row_loss(
    x: Value, top: Value, log_sum: Value, label: Value, classes: Value, *rest: Any
) -> Any:
    """A row without a label has a gradient of 0, even if it holds NaN."""
    (smoothing, length, axes), x = rest, differentiated_as(x, where(label < 0, 0.0, x))
    loss = row_loss(x, top, log_sum, classes == label, smoothing, axes, length)
    return where(label < 0, 0.0, loss)


def _flat_at_nan(y: Value) -> Value:
    """``y``, with a slope of 0 where it is NaN. ``kinks.py`` says why."""
    return where(y == y, y, ops.stop_gradient(y))


def _softmax_by_result(saved: Value, input: Value, axes: Axes) -> Value:
    """The result is ``exp(input)`` times a constant, and so stands in for that."""
    weights = ByResult(lambda y: y)(saved, input)
    return weights * known_as(1.0, 1 / known_as(1.0, total(weights, axes)))


def _log_softmax_by_result(saved: Value, input: Value, axes: Axes) -> Value:
    weights = ByResult(lambda y: y)(real(ops.exp(saved)), input)
    return differentiated_as(saved, input - real(ops.log(known_as(1.0, total(weights, axes)))))


FUNCTIONS: dict[str, Entry] = {
    OWN: Entry(_own, edges=_all, has_channels=True),
    **_each(
        "to type type_as float double half bfloat16",
        Entry(real, Saves.NOTHING, effect=Effect.VIEW, family=Family.CAST),
    ),
    # Arithmetic
    "add": _additive(lambda input, other, *, alpha=1: real(input) + _scaled(other, alpha)),
    "sub": _additive(
        lambda input, other, *, alpha=1: real(input) - _scaled(other, alpha),
        aliases=("subtract",),
        takes_bools=False,
    ),
    "rsub": _additive(
        lambda input, other, *, alpha=1: real(other) - _scaled(input, alpha), takes_bools=False
    ),
    "neg": Entry(lambda input: -input, Saves.NOTHING, aliases=("negative",)),
    "mul": Entry(lambda input, other: real(input) * other, Saves.FACTORS, aliases=("multiply",)),
    "addcmul": Entry(
        lambda input, tensor1, tensor2, *, value=1: input + _scaled(tensor1, value) * tensor2,
        Saves.FACTORS,
        addend="input",
    ),
    "div": Entry(
        lambda input, other: real(input) / other,
        Saves.DIVISOR,
        aliases=("divide", "true_divide", "truediv"),
        edges=lambda *args, **named: _all(*args, **named) if named else args[1:],
    ),
    "square": Entry(lambda input: input * input),
    "pow": Entry(_pow, edges=_edges_of_pow, cpu_rounds_numbers=True),
    "reciprocal": _saving_result(ops.reciprocal, lambda y: -(y * y), edges=_all),
    "sqrt": _saving_result(ops.sqrt, lambda y: 0.5 / y, edges=_all),
    # The cube alone leaves the range for a norm of very large or very small values.
    "rsqrt": _saving_result(ops.rsqrt, lambda y: power_of(y, 3, -0.5).record(), edges=_all),
    # Elementary functions
    "exp": _saving_result(ops.exp, lambda y: y, _SLOW),
    "expm1": _saving_result(ops.expm1, lambda y: y + 1, _SLOW),
    "tan": _saving_result(ops.tan, lambda y: 1 + y * y, _SLOW, edges=_all),
    "tanh": _saving_result(ops.tanh, _by_result(ops.tanh).slope, _SLOW),
    **{op.__name__: _of(op, cost=_SLOW) for op in (ops.sin, ops.cos, ops.sinh, ops.cosh, ops.erf)},
    **{op.__name__: _of(op, cost=_SLOW, edges=_all) for op in (ops.log, ops.log1p)},
    "asin": _of(ops.asin, cost=_SLOW, aliases=("arcsin",), edges=_all),
    "acos": _of(ops.acos, cost=_SLOW, aliases=("arccos",), edges=_all),
    "atan": _of(ops.atan, cost=_SLOW, aliases=("arctan",)),
    "asinh": _of(ops.asinh, cost=_SLOW, aliases=("arcsinh",)),
    "acosh": _of(ops.acosh, cost=_SLOW, aliases=("arccosh",), edges=_all),
    "atanh": _of(ops.atanh, cost=_SLOW, aliases=("arctanh",), edges=_all),
    # Activations
    **{
        op.__name__: _of(op, cost=_SLOW)
        for op in (ops.logsigmoid, ops.mish, ops.silu, ops.softsign)
    },
    "sigmoid": _saving_result(
        ops.sigmoid, _by_result(ops.sigmoid).slope, _SLOW, aliases=("expit",)
    ),
    "tanhshrink": _of(ops.tanhshrink, Saves.INTERMEDIATE, _SLOW),
    "elu": _exponential_unit(ops.elu, lambda input, alpha=1.0: ops.elu(input, alpha)),
    "celu": _exponential_unit(ops.celu, lambda input, alpha=1.0: ops.celu(input, alpha)),
    "selu": _exponential_unit(ops.selu, lambda input: ops.selu(input)),
    "gelu": Entry(lambda input, approximate="none": ops.gelu(input, approximate), cost=_SLOW),
    "softplus": Entry(
        lambda input, beta=1.0, threshold=20.0: kinks.softplus(input, beta, threshold),
        cost=_SLOW,
        edges=_edges_of_softplus,
    ),
    "relu": _of(kinks.relu, Saves.RESULT, by_result=_by_result(kinks.relu)),
    "relu6": Entry(lambda input: _flat_at_nan(ops.relu6(input))),
    "leaky_relu": Entry(
        lambda input, negative_slope=0.01: kinks.leaky_relu(input, negative_slope),
        Saves.RESULT_IF_IN_PLACE,
        by_result=_by_result(kinks.leaky_relu),
    ),
    "prelu": Entry(lambda input, weight: ops.prelu(input, weight), has_channels=True),
    "hardswish": _of(ops.hardswish),
    "hardsigmoid": _of(kinks.hardsigmoid),
    "hardtanh": Entry(
        lambda input, min_val=-1.0, max_val=1.0: kinks.clip_with_flat_ends(input, min_val, max_val)
    ),
    "hardshrink": Entry(
        lambda input, lambd=0.5: _flat_at_nan(ops.shrink(input, lambd)), is_exact=True
    ),
    "softshrink": Entry(kinks.softshrink, expand=_softshrink, edges=_all),
    "threshold": Entry(
        lambda input, threshold, value: where(input <= threshold, value, input),
        Saves.RESULT_IF_IN_PLACE,
        is_exact=True,
        cpu_rounds_numbers=False,
    ),
    # Jumps and kinks
    **{
        op.__name__: _of(op, Saves.NOTHING, is_exact=True)
        for op in (ops.ceil, ops.floor, ops.round)
    },
    "sign": Entry(lambda input: real(input > 0) - (input < 0), Saves.NOTHING, is_exact=True),
    "abs": Entry(lambda input: _flat_at_nan(abs(input)), aliases=("absolute",)),
    "minimum": Entry(lambda input, other: ops.minimum(input, other), aliases=("min",)),
    "maximum": Entry(lambda input, other: ops.maximum(input, other), aliases=("max",)),
    "clamp": Entry(kinks.clamp, aliases=("clip",), is_exact=True),
    "clamp_min": Entry(lambda input, min: kinks.clamp(input, min), is_exact=True),
    "clamp_max": Entry(lambda input, max: kinks.clamp(input, None, max), is_exact=True),
    # Conditions
    "lt": _comparison(operator.lt, "less"),
    "le": _comparison(operator.le, "less_equal"),
    "gt": _comparison(operator.gt, "greater"),
    "ge": _comparison(operator.ge, "greater_equal"),
    "eq": _comparison(operator.eq),
    "ne": _comparison(operator.ne, "not_equal"),
    "logical_and": _logic(lambda input, other: input & other, "and", "bitwise_and"),
    "logical_or": _logic(lambda input, other: input | other, "or", "bitwise_or"),
    "logical_xor": _logic(lambda input, other: input ^ other, "xor", "bitwise_xor"),
    "logical_not": _logic(lambda input: ~input, "invert", "bitwise_not"),
    "where": Entry(lambda condition, input, other: where(condition, input, other), Saves.CONDITION),
    "masked_fill": Entry(lambda input, mask, value: where(mask, value, input), Saves.CONDITION),
    # Reductions and norms
    "sum": _reduction("sum", ops.reduce_sum, Saves.NOTHING),
    "mean": _reduction("mean", ops.reduce_mean, Saves.NOTHING),
    "amax": _reduction("amax", ops.reduce_max, Saves.INPUTS, is_exact=True),
    "amin": _reduction("amin", ops.reduce_min, Saves.INPUTS, is_exact=True),
    "var": Entry(cost=4, expand=norms.variance),
    "softmax": _softmax(ops.softmax, _softmax_by_result),
    "log_softmax": _softmax(ops.log_softmax, _log_softmax_by_result),
    "rms_norm": Entry(cost=3, expand=norms.rms_norm),
    "layer_norm": Entry(expand=norms.layer_norm),
    "group_norm": Entry(expand=norms.group_norm),
    "instance_norm": Entry(effect=Effect.UPDATING, expand=norms.instance_norm),
    "batch_norm": Entry(effect=Effect.UPDATING, expand=norms.batch_norm, has_channels=True),
    "rotate": Entry(
        lambda x, interleaved: rotated(real(x), interleaved),
        Saves.NOTHING,
        2,
        expand=norms.rotation,
    ),
    # `spellings.py` has these, into which the normalising stage parts a dropout and a loss.
    "dropout": Entry(
        lambda input, mask, scale: input * where(mask, scale, 0.0),
        Saves.CONDITION,
        3,
        Effect.VIEW,
        expand=_dropout,
    ),
    "row_losses": Entry(_row_loss, cost=4, expand=_row_losses, is_statistic=True),
    **_each("row_labels reduced_loss", Entry()),
    **_each("draw_mask class_numbers", Entry(effect=Effect.QUERY)),
    # The rest are left to torch.
    "linear": _product(Saves.FACTORS, (0, "input"), (1, "weight")),
    "matmul": _product(Saves.FACTORS, (0, "input"), (1, "other")),
    **_each("mm bmm", _product(Saves.FACTORS, (0, "input"), (1, "mat2"))),
    "addmm": _product(Saves.FACTORS, (1, "mat1"), (2, "mat2")),
    "baddbmm": _product(Saves.FACTORS, (1, "batch1"), (2, "batch2")),
    **_each(
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
        _product(Saves.INPUTS, (0, "input"), (1, "weight")),
    ),
    "scaled_dot_product_attention": _product(Saves.BOTH, (0, "query"), (1, "key"), (2, "value")),
    **_each(
        "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d",
        Entry(family=Family.POOLING),
    ),
    **_each(
        """normalize adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d interpolate pad std
        argmax topk sort norm cumsum cat concat stack clone repeat gather index_select roll flip
        tril triu outer glu arange zeros ones full zeros_like ones_like full_like empty_like
        new_zeros new_ones new_full tensor rand randn rand_like randn_like item floordiv mod
        cross_entropy nll_loss""",
        Entry(),
    ),
    "embedding": Entry(effect=Effect.UPDATING),
    **_each(
        """view reshape flatten unflatten contiguous permute transpose t movedim squeeze
        unsqueeze""",
        Entry(effect=Effect.VIEW, family=Family.MOVE),
    ),
    # `expand` is no move, because its gradient is a sum.
    **_each(
        """expand expand_as view_as reshape_as narrow select chunk split unbind tensor_split long
        int bool getitem getattr detach einsum""",
        Entry(effect=Effect.VIEW),
    ),
    **_each("size dim numel stride sym_float sym_int", Entry(effect=Effect.QUERY)),
}
#: These change a tensor's shape, strides or place in autograd. Its example value then shows only
#: its final state.
RESHAPING = frozenset(
    """as_strided_ detach_ requires_grad_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_
    transpose_ unsqueeze_""".split()  # noqa: SIM905
)
#: All that a statement can name.
ENTRIES = (
    FUNCTIONS
    | norms.PARTS
    | {
        function.__name__: Entry(function, Saves.NOTHING, is_statistic=True)
        for function in (row_top, log_sum_about, count)
    }
)
