"""Every device gives the CPU backend's bits."""

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, block, normal, op_named


def cases():
    """Each activation in float32, and in the other types in turn; `make stress` has them all."""
    for n, name in enumerate(oracle.ACTIVATIONS):
        quick = (np.float32, oracle.HALVES[n % 2], *[np.float64] * (n % 3 == 2))
        for dtype in oracle.FLOATS:
            marks = [] if dtype in quick else [pytest.mark.slow]
            marks += [pytest.mark.slow_on_opencl] * (dtype == np.float64)
            yield pytest.param(name, dtype, id=f"{name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_an_activation(accelerator, name, dtype):
    (op, rest), x = op_named(name), oracle.sample(dtype)
    assert_same_bits(accelerator.run(op, x, *rest), op(x, *rest))


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
def test_a_derivative(accelerator, name):
    (op, rest), x = op_named(name), oracle.sample(np.float32)
    dy = normal(x.shape)
    assert_same_bits(accelerator.run(op.backward, dy, x, *rest), op.backward(dy, x, *rest))


@pytest.mark.parametrize("op", [ca.glu, ca.reglu, ca.swiglu, ca.geglu], ids=repr)
def test_a_gated_op(accelerator, op):
    gate = oracle.sample(np.float16)
    up = normal(gate.shape, np.float16)
    assert_same_bits(accelerator.run(op, gate, up), op(gate, up))


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_a_fused_block(accelerator, dtype):
    x = oracle.sample(dtype)[: 2 * 32 * 28 * 28].reshape(2, 32, 28, 28)
    arrays = x, normal(32, seed=1), normal(32, dtype, seed=2), normal(x.shape, dtype, seed=3)
    assert_same_bits(accelerator.run(block, *arrays), block(*arrays))


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "erf", "sqrt", "round", "sign"])
def test_a_function_that_calls_no_maths_library(accelerator, name):
    op, x = getattr(ca, name), oracle.sample(np.float32)
    assert_same_bits(accelerator.run(op, x), op(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_maths_functions(accelerator, dtype):
    names = oracle.MATHS if dtype == np.float32 else ("sin", "cos")
    every = ca.fuse(lambda x: tuple(getattr(ca, name)(x) for name in names))
    x = oracle.sample(dtype)
    x = x[~(abs(x) > 2**17)]
    for got, want in zip(accelerator.run(every, x), every(x), strict=True):
        assert_same_bits(got, want)


def test_a_general_power(accelerator):
    power, x = ca.fuse(lambda x, y: x**y), oracle.sample(np.float32)
    assert_same_bits(accelerator.run(power, x, x[::-1].copy()), power(x, x[::-1]))
