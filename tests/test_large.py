"""Indices past 2**31 and offsets past 2**32."""

import numpy as np
import pytest

import cudnn_act as ca
from tests.support import assert_same_bits, normal

ROWS, WIDTH = 149_910, 28_672


@pytest.fixture
def empty(rig):
    """Memory that is not touched, and so on the host not committed, until it is used."""
    if rig.backend == "opencl":
        pytest.skip("an OpenCL buffer is committed whole, and often limited to 2 GiB")
    yield rig.cupy.empty if rig.backend == "cuda" else np.empty
    if rig.backend == "cuda":
        rig.cupy.get_default_memory_pool().free_all_blocks()


def test_a_view_that_spans_more_than_four_gibibytes(rig, empty):
    view = empty((ROWS, WIDTH), np.float16)[::1499, -24:]
    data = normal(view.shape, np.float16)
    ca.identity(rig.put(data), out=view)
    assert_same_bits(rig.get(view[-1]), data[-1])
    assert_same_bits(rig.get(ca.swiglu(view[:, :12], view[:, 12:])), ca.swiglu(*np.hsplit(data, 2)))


@pytest.mark.slow
def test_every_row_of_more_than_2_to_the_32_elements(rig, empty):
    x = empty((ROWS, WIDTH), np.float16)
    rows, columns = np.arange(ROWS, dtype="f4")[:, None] % 251, np.arange(WIDTH, dtype="f4") % 7
    ca.fuse(lambda like, a, b: a - b)(
        rig.put(np.ones((), "f2")), *map(rig.put, (rows, columns)), out=x
    )
    flat = x.reshape(-1)[1:]
    ca.thresholded_relu(flat, 2, out=flat)
    patterns = np.where(rows[:251] - columns > 2, rows[:251] - columns, 0)
    for row in (0, 2**31 // WIDTH, 2**32 // WIDTH, ROWS - 1):
        np.testing.assert_array_equal(rig.get(x[row]), patterns[row % 251])
    totals = ca.scale_shift.backward(x, x, bias=rig.put(rows), wrt="bias")
    np.testing.assert_array_equal(rig.get(totals)[:, 0], np.resize(patterns.sum(1), ROWS))
