"""On the CPU, only a broadcast input's distinct values are staged, and read through a table."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import sliding_windows
from testkit.helpers import assert_same_bits, normal


def patterns(shape):
    """Every shape that broadcasts to this one."""
    return set(itertools.product(*[(1, size) for size in shape]))


@pytest.mark.parametrize(("lanes", "width"), [(2, 2), (4, 8), (8, 8), (16, 16), (16, 32)])
def test_each_window_holds_its_vector_whatever_the_vector_width(lanes, width):
    tiles = [(100,), (40, 3), (9, 7), (5, 49), (3, 32), (3, 33), (4, 5, 49), (30, 2, 3), (1, 70)]
    for extents in tiles:
        for shape in patterns(extents):
            tile = np.broadcast_to(np.arange(np.prod(shape)).reshape(shape), extents)
            staged = sliding_windows.shrink(extents, tile.strides, width)
            buffer, flat = tile[tuple(map(slice, staged))].ravel(), tile.ravel()
            table = np.array(sliding_windows.table(tuple(extents), tuple(staged), lanes))
            for start, offset in zip(range(0, flat.size, lanes), table.tolist(), strict=False):
                want = flat[start : start + width]
                assert buffer[offset : offset + want.size].tolist() == want.tolist()


def test_runs_and_periods_take_little_room():
    assert sliding_windows.shrink((5, 3136), (4, 0), 8) == [5, 8]
    assert sliding_windows.shrink((256, 64), (0, 4), 8) == [2, 64]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
@pytest.mark.parametrize(
    "shape", [(3, 700, 49), (2, 3, 40001), (7, 11, 197), (9001, 3, 5), (3, 5, 2050)], ids=str
)
def test_broadcasting_over_many_tiles_gives_what_a_full_array_gives(shape, dtype):
    x, rng = normal(shape, dtype), np.random.default_rng(0)
    for first, second in zip(*[sorted(patterns(shape))[::step] for step in (1, -1)], strict=True):
        w, b = (rng.standard_normal(each).astype(dtype) for each in (first, second))
        full = [np.broadcast_to(each, shape).copy() for each in (w, b)]
        assert_same_bits(ca.fma(x, w, b), ca.fma(x, *full))
        assert_same_bits(ca.where(w > 0, x, b), np.where(w > 0, x, b))
