"""Symbolic values, and the graph that records what a formula does with them.

Nodes are numbered in the order they are made and equal nodes are shared, so every pass over a
graph is a plain loop and a subexpression that is written twice is computed once.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, NoReturn, Protocol, TypeAlias

import numpy as np

from cudnn_act.errors import TooLargeError, shown
from cudnn_act.formula.advice import spelling
from cudnn_act.formula.nodes import (
    Alias,
    Cast,
    Collective,
    Const,
    Derivative,
    Input,
    NodeOp,
    Number,
    Shortenable,
    Transparent,
)
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import RESULT_KIND, ROTATIONS, Kind, meaning
from cudnn_act.support.dtypes import DType, IntegerArrayError, refusal

#: A fused GELU takes about 40 nodes. Compile time grows faster than linearly past this size.
MAX_NODES = 20_000

Real: TypeAlias = "Value | float"
Partials: TypeAlias = "Real | tuple[Real, ...]"
#: What a rule gives: partial derivatives, or in place of one the reason why there is none.
Stated: TypeAlias = "Real | Product | str | tuple[Real | Product | str, ...]"

_active: ContextVar[Graph | None] = ContextVar("graph", default=None)


class Product(Protocol):
    """A partial derivative that multiplies a gradient in its own way; see ``monomials.py``."""

    def times(self, value: Value) -> Value: ...


class Placement(NamedTuple):
    """A use as a channel array. ``channels`` and ``target`` are sets of leaves, as bit masks."""

    channels: int
    target: int
    #: The first axis that it covers, or a tuple of them all.
    axis: int | tuple[int, ...]
    label: str
    #: Whether it must have exactly the shape of the axes that it covers, as labels must.
    is_exact: bool = False


class Half(NamedTuple):
    """One of the two halves of the last axis of the leaves in ``whole``: 0 or 1."""

    whole: int
    which: int
    interleaved: bool


class Across(NamedTuple):
    """What a ``Collective`` does to a value of the leaves in ``operand``."""

    operand: int
    #: In ascending order, and counted from the last, which is -1.
    axes: tuple[int, ...]
    #: One of ``primitives.COLLECTIVES``.
    kind: str
    #: Whether it is an error if one of these axes is empty.
    needs_elements: bool = False
    #: For ``"classes"``, the one label that need not be a class.
    ignore_index: int | None = None
    #: Whether a sum may leave out all but a sample of its terms, which depends on the shape alone.
    is_sampled: bool = False


class Leaf(NamedTuple):
    """One way of reading an array: as it is, or as its ``parent`` leaf after a placement.

    A leaf whose ``array`` is ``NO_ARRAY`` only has a shape, such as that of a reduction's result.
    """

    array: int
    name: str
    parent: int | None = None
    placement: Placement | Half | Across | None = None


NO_ARRAY = -1


class Check(NamedTuple):
    """A condition on a parameter, tested at every call."""

    value: Value
    accepts: Callable[[float], bool]
    complaint: str


class NeedsConstant(Exception):  # noqa: N818  # a signal to the tracer, never seen by users
    """Numbers traced as run-time arguments turned out to select a variant."""

    def __init__(self, slots: set[int]) -> None:
        self.slots = slots


class ArrayAsAxisError(TypeError):
    """The array with this number was used as an axis. It may have been a tuple of integers."""

    def __init__(self, array: int, rule: str) -> None:
        super().__init__(f"{rule}, but this is an array")
        self.array = array


class NotANumberError(TypeError):
    """Another library asked a traced value for its number or its array."""


class Graph:
    """The nodes of one trace. ``dtype`` is that of the call's first float array."""

    #: What ``**`` records. The tracer sets it, because that formula is itself written with values.
    power: Callable[[Value, Value], Value]

    def __init__(self, precision: Precision, dtype: DType | None = None) -> None:
        self.precision = precision
        self.dtype = dtype or DType(precision.name)
        self.nodes: list[Value] = []
        self.leaves: list[Leaf] = []
        #: The dtypes of the arrays, by their numbers.
        self.dtypes: dict[int, DType] = {}
        #: How many axes each array has.
        self.ranks: dict[int, int] = {}
        #: Whether the formula has a ``Collective``. Each result then has a shape of its own.
        self.reduces = False
        #: Whether an int8 array may be a condition, which is what pyopencl's comparisons give.
        self.int8_conditions = False
        #: Whether a row whose gradient is switched off everywhere gets exactly 0, even if its
        #: statistics are not finite. That takes one more sum.
        self.masks_totals = True
        #: Whether a sum over the last axes has its one order of addition, even at the price of a
        #: copy of arrays that are not contiguous along them.
        self.has_fixed_order = True
        #: Each value that was laid along channels or halved, with what became of it.
        self.moved: list[tuple[Value, Value]] = []
        #: The built-in ops that stay one node each, for a framework that has its own.
        self.opaque: Container[str] = ()
        self.checks: list[Check] = []
        self.limit = MAX_NODES
        self._shared: dict[tuple[object, ...], Value] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextlib.contextmanager
    def using(self, precision: Precision) -> Iterator[None]:
        """Record in the short or the long form of the same arithmetic."""
        before, self.precision = self.precision, precision
        try:
            yield
        finally:
            self.precision = before

    def node(self, op: NodeOp, *args: Value, kind: Kind = Kind.REAL) -> Value:
        # A constant is keyed by its text, because -0.0 == 0.0 and NaN != NaN.
        key = (repr(op.value) if isinstance(op, Const) else op, kind, *(arg.index for arg in args))
        if key not in self._shared:
            if len(self.nodes) >= self.limit:
                raise TooLargeError(
                    f"the expression has more than {self.limit} primitive operations; "
                    "split it into several fused functions"
                )
            self._shared[key] = Value(self, op, kind, args)
            self.nodes.append(self._shared[key])
        return self._shared[key]

    def number(self, leaf: Leaf) -> int:
        """A leaf's index in ``leaves``, to which it is added if it is new."""
        if leaf not in self.leaves:
            self.leaves.append(leaf)
        return self.leaves.index(leaf)

    def read(self, leaf: Leaf, kind: Kind = Kind.REAL) -> Value:
        return self.node(Input(self.number(leaf)), kind=kind)

    def across(self, leaf: int) -> Across | None:
        """What a leaf stands for, if it is a ``Collective``'s."""
        found = self.leaves[leaf].placement
        return found if isinstance(found, Across) else None

    def rank(self, leaves: int) -> int:
        """How many axes a value of these leaves has."""
        ranks = [0]
        for array, _, _, placement in (self.leaves[index] for index in members(leaves)):
            if isinstance(placement, Placement):
                ranks.append(self.rank(placement.target))
            else:
                ranks.append(self.rank(placement[0]) if placement else self.ranks[array])
        return max(ranks)


def current() -> Graph:
    graph = _active.get()
    if graph is None:
        raise TypeError("a traced value was used after its @fuse function returned; return it")
    return graph


def precision() -> Precision:
    return current().precision


def _binary(op: str, *, swapped: bool = False) -> Callable[[Value, Real], Value]:
    def method(self: Value, other: Real) -> Value:
        a, b = real(self), real(other)
        return apply(op, b, a) if swapped else apply(op, a, b)

    return method


class Value:
    """One element of an array, or one number, while a formula is traced."""

    __slots__ = ("args", "graph", "index", "kind", "leaves", "op")
    __array_ufunc__ = None  # makes `ndarray * value` come to us, where it gets a clear error

    def __init__(self, graph: Graph, op: NodeOp, kind: Kind, args: tuple[Value, ...]) -> None:
        self.graph = graph
        self.index = len(graph.nodes)
        self.op = op
        self.kind = kind
        self.args = args
        #: The leaves that broadcast to its shape, as a bit mask. It is 0 for a plain number.
        self.leaves: int = 0
        for arg in args:
            self.leaves |= arg.leaves
        if isinstance(op, Input | Collective):
            self.leaves = 1 << op.leaf

    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swapped=True)
    __le__, __ge__ = _binary("le"), _binary("le", swapped=True)

    def __eq__(self, other: Real) -> Value:  # type: ignore[override]
        return apply("eq", real(self), real(other))

    def __ne__(self, other: Real) -> Value:  # type: ignore[override]
        return apply("ne", real(self), real(other))

    def __neg__(self) -> Value:
        return apply("neg", real(self))

    def __pos__(self) -> Value:
        return real(self)

    def __abs__(self) -> Value:
        return apply("abs", real(self))

    def __and__(self, other: Value | bool) -> Value:
        return apply("and", truth(self), truth(other))

    def __or__(self, other: Value | bool) -> Value:
        return apply("or", truth(self), truth(other))

    def __xor__(self, other: Value | bool) -> Value:
        return (self | other) & ~(self & other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return apply("not", truth(self))

    def __rpow__(self, base: Real) -> Value:
        return real(base) ** self

    def __pow__(self, exponent: Real) -> Value:
        return current().power(real(self), real(exponent))

    def __index__(self) -> int:
        if self.leaves:
            raise TypeError("an axis or a count must be an integer, but this is an array")
        self._ask_for_constants()
        if not isinstance(self.op, Const):
            raise TypeError("an axis or a count has no derivative, and cannot be an op's result")
        return int(self.op.value)

    def __hash__(self) -> int:
        self._ask_for_constants()
        raise TypeError(
            "a traced value cannot be looked up in a set or a dict; compare it with `==` and "
            "write ca.where(condition, a, b)"
        )

    def __str__(self) -> str:
        self._ask_for_constants()
        return repr(self)

    def __format__(self, spec: str) -> str:
        return str(self)

    def _ask_for_constants(self) -> None:
        """If it is made of the call's numbers alone, trace again with their values."""
        if self.leaves:
            return
        if slots := {node.op.slot for node in ancestry([self]) if isinstance(node.op, Number)}:
            raise NeedsConstant(slots)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a traced value has no truth value, so Python's `if`, `and`, `or`, `min` and `max` "
            "cannot decide on it; write ca.where(condition, a, b), `&`, `|`, ca.minimum or "
            "ca.maximum, or pass a bool or a string to select a variant"
        )

    def __float__(self) -> NoReturn:
        raise NotANumberError(
            "a traced value is not a Python or NumPy number; use this library's ops on it, "
            "such as ca.exp or ca.sqrt in place of math's and NumPy's"
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        self.__float__()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a traced value cannot be indexed; slice the array and pass each part")

    def __getattr__(self, name: str) -> NoReturn:
        advice = "use this library's ops on it, or work that out first and pass it as an argument"
        if found := spelling(name):
            advice = f"write {found}"
        raise AttributeError(f"a traced value has no .{name}; {advice}")

    def __repr__(self) -> str:
        return f"<traced {self.kind.value} value>"


def dtype_of(value: Value) -> DType:
    """The dtype of an array or a cast. Any other value counts as having the call's."""
    graph = value.graph
    if isinstance(value.op, Input):
        return graph.dtypes.get(graph.leaves[value.op.leaf].array, graph.dtype)
    return value.op.dtype if isinstance(value.op, Cast) else graph.dtype


def _name_of(value: Value) -> str:
    """That of the parameter, if the value is an array as it was passed."""
    return value.graph.leaves[value.op.leaf].name if isinstance(value.op, Input) else "x"


def _own(value: Value) -> Value:
    if value.graph is not current():
        raise TypeError("a traced value of another @fuse call was used; pass it as an argument")
    return value


def real(value: object) -> Value:
    """``value`` as a traced float. A comparison counts as 0 or 1."""
    graph = current()
    if isinstance(value, Value):
        if isinstance(_own(value).op, Input) and dtype_of(value).is_index:
            raise IntegerArrayError(graph.leaves[members(value.leaves)[0]].array)
        if value.kind is Kind.REAL:
            return value
        if value.kind is Kind.BITS and isinstance(value.op, Cast):
            raise TypeError("what quantize gives can only be a result, or be passed to dequantize")
        if value.kind is Kind.BITS:
            remedy = f"write ca.dequantize({_name_of(value)}, 1.0) for its values as floats"
            raise refusal(dtype_of(value), remedy)
        if isinstance(value.op, Input):
            name = _name_of(value)
            raise TypeError(
                f"{name} is a bool array, which can only be a condition; "
                f"write ca.where({name}, a, b), or convert it to a float dtype"
            )
        return where(value, 1.0, 0.0)
    if isinstance(value, numbers.Real | np.bool_) or is_numpy_float(value):
        return graph.node(Const(graph.precision.round(float(value))))  # type: ignore[arg-type]
    if hasattr(value, "shape") or isinstance(value, list | tuple):
        raise TypeError(
            f"a fused function captured an array ({type(value).__name__}); "
            "make it a parameter of the function and pass it in the call"
        )
    raise TypeError(f"expected an array or a real number, got {shown(value)}")


def is_numpy_float(value: object) -> bool:
    """Covers ``ml_dtypes.bfloat16``, which is not registered as a ``numbers.Real``."""
    return isinstance(value, np.generic) and value.dtype.name.startswith(("float", "bfloat"))


def truth(value: object) -> Value:
    """``value`` as a traced condition."""
    if isinstance(value, bool | np.bool_):
        return current().node(Const(bool(value)), kind=Kind.TRUTH)
    if isinstance(value, Value) and value.kind is Kind.TRUTH:
        return _own(value)
    if (
        isinstance(value, Value)
        and isinstance(value.op, Input)
        and current().int8_conditions
        and dtype_of(value) is DType.INT8
    ):
        one = apply("to_bits", real(1.0))
        return apply("from_bits", apply("ior", _own(value), one)) != 1
    if isinstance(value, Value) and value.kind is Kind.BITS and isinstance(value.op, Input):
        name = _name_of(_own(value))
        raise TypeError(
            f"{name} has dtype {dtype_of(value)}, but a condition must be a comparison or a bool "
            f"array; pass `{name} != 0` in the call, in place of {name}"
        )
    real(value)  # a captured array has a better message than the one below
    raise TypeError("a condition must be a comparison or a bool array, such as `x != 0`")


def apply(primitive: str, *args: Value) -> Value:
    """Record a primitive, or fold it if its arguments are constants."""
    graph, kind = current(), RESULT_KIND[primitive]
    constants = [arg.op.value for arg in args if isinstance(arg.op, Const)]
    if len(constants) == len(args):
        return graph.node(Const(meaning(primitive, graph.precision)(*constants)), kind=kind)
    if primitive == "select" and isinstance(args[0].op, Const):
        chosen, other = args[1:] if constants[0] else args[:0:-1]
        if not other.leaves & ~chosen.leaves:  # the branch not taken still shapes the result
            return uncast(chosen)
    if primitive == "mul":
        for factor, other in (args, args[::-1]):
            if is_constant(factor, 1.0):
                return uncast(other)
    return graph.node(primitive, *args, kind=kind)


def is_constant(value: Value, number: float) -> bool:
    return isinstance(value.op, Const) and value.op.value == number


def where(condition: Value | bool, a: Real, b: Real) -> Value:
    return apply("select", truth(condition), real(a), real(b))


def fma(a: Real, b: Real, c: Real) -> Value:
    return apply("fma", real(a), real(b), real(c))


def with_derivative(result: Value, rule: Callable[..., Stated], *args: Value) -> Value:
    """``result``, to be differentiated by ``rule(*args)`` and not through its own primitives.

    The rule returns the partial derivative for the first argument, or a tuple for the first few.
    Calls with equal rules and arguments share a node, which keeps higher derivatives small.
    """
    if isinstance(result.op, Const):
        return result
    return current().node(Derivative(rule), result, *args)


def alias(value: Value, *beside: Value, tag: int | None = None) -> Value:
    """``value`` as a node of its own, which has the shape that it and ``beside`` broadcast to."""
    if tag is None and not any(other.leaves & ~value.leaves for other in beside):
        return value
    return current().node(Alias(tag), value, *beside)


def collective(operand: Value, across: Across) -> Value:
    """A reduction or a rotation of ``operand``, whose leaves take the place of ``across``'s."""
    graph = current()
    graph.reduces = True
    what = "a rotation" if across.kind in ROTATIONS else "a reduction"
    leaf = Leaf(NO_ARRAY, what, None, across._replace(operand=operand.leaves))
    return graph.node(Collective(graph.number(leaf)), operand)


def across_of(node: Value) -> Across | None:
    """What a node does, if it is a ``Collective``."""
    return node.graph.across(node.op.leaf) if isinstance(node.op, Collective) else None


def uncast(value: Value) -> Value:
    """The same value, which as a result would have the call's dtype."""
    return current().node(Alias(), value) if isinstance(value.op, Cast) else value


def ancestry(
    roots: Iterable[Value], *, lowered: bool = False, elementwise: bool = False
) -> list[Value]:
    """``roots`` and all they depend on, in order. ``lowered`` omits what only derivatives need.

    With ``elementwise`` it looks no further than the nearest reductions and rotations.
    """
    found: dict[int, Value] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.index not in found:
            found[node.index] = node
            if lowered and isinstance(node.op, Transparent):
                pending.append(node.args[0])
            elif not (elementwise and isinstance(node.op, Collective)):
                pending.extend(node.args)
    return [found[index] for index in sorted(found)]


def substituted(
    roots: Sequence[Value], inputs: Callable[[int, Kind], Value], *, elementwise: bool = False
) -> list[Value]:
    """The same expressions, with ``inputs(leaf, kind)`` in place of each input.

    With ``elementwise``, reductions stay as they are, and so go on reading the old inputs.
    """
    graph, new = current(), dict[int, Value]()
    for node in ancestry(roots, elementwise=elementwise):
        if isinstance(node.op, Input):
            new[node.index] = inputs(node.op.leaf, node.kind)
        elif across := across_of(node):
            new[node.index] = node if elementwise else collective(new[node.args[0].index], across)
        elif elementwise and isinstance(node.op, Shortenable) and _has_own_reduction(node):
            # Its short form would be recorded anew, and would reduce the new inputs.
            new[node.index] = graph.node(Alias(), new[node.args[0].index])
        else:
            new[node.index] = graph.node(
                node.op, *(new[a.index] for a in node.args), kind=node.kind
            )
    return [new[root.index] for root in roots]


def _has_own_reduction(node: Value) -> bool:
    result, *args = node.args
    return any(all(not arg.leaves >> n & 1 for arg in args) for n in members(result.leaves))


def members(mask: int) -> list[int]:
    """The leaves in a bit mask."""
    return [index for index in range(mask.bit_length()) if mask >> index & 1]
