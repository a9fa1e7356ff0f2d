"""`backward`: which gradients it gives, how it sums them, and what it refuses."""

import tracemalloc

import numpy as np
import pytest

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, backward_recipe, block, normal

NAMES = ("x", "w", "b", "skip")


def block_arrays(shape, dtype=np.float32, channels_last=False):
    def full(seed):
        array = normal(shape, dtype, seed)
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if channels_last else array

    return full(0), full(1), normal(shape[1], seed=2), normal(shape[1], dtype, 3), full(4)


def numeric(function, arrays, position, dy):
    """Central differences of `sum(function(*arrays) * dy)`."""
    gradient = np.zeros(arrays[position].shape)
    for index in np.ndindex(gradient.shape):
        sides = []
        for step in (1e-6, -1e-6):
            moved = [array.copy() for array in arrays]
            moved[position][index] += step
            sides.append((function(*moved) * dy).sum())
        gradient[index] = (sides[0] - sides[1]) / 2e-6
    return gradient


@pytest.mark.parametrize("channels_last", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("shape", [(3, 5, 7, 7), (1, 8, 4, 4), (16, 3, 40, 40), (6, 72, 24, 24)])
def test_one_pass_gives_all_gradients_of_the_block(rig, shape, channels_last):
    dy, x, w, b, skip = block_arrays(shape, np.float16, channels_last)
    gradients = rig.run(block.backward, dy, x, w, b, skip, wrt=NAMES)
    assert [(g.shape, g.dtype) for g in gradients] == [(a.shape, a.dtype) for a in (x, w, b, skip)]
    dx, dw, db, dskip = gradients
    weights = w.astype("f8")[:, None, None]
    inner = dy * oracle.slope("silu", x * weights + b[:, None, None])
    np.testing.assert_allclose(dx, inner * weights, rtol=1e-3, atol=1e-5)
    noise = 1e-6 * np.sqrt(x.size / len(w)) * 8
    np.testing.assert_allclose(dw, (inner * x).sum((0, 2, 3)), rtol=1e-6, atol=noise)
    np.testing.assert_allclose(db, inner.sum((0, 2, 3)), rtol=1e-3, atol=noise)
    assert_same_bits(dskip, dy)
    again = rig.run(block.backward, dy, x, w, b, skip, wrt=NAMES)
    for first, second in zip(gradients, again, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (lambda a, b, c: a * b / (2 + c * c) - abs(a) ** 3, [(3, 1), (4,), (2, 1, 1)]),
        (lambda a, b, c: ca.prelu(ca.prelu(a, b) - 1, b) * c, [(2, 3, 2), (3,), ()]),
        (lambda a, b, c: ca.scale_shift(a, b, axis=0) * ca.scale_shift(a, b), [(3, 3), (3,), (2,)]),
        (lambda a, b, c: ca.scale_shift(a, b * ca.exp(c), c), [(2, 2, 3), (6,), (1,)]),
        (lambda a, b, c: ca.where(c > 0, ca.maximum(a, b), (1 + a * a) ** b), [(5,), (5,), (5,)]),
        (lambda a, b, c: ca.power(a * a, 1.5, 2, 1) + ca.floor(b) * ca.swish(c, -2), [(4,)] * 3),
        (lambda a, b, c: ca.celu(a, -0.7) * ca.softplus(b, 3) * ca.shrink(c, 0.2, 1), [(6,)] * 3),
    ],
)
@pytest.mark.slow_on_opencl
def test_the_chain_rule_agrees_with_differences(rig, formula, shapes):
    fused = ca.fuse(formula)
    arrays = [normal(shape, "f8", seed) / 2 for seed, shape in enumerate(shapes)]
    arrays = [np.asarray(array) for array in arrays]
    dy = normal(fused(*arrays).shape, "f8", 9)
    for position, got in enumerate(rig.run(fused.backward, dy, *arrays, wrt=("a", "b", "c"))):
        np.testing.assert_allclose(got, numeric(fused, arrays, position, dy), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: ca.where(x > 0, ca.sqrt(x), 0.0),
        lambda x: ca.where(x <= 0, 1.0, ca.log(x) / x),
        lambda x: ca.sqrt(ca.where(x > 0, x, 0.0)),
        lambda x: ca.sqrt(ca.relu(x)),
        lambda x: ca.sqrt(ca.maximum(x, 1e-30) - 1e-30),
    ],
)
def test_the_branch_not_taken_contributes_exactly_zero(formula):
    x = np.array([-np.inf, -1.0, 0.0])
    assert ca.fuse(formula).backward(np.full(3, np.inf), x).tolist() == [0, 0, 0]


def test_sums_do_not_depend_on_the_thread_count():
    arrays, before = block_arrays((16, 8, 112, 112)), ca.get_num_threads()
    results = []
    for threads in (1, 2, 7, before):
        ca.set_num_threads(threads)
        results.append(np.stack(block.backward(*arrays, wrt=("w", "b"))))
    assert all((result == results[0]).all() for result in results)


def test_a_16_bit_sum_accumulates_in_a_wider_type(rig):
    ones = np.ones((60_000, 1), np.float16)
    assert rig.run(ca.scale_shift.backward, ones, ones, bias=ones[0], wrt="bias") == 60_000


@pytest.mark.parametrize("w_shape", [(1,), (16,), (16, 128, 128), (4, 1, 1, 128)], ids=str)
def test_scratch_is_far_smaller_than_the_input(rig, w_shape):
    x, w = rig.put(normal((4, 16, 128, 128))), rig.put(normal(w_shape))
    op = ca.fuse(lambda x, w: ca.prelu(x, w))
    recipe = backward_recipe(op, x, (x, w), ("w",), rig.backend, [rig.put(normal(w_shape))])
    scratch = recipe.specs[len(recipe.names) :]
    assert sum(np.prod(spec.shape) * spec.dtype.size for spec in scratch) <= x.nbytes / 32


def test_dy_in_another_memory_order_costs_no_more_memory_than_the_gradient(rig):
    x, w = rig.put(normal((4, 32, 64, 64))), rig.put(normal((32,)))
    dy = rig.put(normal((4, 64, 64, 32)).transpose(0, 3, 1, 2))
    recipe = backward_recipe(ca.prelu, dy, (x, w, 1), ("x", "slope"), rig.backend)
    allocated = recipe.specs[len(recipe.names) :]
    assert sum(np.prod(spec.shape) * spec.dtype.size for spec in allocated) <= x.nbytes * 33 / 32


def test_nothing_of_the_inputs_size_is_allocated_on_the_host():
    dy, *arrays = block_arrays((8, 16, 64, 64))
    outs = block.backward(dy, *arrays, wrt=NAMES)
    tracemalloc.start()
    block.backward(dy, *arrays, wrt=NAMES, out=outs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < dy.nbytes / 32


def test_every_gradient_may_overwrite_an_input(rig):
    fused = ca.fuse(lambda x, row, column: x * row * column)
    host = [np.round(normal(s, seed=n)) for n, s in enumerate([(5, 4), (5, 4), (4,), (5, 1)])]
    expected = fused.backward(*host, wrt=("x", "row", "column"))
    dy, x, row, column = map(rig.put, host)
    got = fused.backward(dy, x, row, column, wrt=("x", "row", "column"), out=(dy, row, column))
    assert all(result is out for result, out in zip(got, (dy, row, column), strict=True))
    for result, want in zip(got, expected, strict=True):
        np.testing.assert_array_equal(rig.get(result), want)


def test_a_sum_over_nothing_is_zero(rig):
    empty, w = np.ones((0, 3), "f4"), np.ones(3, "f4")
    dx, dw = rig.run(ca.prelu.backward, empty, empty, w, wrt=("x", "slope"), out=(None, rig.put(w)))
    assert (dx.shape, dw.tolist()) == ((0, 3), [0, 0, 0])


def test_the_default_is_the_first_float_array():
    x, mask = np.array([1.0, 2.0]), np.array([True, False])
    assert ca.where.backward(x, mask, x, 0.0).tolist() == [1, 0]
    assert ca.fma.backward(x, 3.0, x, 0.0).tolist() == [3, 6]


@pytest.mark.parametrize(
    ("dy", "options", "error", "message"),
    [
        (np.ones((3,)), {}, ValueError, r"dy has shape \(3,\), but must have shape \(2, 3\)"),
        (1.0, {}, TypeError, "dy must be an array"),
        (np.ones((2, 3), int), {}, TypeError, "astype"),
        (np.ones((2, 3), bool), {}, TypeError, "dy has dtype bool"),
        (None, {"wrt": "wieghts"}, ValueError, r"'wieghts' is not.*\('x', 'weights'\)"),
        (None, {"wrt": "bias"}, ValueError, "not a float array"),
        (None, {"wrt": 0}, TypeError, "wrt must be"),
        (None, {"wrt": ("x", "x"), "out": None}, ValueError, "twice"),
        (None, {"wrt": ("x", "weights")}, TypeError, "out must be a tuple"),
        (None, {"wrt": "weights"}, ValueError, "out for weights has shape"),
    ],
)
def test_a_wrong_call_writes_nothing(dy, options, error, message):
    x, out = np.ones((2, 3)), np.full((2, 3), 7.0)
    with pytest.raises(error, match=message):
        ca.scale_shift.backward(x if dy is None else dy, x, x[0], 2.0, **{"out": out, **options})
    assert (out == 7).all()


def test_two_gradients_cannot_share_an_out():
    x, out = np.ones(3), np.zeros(3)
    with pytest.raises(ValueError, match="out for up overlaps out for gate"):
        ca.glu.backward(x, x, x, wrt=("gate", "up"), out=(out, out))
