"""Tuples of results, casts, and the promise that fused equals unfused."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, lstm_cell, normal, op_named

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NaN inputs, in NumPy

GATES = (*normal((4, 6, 20)), normal(20, seed=1))


def test_one_kernel_gives_every_result(rig):
    i, f, g, o, c = (each.astype("f8") for each in GATES)
    cell = oracle.value("sigmoid", f) * c + oracle.value("sigmoid", i) * np.tanh(g)
    got = rig.run(lstm_cell, *GATES)
    np.testing.assert_allclose(got, (oracle.value("sigmoid", o) * np.tanh(cell), cell), atol=1e-6)


def test_each_result_has_the_shape_of_the_call():
    small, constant, whole = ca.fuse(lambda x, w: (w, 2.0, x + w))(normal((3, 4)), GATES[4][:4])
    assert small.shape == constant.shape == whole.shape == (3, 4)
    assert (small == GATES[4][:4]).all() and (constant == 2).all()  # noqa: PT018


def test_out_may_leave_results_to_allocate_and_may_be_an_input(rig):
    *gates, _ = map(rig.put, GATES)
    state = normal((6, 20), seed=2)
    c = rig.put(state)
    hidden, new = lstm_cell(*gates, c, out=(None, c))
    assert new is c
    for got, want in zip((hidden, c), lstm_cell(*GATES[:4], state), strict=True):
        assert_same_bits(rig.get(got), want)


def test_a_plan_returns_the_tuple():
    plan = lstm_cell.bind(*GATES)
    assert_same_bits(np.stack(plan()), np.stack(lstm_cell(*GATES)))


@pytest.mark.parametrize("given", [(True, True), (True, False), (False, True), (False, False)])
def test_dy_is_a_tuple_in_which_none_is_zero(rig, given):
    dys = [normal((6, 20), seed=n) * is_given for n, is_given in enumerate(given)]
    total = ca.fuse(
        lambda i, f, g, o, c, a, b: sum(map(ca.fma, lstm_cell(i, f, g, o, c), (a, b), (0, 0)))
    )
    want = total.backward(np.ones((6, 20), "f4"), *GATES, *dys, wrt=("o", "c"))
    dy = tuple(rig.put(dy) if is_given else None for dy, is_given in zip(dys, given, strict=True))
    for got, wanted in zip(
        rig.run(lstm_cell.backward, dy, *GATES, wrt=("o", "c")), want, strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def bad_outs():
    a, b, both = np.zeros((6, 20), "f4"), np.zeros((6, 20), "f4"), np.zeros((7, 20), "f4")
    yield a, TypeError, "tuple of 2.*got an array"
    yield (a,), TypeError, "tuple of 2.*got a tuple of 1"
    yield (a, b, None), TypeError, "got a tuple of 3"
    yield (a, a), ValueError, "overlap"
    yield (both[1:], both[:-1]), ValueError, "overlap"
    yield (a, b.astype("f8")), TypeError, r"out\[1\] has dtype float64"
    yield (a, b[1:]), ValueError, r"out\[1\] has shape"


@pytest.mark.parametrize(("out", "error", "message"), list(bad_outs()))
def test_a_bad_out_is_refused_before_anything_is_written(out, error, message):
    lstm_cell(*GATES, out=tuple(np.zeros((2, 6, 20), "f4")))  # so that this call may be replayed
    with pytest.raises(error, match=message):
        lstm_cell(*GATES, out=out)
    assert not any(each.any() for each in out if each is not None)


def test_tuples_and_arrays_are_not_taken_for_each_other():
    x = normal(3)
    with pytest.raises(TypeError, match="relu has one result"):
        ca.relu(x, out=(x,))
    with pytest.raises(TypeError, match="dy must be a tuple"):
        lstm_cell.backward(GATES[0], *GATES)
    assert ca.relu.backward((5.0, 6.0), np.array([1.0, -1.0])).tolist() == [5, 0]


def round_once(x, dtype):
    """ml_dtypes goes through float32, so choose between the neighbours of what it gives."""
    rough = x.astype(dtype)
    if x.dtype != np.float64 or dtype != ml_dtypes.bfloat16:
        return rough
    codes = rough.view("u2").astype(int)[:, None] + [0, -1, 1]
    near = codes.astype("u2").view(dtype).astype("f8")
    near = np.where(np.isinf(near), np.sign(near) * 2.0**128, near)
    distance = np.nan_to_num(abs(near - x[:, None]), nan=np.inf, posinf=np.inf)
    best = np.take_along_axis(codes, np.lexsort((codes % 2, distance))[:, :1], 1)[:, 0]
    return np.where(abs(x) < 2.0**128, best.astype("u2").view(dtype), rough)


def around_ties(dtype):
    halves = [np.sort(oracle.every_value(half).astype("f8")[:32768:5]) for half in oracle.HALVES]
    steps = [
        np.spacing(h.astype(t)).astype("f8") for h, t in zip(halves, oracle.HALVES, strict=True)
    ]
    ties = np.concatenate([h + s / 2 for h, s in zip(halves, steps, strict=True)] + [[65520.0]])
    ties = ties.astype(dtype)
    return np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])


@pytest.mark.parametrize("source", oracle.FLOATS, ids=str)
def test_a_cast_rounds_once_as_a_result_and_on_the_way(rig, source):
    x = oracle.sample(source)
    x = x if source.itemsize == 2 else np.concatenate([x, around_ties(source)])
    targets = [t for t in oracle.FLOATS if source.itemsize == 8 or t.itemsize < 8]
    stored = ca.fuse(lambda x: tuple(ca.cast(x, dtype) for dtype in targets))
    passing = ca.fuse(lambda x: tuple(ca.cast(-ca.cast(x, dtype), "float32") for dtype in targets))
    for dtype, a, b in zip(targets, rig.run(stored, x), rig.run(passing, x), strict=True):
        assert_same_bits(a, round_once(x, dtype))
        assert_same_bits(b, -round_once(x, dtype).astype("f4"))


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("f2"), "half"])
def test_a_dtype_may_be_spelled_in_any_way(dtype):
    assert ca.cast(np.ones(2), dtype).dtype == np.float16


@pytest.mark.parametrize("dtype", ["float17", "int8", int, None, 3, np.ones(1), np.complex64])
def test_an_unknown_dtype_is_refused(dtype):
    with pytest.raises((ValueError, TypeError), match="dtype must be one of float16"):
        ca.cast(np.ones(2), dtype)


def test_a_float64_result_makes_the_arithmetic_float64():
    x = np.float32([3])
    third, narrow = ca.fuse(lambda x: (ca.cast(1 / x, "float64"), 1 / x))(x)
    assert (third[0], narrow.dtype) == (1 / 3, np.float32)


def test_the_gradient_passes_through_a_cast(rig):
    x, dy = normal(30, ml_dtypes.bfloat16), normal(30, seed=1)
    wide = ca.fuse(lambda x: ca.cast(ca.cast(x * 2, "float16"), "float32"))
    assert_same_bits(rig.run(wide.backward, dy, x), (2 * dy).astype(x.dtype))


@pytest.mark.parametrize("name", oracle.ACTIVATIONS)
@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
def test_fused_equals_unfused_for_every_16_bit_value(name, dtype):
    (op, rest), x = op_named(name), oracle.every_value(dtype)
    fused = ca.fuse(
        lambda x: (op(x, *rest), ca.cast(op(ca.cast(x + 0.25, dtype), *rest), dtype) * 3)
    )
    lone, chained = fused(x)
    assert_same_bits(lone, op(x, *rest))
    assert_same_bits(chained, ca.fma(op(ca.fma(x, 1, 0.25), *rest), 3, -0.0))


STEPS = [ca.gelu, ca.silu, ca.mish, ca.tanh, ca.elu, ca.sin, ca.softplus, ca.relu2]
STEPS += [ca.swiglu, ca.geglu, ca.maximum, ca.clamped_swiglu, ca.prelu]


def test_random_chains_equal_their_separate_calls(rig):
    @settings(max_examples=40 if rig.backend == "cpu" else 3)
    @given(
        st.lists(
            st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)),
            min_size=1,
            max_size=4,
        ),
        st.sampled_from(oracle.FLOATS[:3]),
    )
    def check(steps, dtype):
        def chain(x, y, store=lambda value: ca.cast(value, dtype)):
            values = [x, y]
            for op, *picks in steps:
                count = 1 if op in STEPS[:8] else 2
                values.append(store(op(*(values[-1 - n % len(values)] for n in picks[:count]))))
            return tuple(values[2:])

        x, y = normal((2, 50, 40), dtype)
        for got, want in zip(rig.run(ca.fuse(chain), x, y), chain(x, y, lambda v: v), strict=True):
            assert_same_bits(got, want)

    check()
