"""Any shape, strides, offset and aliasing acts as a dense copy does, and writes nothing else."""

import itertools
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, block, normal

#: Each buffer gets another, or an op that passes one guard on to the next would go unseen.
GUARDS = itertools.cycle(range(0x41, 0x60))


class Placed:
    """`data` inside a guarded device buffer, with its axes permuted, stepped and padded."""

    #: Bytes on each side. Under `--unguarded` the buffer ends with the last element.
    guard = 64

    def __init__(self, rig, data, order=None, steps=None, pad=0, shift=0):
        rank, size = data.ndim, data.dtype.itemsize
        order, steps = order or range(rank), steps or [1] * rank
        strides, reach = [0] * rank, size
        for axis in reversed(order):
            strides[axis] = reach * steps[axis]
            reach = reach * abs(steps[axis]) * max(data.shape[axis], 1) + pad * size
        below = sum((1 - n) * s for n, s in zip(data.shape, strides, strict=True) if s < 0 < n)
        self.window = (data.dtype, data.shape, tuple(strides), self.guard + shift * size + below)
        if not self.guard and data.size:
            reach = size + sum((n - 1) * abs(s) for n, s in zip(data.shape, strides, strict=True))
        self.image = np.full(reach + shift * size + 2 * self.guard, next(GUARDS), np.uint8)
        self._host(self.image)[...] = data
        self.rig, self.buffer = rig, rig.buffer(self.image)
        self.array = rig.window(self.buffer, *self.window)

    def _host(self, image):
        dtype, shape, strides, offset = self.window
        return np.ndarray(shape, dtype, image, offset, strides)

    def assert_holds(self, expected):
        found = self.rig.get(self.buffer)
        assert_same_bits(self._host(found), expected)
        self._host(self.image)[...] = self._host(found)
        assert (found == self.image).all(), "bytes outside the array were written"


@pytest.fixture(autouse=True, scope="module")
def _guards(pytestconfig):
    """A guard lies inside the allocation, so memcheck would not see a read of it."""
    if pytestconfig.getoption("--unguarded"):
        Placed.guard = 0


@st.composite
def placements(draw, rank):
    plain = draw(st.booleans())
    return {
        "order": None if plain else draw(st.permutations(range(rank))),
        "steps": None if plain else [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in range(rank)],
        "pad": draw(st.sampled_from([0, 0, 1, 4, 8])),
        "shift": draw(st.sampled_from([0, 0, 1, 2, 4])),
    }


SIZES = st.sampled_from([1, 2, 3, 4, 7, 8, 16, 33, 49, 64, 300])
SHAPES = st.lists(SIZES, max_size=5).map(tuple).filter(lambda shape: math.prod(shape) < 60_000)


@ca.fuse
def difference(a, b):
    return a - 2 * b


@given(data=st.data(), shape=SHAPES)
@settings(max_examples=120)
def test_random_layouts_and_broadcasts(rig, data, shape):
    # Each new kind of layout is a new kernel on a GPU, so only the host draws the dtype.
    dtype = data.draw(st.sampled_from(oracle.FLOATS)) if rig.backend == "cpu" else np.float16
    narrower = tuple(data.draw(st.sampled_from([n, n, 1])) for n in shape)
    a, b = normal(shape, dtype), normal(narrower[data.draw(st.integers(0, len(shape))) :], dtype, 1)
    wide = np.float64 if dtype == np.float64 else np.float32
    expected = np.asarray(a.astype(wide) - 2 * b.astype(wide)).astype(dtype)
    first, second = (Placed(rig, x, **data.draw(placements(x.ndim))) for x in (a, b))
    in_place = data.draw(st.booleans())
    out = first if in_place else Placed(rig, np.zeros_like(a), **data.draw(placements(a.ndim)))
    assert difference(first.array, second.array, out=out.array) is out.array
    out.assert_holds(expected)
    second.assert_holds(b)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_every_head_and_tail(rig, dtype):
    for count in [*range(20), 31, 32, 33, 127, 129, 2047, 2049]:
        x = normal(count, dtype)
        expected = np.where(x > 1, x, 0)
        for shift, other in ((0, 0), (1, 1), (3, 3), (7, 7), (1, 0), (0, 2)):
            out = Placed(rig, np.ones_like(x), shift=other)
            ca.thresholded_relu(Placed(rig, x, shift=shift).array, out=out.array)
            out.assert_holds(expected)


@pytest.mark.parametrize("count", [(1 << 20) + 8192 + 13, (1 << 23) + 5])
def test_arrays_large_enough_for_unrolled_tiles_threads_and_streaming_stores(rig, count):
    x = normal(count)
    out = Placed(rig, np.ones_like(x), shift=4 * (count > 1 << 23) or 1)
    ca.thresholded_relu(Placed(rig, x, shift=1).array, out=out.array)
    out.assert_holds(np.where(x > 1, x, 0))


@pytest.mark.memcheck
@pytest.mark.parametrize("channels_last", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "shape",
    [(2, 5, 7, 7), (3, 3, 9, 11), (2, 16, 8, 8), (2, 12, 14, 14), (5, 3, 1, 3), (9, 64, 64, 60)],
    ids=str,
)
def test_channel_arrays(rig, shape, channels_last):
    x, skip = normal(shape, np.float16), normal(shape, np.float16, 1)
    w, b = normal(shape[1], seed=2), normal(shape[1], np.float16, 3)
    order = (0, 2, 3, 1) if channels_last else None
    spread = [np.broadcast_to(v[:, None, None], shape).copy() for v in (w, b)]
    for shift in (0, 3):
        out, *arrays = (Placed(rig, v, order, shift=shift) for v in (np.ones_like(x), x, skip))
        block(arrays[0].array, rig.put(w), rig.put(b), arrays[1].array, out=out.array)
        out.assert_holds(block(x, *spread, skip))


@pytest.mark.memcheck
@pytest.mark.parametrize("width", [8, 3420, pytest.param(3421, marks=pytest.mark.rehearsed), 11008])
def test_halves_of_a_projection(rig, width):
    h = normal((5, 2 * width), np.float16)
    whole = rig.put(h)
    expected = ca.swiglu(h[:, :width].copy(), h[:, width:].copy())
    assert_same_bits(rig.get(ca.swiglu(whole[:, :width], whole[:, width:])), expected)
    ca.swiglu(whole[:, :width], whole[:, width:], out=whole[:, width:])
    assert_same_bits(rig.get(whole), np.hstack([h[:, :width], expected]))


def test_a_slice_and_a_zero_stride_view_act_as_their_copies(rig):
    for view in np.arange(10.0).reshape(2, 5)[:, :4] - 4, np.broadcast_to(normal(3, "f8"), (4, 3)):
        assert_same_bits(rig.run(ca.celu, view), ca.celu(view.copy()))
    sliced = (np.arange(10.0).reshape(2, 5) - 4)[:, :4]
    assert_same_bits(rig.run(ca.celu, sliced), ca.celu(sliced.copy()))


@pytest.mark.memcheck
@pytest.mark.racecheck
def test_many_broadcast_arrays_of_many_axes_and_a_summed_gradient(rig):
    rng, names = np.random.default_rng(0), ", ".join(f"x{n}" for n in range(16))
    shapes = [[4 if n * 17 >> axis & 1 else 1 for axis in range(8)] for n in range(16)]
    shapes[1], shapes[2] = [4, 1] * 4, [4] * 7 + [1]
    arrays = [rng.integers(0, 4, shape).astype("f4") for shape in shapes]
    op = ca.fuse(eval(f"lambda {names}: sum([{names}][::-1]) * x1"))
    total = sum(arrays)
    assert op.explain(*arrays, backend="cuda").source.count('extern "C"') == 1  # no vector kernel
    assert_same_bits(rig.run(op, *arrays), total * arrays[1])
    got = rig.run(op.backward, np.ones_like(total), *arrays, wrt="x1")
    assert_same_bits(got, (total + arrays[1]).sum((1, 3, 5, 7), keepdims=True))


def test_many_axes_that_do_not_merge(rig):
    x = normal((3,) * 9)[(slice(0, 2),) * 9]
    assert_same_bits(rig.run(ca.relu, x), np.maximum(x, 0))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)], ids=str)
def test_empty_and_single_element_arrays(rig, shape):
    x = normal(shape)
    assert_same_bits(rig.run(ca.thresholded_relu, x, -9.0), x)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1), (1, 2, 0)], ids=str)
def test_the_result_has_the_memory_order_of_the_first_array(rig, order):
    x, other = normal((4, 6, 10)).transpose(order), normal((4, 6, 10)).transpose(order).copy()
    assert difference(rig.put(x), rig.put(other)).strides == x.strides
    gapped = normal((4, 6, 20))[..., :10].transpose(order)
    assert ca.selu(rig.put(gapped)).strides == x.strides


@pytest.mark.memcheck
@pytest.mark.racecheck
@given(data=st.data(), shape=SHAPES)
@settings(max_examples=50)
def test_gradients_are_summed_over_any_axes(rig, data, shape):
    narrower = tuple(data.draw(st.sampled_from([n, 1])) for n in shape)
    # Small integers, so that every order of summation gives the same.
    a, b, dy = (np.round(normal(s, seed=n)) for n, s in enumerate((shape, narrower, shape)))
    placement = data.draw(placements(len(shape)))
    if rig.backend != "cpu":
        placement["steps"] = None
    da, db = (Placed(rig, np.ones_like(x), **placement) for x in (a, b))
    arrays = [Placed(rig, np.asarray(x), **placement).array for x in (dy, a, b)]
    ca.fma.backward(*arrays, 1.0, wrt=("a", "b"), out=(da.array, db.array))
    axes = tuple(n for n, size in enumerate(narrower) if size == 1)
    da.assert_holds(np.asarray(dy * b))
    total = np.asarray((dy * a).sum(axes, keepdims=True))
    np.testing.assert_array_equal(rig.get(db.array), total)
    db.assert_holds(rig.get(db.array))


@pytest.mark.rehearsed
@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize("order", [None, (0, 2, 1)], ids=["channels first", "channels last"])
def test_both_channel_gradients_are_summed_in_one_call(rig, order):
    """The second sum reuses the shared memory of the first, which racecheck must get to see."""
    x, dy = (np.round(normal((9, 8, 700), seed=seed)) for seed in (0, 1))
    arrays, w = [Placed(rig, v, order).array for v in (dy, x)], rig.put(normal(8))
    dw, db = (Placed(rig, normal(8)) for _ in range(2))
    ca.scale_shift.backward(*arrays, w, w, wrt=("weights", "bias"), out=(dw.array, db.array))
    dw.assert_holds((dy * x).sum((0, 2)))
    db.assert_holds(dy.sum((0, 2)))


MIXED = ca.fuse(lambda x, w, other: (ca.prelu(x, w) + other, x * other))


def laid_out(array, order):
    return array if order == "NCHW" else array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


BROAD = (2, 72, 8, 40), (2, 37, 23, 43), (1, 930, 7, 7), (2, 16, 4, 4)
NARROW = (2, 3, 56, 56), (2, 3, 37, 43), (1, 2, 50, 88), (3, 4, 16, 16), (2, 15, 20, 31)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "dtype", [pytest.param("f2", marks=[pytest.mark.racecheck, pytest.mark.rehearsed]), "f4", "f8"]
)
@pytest.mark.parametrize("first", ["NCHW", "NHWC"])
@pytest.mark.parametrize("shapes", [BROAD, NARROW], ids=["broad", "narrow"])
def test_arrays_in_both_memory_orders_are_tiled(rig, dtype, first, shapes):
    """Whole and ragged tiles, short and long rows, read and written across."""
    second = "NHWC" if first == "NCHW" else "NCHW"
    for shape in shapes:
        x, w, other = normal(shape, dtype), normal(shape[1], seed=1), normal(shape, dtype, seed=2)
        outs = tuple(rig.put(laid_out(np.zeros_like(x), order)) for order in (first, second))
        got = rig.run(MIXED, laid_out(x, first), w, laid_out(other, second), out=outs)
        assert_same_bits(np.stack(got), np.stack(MIXED(x, w, other)))


@pytest.mark.parametrize(("dtype", "channels"), [("f2", 3), ("f4", 12), ("f8", 5), ("f2", 7)])
def test_a_last_tile_of_one_pixel_stays_within_its_arrays(dtype, channels):
    planes = normal((channels, 6000), dtype).T
    pixels, twice = planes.copy(), ca.fuse(lambda a, b: (a + b, a - 2 * b))
    for length in range(257, 5990, 16):
        for a, b in (pixels, planes), (planes, pixels):
            outs = np.zeros_like(a), np.zeros_like(b)
            twice(a[:length], b[:length], out=tuple(out[8 : 8 + length] for out in outs))
            for out, factor in zip(outs, (2, -1), strict=True):
                assert (out[8 : 8 + length] == factor * a[:length]).all()
                assert not np.delete(out, np.s_[8 : 8 + length], axis=0).any()


@pytest.mark.parametrize("view", [np.s_[..., :3], np.s_[..., 2::-1], np.s_[:, ::-1, 1:]], ids=str)
def test_channels_with_gaps_or_in_reverse_beside_planes(rig, view):
    pixels, planes = normal((2, 600, 4))[view], normal((2, 3, 600), seed=1).transpose(0, 2, 1)
    for a, b in (pixels, planes), (planes, pixels):
        assert_same_bits(rig.run(ca.fma, a, 2.0, b), a * 2 + b)


@pytest.mark.memcheck
@pytest.mark.parametrize("shape", [(37, 50), (70, 1000), (1000, 70), (15, 31), (3, 2000), (999, 3)])
def test_8_bit_arrays_are_read_and_written_across(rig, shape):
    q = np.random.default_rng(0).integers(-128, 128, shape[::-1], dtype=np.int8).T
    x = rig.run(ca.dequantize, q, 1.0, out=rig.put(np.zeros(shape, "f4")))
    assert_same_bits(x, q.astype("f4"))
    assert (rig.run(ca.quantize, x, 1.0, out=rig.put(np.zeros_like(q))) == q).all()


@pytest.mark.memcheck
@pytest.mark.racecheck
def test_tiles_across_an_axis_that_is_not_next_to_the_last(rig):
    x, rows = normal((2, 20, 3, 150)), normal((3, 1), seed=1)
    other = normal((2, 3, 150, 20), seed=2).transpose(0, 3, 1, 2)
    assert_same_bits(rig.run(ca.fma, x, rows, other), ca.fma(x, rows, other.copy()))


@pytest.mark.parametrize("shape", [(67, 4, 7, 7), (131, 3, 7, 7), (40, 8, 3, 1)])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_sums_over_rows_that_are_no_whole_vectors(rig, shape, order):
    rng, axes = np.random.default_rng(0), (0, 1, 2, 3) if order == "NCHW" else (0, 2, 3, 1)
    x, dy = (
        rng.integers(-2, 3, [shape[a] for a in axes]).astype("f2").transpose(np.argsort(axes))
        for _ in range(2)
    )
    w = np.arange(shape[1], dtype="f4")
    dx, dw, db = rig.run(ca.scale_shift.backward, dy, x, w, w, wrt=("x", "weights", "bias"))
    assert_same_bits(dx, (dy * w[:, None, None]).astype("f2"))
    assert_same_bits(np.stack([dw, db]), np.stack([(dy * x), dy]).sum((1, 3, 4), dtype="f4") + 0)


@pytest.mark.parametrize("shape", [(3, 24, 40, 48), (2, 600, 5, 5), (2, 3, 50, 88)])
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_sums_over_arrays_in_both_memory_orders(rig, shape, order):
    x, dy = np.random.default_rng(0).integers(-2, 3, (2, *shape)).astype("f2")
    w, other = np.arange(shape[1], dtype="f4") % 5, "NHWC" if order == "NCHW" else "NCHW"
    arrays = laid_out(dy, other), laid_out(x, order), w
    dx, dw = rig.run(ca.scale_shift.backward, *arrays, wrt=("x", "weights"))
    assert_same_bits(dx, (dy * w[:, None, None]).astype("f2"))
    assert_same_bits(dw, (dy * x).sum((0, 2, 3), dtype="f4") + 0)
    assert_same_bits(rig.run(ca.scale_shift.backward, *arrays, wrt="weights"), dw)
    dy, x, w = map(rig.put, arrays)
    ca.scale_shift.backward(dy, x, w, wrt=("x", "weights"), out=(x, w), backend=rig.backend)
    assert_same_bits(rig.get(x), dx)
    assert_same_bits(rig.get(w), dw)


@pytest.mark.parametrize("shape", [(2, 24, 40, 48), (67, 20, 7, 7)])
def test_sums_over_two_inputs_in_the_other_memory_order(rig, shape):
    x, gate, dy = np.random.default_rng(0).integers(-2, 3, (3, *shape)).astype("f4")
    w = np.arange(shape[1], dtype="f4") % 5
    fused = ca.fuse(lambda x, gate, w: ca.scale_shift(x * gate, w))
    arrays = laid_out(dy, "NHWC"), x, laid_out(gate, "NHWC"), w
    dx, dgate, dw = rig.run(fused.backward, *arrays, wrt=("x", "gate", "w"))
    assert_same_bits(dx, dy * w[:, None, None] * gate)
    assert_same_bits(dgate, dy * w[:, None, None] * x)
    assert_same_bits(dw, (dy * x * gate).sum((0, 2, 3)) + 0)


@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_random_images_of_few_channels_in_both_orders(rig, seed):
    rng = random.Random(seed)
    combine = ca.fuse(lambda x, other, w: x * w + other)

    def placed(data):
        order = rng.choice([None, (0, 2, 1)])
        steps = [1, 1, 1] if rng.random() < 0.8 else [rng.choice([1, -1, 2]) for _ in range(3)]
        return Placed(rig, data, order, steps, rng.choice([0] * 7 + [8]), rng.choice([0, 0, 0, 1]))

    for _ in range(100 if seed else 3):
        dtype = rng.choice(["f2", "f4", "f8"])
        length = rng.choice([256, 1024, 2688, 4096]) + rng.choice([0, 0, 1, 8, rng.randrange(999)])
        shape = (rng.choice([1, 2, 3]), rng.randrange(2, 18), length)
        narrower = rng.choice([(1, shape[1], 1), (1, shape[1], 1), (1, 1, length), (1, *shape[1:])])
        x, other, w = (
            np.random.default_rng(rng.getrandbits(32)).integers(-2, 3, each).astype(kind)
            for each, kind in [(shape, dtype), (shape, dtype), (narrower, "f4")]
        )
        arrays = [placed(each) for each in (x, other, w)]
        given = [each.array for each in arrays]
        dx, dw = placed(np.ones_like(x)), placed(np.ones_like(w))
        combine.backward(given[1], *given, wrt=("x", "w"), out=(dx.array, dw.array))
        axes = tuple(axis for axis in range(3) if narrower[axis] < shape[axis])
        dx.assert_holds((other * w).astype(dtype))
        assert (dw._host(rig.get(dw.buffer)) == (other * x).sum(axes, "f4", keepdims=True)).all()
        out = rng.choice([*arrays[:2], dx])
        combine(*given, out=out.array)
        out.assert_holds((x * w + other).astype(dtype))
