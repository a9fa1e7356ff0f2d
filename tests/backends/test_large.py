"""Indices past 2**31 and offsets past 2**32."""

import itertools

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal

pytestmark = pytest.mark.assumption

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
def test_a_dense_array_of_more_than_2_to_the_31_elements(rig, empty):
    x, data = empty((1 << 31) + 70_001, np.float32), normal(30_000)
    parts = [x[start : start + data.size] for start in (0, (1 << 31) - 999, x.size - data.size)]
    for part in parts:
        ca.identity(rig.put(data), out=part)
    ca.scale_shift(x[1:], 2.0, out=x[1:])
    assert_same_bits(rig.get(parts[0]), np.concatenate([data[:1], 2 * data[1:]]))
    assert_same_bits(rig.get(parts[1]), 2 * data)
    assert_same_bits(rig.get(parts[2]), 2 * data)


@pytest.mark.slow
def test_every_row_of_more_than_2_to_the_32_elements(rig, empty, request):
    if "machine" in request.fixturenames:
        pytest.skip("takes the simulated device over ten minutes")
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


@pytest.mark.parametrize("count", [2**28 + 3, pytest.param(2**31 - 1, marks=pytest.mark.slow)])
def test_cudnn_writes_every_element_of_a_large_array(cuda, libcudnn, request, count):
    if request.config.simulating:  # its cuDNN is NumPy, so it only rehearses this test
        count >>= 12
    data = normal(count // 128 | 1, np.float16)
    x, y, dx = (cuda.cupy.empty(count, np.float16) for _ in range(3))
    parts = [slice(start, start + data.size) for start in range(0, count, data.size)]
    for part in parts:
        x[part].set(data[: x[part].size])
    for result in y, dx:
        result.data.memset_async(0xFF, result.nbytes)
    with ca.ActivationDescriptor("relu") as act:
        act.forward(x, out=y, backend="cudnn")
        act.backward(x, x, y, out=dx, backend="cudnn")  # with x as dy, the gradient is y again
    expected = np.where(data > 0, data, 0).view("u2")
    for result, part in itertools.product((y, dx), parts):
        magnitudes = cuda.get(result[part]).view("u2") & 0x7FFF  # a zero may have either sign
        assert np.array_equal(magnitudes, expected[: magnitudes.size]), part
    del x, y, dx, result
    cuda.cupy.get_default_memory_pool().free_all_blocks()
