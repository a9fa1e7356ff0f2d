"""Derivatives of quotients and powers, where a slope or a partial product is out of range."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.calls.derived import Tangent
from testkit.helpers import assert_same_bits

SIZES = {
    "f4": [1.5e-45, 1e-40, 3e-30, 7e-20, 1e-7, 0.7, 1, 3, 1e7, 3e19, 7e29, 3e38],
    "f8": [5e-324, 1e-310, 3e-240, 7e-155, 1e-50, 0.7, 1, 3, 1e50, 3e154, 7e239, 1.7e308],
}


def powered(n):
    """`x ** n` with its first and second derivative."""
    return lambda x: x**n, lambda x: n * x ** (n - 1), lambda x: n * (n - 1) * x ** (n - 2)


#: A formula, its exact first and second derivative, and whether it takes negative numbers.
FUNCTIONS = {
    **{f"x ** {n}": (*powered(n), True) for n in (2, 3, 4, 7, 64, 65, -1, -2, -3, -64)},
    **{f"x ** {n}": (*powered(n), False) for n in (0.5, -0.5, 1.5, 2.25, -3.75)},
    "3 / x": (lambda x: 3 / x, lambda x: -3 / x**2, lambda x: 6 / x**3, True),
    "reciprocal": (ca.reciprocal, *powered(-1)[1:], True),
    "sqrt": (ca.sqrt, *powered(0.5)[1:], False),
    "rsqrt": (ca.rsqrt, *powered(-0.5)[1:], False),
    "log": (ca.log, lambda x: 1 / x, lambda x: -1 / x**2, False),
    "log1p": (ca.log1p, lambda x: 1 / (1 + x), lambda x: -1 / (1 + x) ** 2, False),
}
DIVIDE, POWER = ca.fuse(lambda x, y: x / y), ca.fuse(lambda x, y: x**y)


def grid(dtype, *axes):
    return list(np.array(list(itertools.product(*axes)), dtype).T.copy())


def signed(dtype):
    return SIZES[dtype] + [-size for size in SIZES[dtype][::3]]


def assert_exact(got, function, *arrays, ulp=8):
    """`got` is `function` of the arrays in arithmetic without a limit to its range, rounded."""
    rows, info = list(zip(*(array.tolist() for array in arrays), strict=True)), np.finfo(got.dtype)
    with mp.workprec(80), np.errstate(all="ignore"):
        want = np.array([float(function(*map(mp.mpf, row))) for row in rows]).astype(got.dtype)
        allowed = ulp * np.maximum(abs(want) * info.eps, info.smallest_subnormal)
        right = np.where(np.isinf(want), got == want, abs(got - want) <= allowed)
    wrong = [(rows[n], got[n], want[n]) for n in np.flatnonzero(~right)]
    assert not wrong, f"{len(wrong)} of {len(rows)}: {wrong[:4]}"


def tangent(op, arrays, rates):
    return op._operation.derived(Tangent, None).forward((*arrays, *rates))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zero_over_a_subnormal_number_has_the_gradient_zero(rig, dtype):
    dy, x, y = np.array([[1], [0], [SIZES[dtype][1]]], dtype)
    assert rig.run(DIVIDE.backward, dy, x, y, wrt="y") == 0


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_quotient_in_both_modes(dtype):
    dy, x, y = grid(dtype, [0, *SIZES[dtype]], [0, *signed(dtype)], signed(dtype))
    dx, dz = DIVIDE.backward(dy, x, y, wrt=("x", "y"))
    for got in dx, tangent(DIVIDE, (x, y), (dy, None)):
        assert_exact(got, lambda dy, y: dy / y, dy, y, ulp=1)
    for got in dz, tangent(DIVIDE, (x, y), (None, dy)):
        assert_exact(got, lambda dy, x, y: -dy * x / y**2, dy, x, y, ulp=2)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_in_both_modes_and_to_second_order(name, dtype):
    formula, first, second, takes_negative = FUNCTIONS[name]
    op, points = ca.fuse(lambda x: formula(x)), signed(dtype) if takes_negative else SIZES[dtype]
    ulp = 40 if "64" in name or "65" in name else 8  # each multiplication rounds
    dy, x = grid(dtype, [0, *signed(dtype)], points)
    for got in op.backward(dy, x), tangent(op, (x,), (dy,)):
        assert_exact(got, lambda dy, x: dy * first(x), dy, x, ulp=ulp)
    rate, dy, x = grid(dtype, SIZES[dtype][::2], [0, *SIZES[dtype][1::2]], points)
    got = op._operation.derived(Tangent, None).backward(dy, (x, rate))
    assert_exact(got, lambda rate, dy, x: rate * dy * second(x), rate, dy, x, ulp=ulp)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_power_of_two_arrays(dtype):
    exponents = [-40, -3, -1.25, 0, 0.5, 1, 2, 2.75, 5, 1e4]
    dy, x, y = grid(dtype, [0, *SIZES[dtype]], SIZES[dtype], exponents)
    dx, dz = POWER.backward(dy, x, y, wrt=("x", "y"))
    for got in dx, tangent(POWER, (x, y), (dy, None)):
        assert_exact(got, lambda dy, x, y: dy * y * x ** (y - 1), dy, x, y)
    for got in dz, tangent(POWER, (x, y), (None, dy)):
        assert_exact(got, lambda dy, x, y: dy * x**y * mp.log(x), dy, x, y)
    dy, x, y = grid(dtype, SIZES[dtype], [-size for size in SIZES[dtype]], [-3, -2, 2, 5])
    assert_exact(POWER.backward(dy, x, y), lambda dy, x, y: dy * y * x ** (y - 1), dy, x, y)
    assert np.isnan(POWER.backward(dy, x, y + 0.5)).all()


def test_a_quotient_to_second_order_through_autograd(need):
    torch, sizes = need("torch"), SIZES["f4"]
    arrays = grid("f4", sizes[::2], [0, *sizes[1::2]], [0, *sizes[::2]], sizes)
    rate, dy, x, y = (torch.tensor(array, requires_grad=True) for array in arrays)
    (first,) = torch.autograd.grad(DIVIDE(x, y), y, dy, create_graph=True)
    exact = (
        lambda rate, dy, x, y: -rate * x / y**2,
        lambda rate, dy, x, y: -rate * dy / y**2,
        lambda rate, dy, x, y: 2 * rate * dy * x / y**3,
    )
    for got, function in zip(torch.autograd.grad(first, (dy, x, y), rate), exact, strict=True):
        assert_exact(got.numpy(), function, *arrays)


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, y: x / y,
        lambda m, x, y: m.reciprocal(y) + m.sqrt(x),
        lambda m, x, y: m.log(x) + m.rsqrt(y),
        lambda m, x, y: m.log1p(x) + y**3,
        lambda m, x, y: x**2 + y**-2,
        lambda m, x, y: x**2.5 + y**-0.25,
    ],
)
def test_zeros_infinities_and_nan_give_what_torch_gives_in_float64(need, formula):
    torch, special = need("torch"), [0, 1e-30, 2, -2, 1e30, math.inf, math.nan]
    dy, x, y = grid("f4", special, special, special)
    wide = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, y)]
    wants = torch.autograd.grad(formula(torch, *wide), wide, torch.tensor(dy).double())
    gots = ca.fuse(lambda x, y: formula(ca, x, y)).backward(dy, x, y, wrt=("x", "y"))
    for got, want in zip(gots, wants, strict=True):
        np.testing.assert_allclose(got, want.float(), rtol=1e-6)


def test_a_divisor_that_is_a_number_or_is_broadcast():
    dy, x = np.float32([[1e-30, 0], [1e-30, 1]]), np.float32([[1e-20, 5], [1e-20, 0]])
    y = np.float32([1e-40, 1e-40])
    want = -(dy.astype("f8") * x).sum(0) / y.astype("f8") ** 2
    np.testing.assert_allclose(DIVIDE.backward(dy, x, y, wrt="y"), want, rtol=1e-6)
    np.testing.assert_allclose(tangent(DIVIDE, (x[0], 1e-40), (dy[0], None)), dy[0] / y)


@pytest.mark.parametrize("op", [DIVIDE, POWER], ids=["x / y", "x ** y"])
def test_the_bits_are_the_same_on_every_device(accelerator, op):
    values = [0, *signed("f4"), math.inf, math.nan]
    arrays, backward = grid("f4", *[values] * 3), functools.partial(op.backward, wrt=("x", "y"))
    assert_same_bits(np.stack(accelerator.run(backward, *arrays)), np.stack(backward(*arrays)))
