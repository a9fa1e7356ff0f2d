"""formula/ on its own: graphs, gradients, lowering, shapes and rounding, with no backend."""

import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cudnn_act.formula import elementary
from cudnn_act.formula.channels import Shapes, Walk, along, channel_shape
from cudnn_act.formula.conversions import rounded
from cudnn_act.formula.gradient import directional, gradients, moving, power
from cudnn_act.formula.graph import Graph, Leaf, NeedsConstant, fma, real, where, with_derivative
from cudnn_act.formula.nodes import Const, Input, Number
from cudnn_act.formula.precision import DOUBLE, SINGLE
from cudnn_act.formula.primitives import Kind, meaning
from cudnn_act.formula.program import blended, lower
from cudnn_act.support.dtypes import DType


@pytest.fixture
def graph():
    graph = Graph(DOUBLE)
    graph.power = power
    with graph.recording():
        yield graph


@pytest.fixture
def x(graph):
    return graph.read(Leaf(0, "x"))


@pytest.fixture
def y(graph, x):
    return graph.read(Leaf(1, "y"))


def interpret(program, inputs, uniforms=()):
    """A program's outputs for one element."""
    precision, known = program.precision, []
    for op, kind, args, attr in program.instructions:
        if op == "input":
            known.append(inputs[attr])
        elif op in ("const", "uniform"):
            bits = attr if op == "const" else uniforms[attr]
            known.append(precision.from_bits(bits) if kind is Kind.REAL else bits)
        else:
            known.append(meaning(op, precision)(*(known[n] for n in args)))
    return [known[n] for n in program.outputs]


def at(value, *inputs):
    program, leaves, _ = lower(value.graph, [value])
    return interpret(program, [inputs[leaf] for leaf in leaves])[0]


def slopes(value, dy=1.0):
    return [
        slope
        for _, slope in gradients([(value, real(dy))], lambda node: isinstance(node.op, Input))
    ]


def test_equal_nodes_are_shared_and_constants_are_folded(x):
    assert (x + 1) * x is (x + 1) * x
    assert x * 1 is x
    assert (real(2) * 3 + 1).op == Const(7)
    assert x + 0.0 is not x + -0.0


def test_a_number_that_python_needs_asks_for_its_value(graph, x):
    count = graph.node(Number(3)) + 1
    with pytest.raises(NeedsConstant) as raised:
        range(count)
    assert raised.value.slots == {3}
    with pytest.raises(TypeError, match="this is an array"):
        range(x)


def test_work_on_numbers_alone_is_left_to_the_host(graph, x):
    number = graph.node(Number(0))
    program, _, scalars = lower(graph, [x * (1 / number)])
    assert [step.op for step in program.instructions] == ["input", "uniform", "mul"]
    assert struct.unpack("d", scalars.pack([4.0])) == (0.25,)


def test_the_chain_rule(x, y):
    for_x, for_y = slopes(fma(x, x, y) / y - abs(x) ** 3)
    assert (at(for_x, -2.0, 4.0), at(for_y, -2.0, 4.0)) == (-1 + 12, -4 / 16)


def test_a_branch_that_is_not_taken_adds_exactly_nothing(x):
    (slope,) = slopes(where(x > 0, 1 / x, 5.0), math.inf)
    assert (at(slope, 0.0), at(slope, 1.0)) == (0, -math.inf)


def test_a_stated_derivative_replaces_the_chain_rule_and_can_be_differentiated(x):
    (first,) = slopes(with_derivative(x * 0, lambda x: x * x, x))
    (second,) = slopes(first)
    assert (at(first, 3.0), at(second, 3.0)) == (9, 6)


def test_bit_tricks_without_a_stated_derivative_are_an_error_and_not_zero(x):
    with pytest.raises(TypeError, match="has no derivative"):
        slopes(elementary.exp(x))


def test_a_direction_tells_apart_two_uses_of_one_value(x, y):
    (a, b), tag = moving([x, x], [None, y])
    rate = directional(a * b**2, tag)
    assert at(rate, 3.0, 10.0) == 3 * 2 * 3 * 10


def test_blending_adds_two_uniforms_and_an_input(graph, x):
    program = blended(lower(graph, [x * x]).program, (0,), True)
    assert interpret(program, [3.0, 5.0], [DOUBLE.to_bits(2.0), DOUBLE.to_bits(10.0)]) == [68]


@pytest.mark.parametrize("point", [-700.0, -3.3, 1e-9, 0.5, 709.0])
def test_the_exponential_and_the_logarithm_are_formulas(x, point):
    assert at(elementary.exp(x), point) == pytest.approx(math.exp(point), rel=5e-16, abs=0)
    assert at(elementary.log(x), abs(point)) == pytest.approx(math.log(abs(point)), rel=5e-16)


def test_a_channel_array_is_a_leaf_of_its_own_that_walks_the_targets_axes(graph, x, y):
    placed = along(y, x, 1, "weights")
    shapes = Shapes(graph.leaves, [(2, 3, 4, 5), (12,)])
    assert shapes.walk(placed.op.leaf, Walk((12,), (8,))) == ((1, 3, 4, 1), (0, 32, 8, 0), 0)
    with pytest.raises(ValueError, match=r"\(3,\) or \(3, 4\)"):
        channel_shape((4,), (2, 3, 4), 1, "weights")


@given(st.floats(allow_nan=False))
def test_rounding_is_numpys(value):
    with np.errstate(over="ignore"):
        assert SINGLE.to_bits(value) == np.float32(value).view("u4")
        assert SINGLE.round(value) == np.float32(value)
        with Graph(DOUBLE).recording():
            assert rounded(real(value), DType.FLOAT32).op.value == np.float32(value)
            assert rounded(real(value), DType.FLOAT16).op.value == np.float16(value)
