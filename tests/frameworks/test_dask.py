"""Dask arrays: lazy, block by block, and on a cluster."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from testkit.helpers import ROOT, assert_same_bits, block, lstm_cell, normal


@pytest.fixture(scope="module")
def da(need):
    with need("dask").config.set(scheduler="synchronous"):
        yield need("dask.array")


@pytest.fixture
def untouchable(da):
    """Makes arrays that fail the test if a block of them is ever computed."""

    def make(shape, dtype=np.float32):
        meta = np.empty((0,) * len(shape), dtype)
        return da.zeros(shape, chunks=2).map_blocks(lambda _: pytest.fail("computed"), meta=meta)

    return make


def computed(lazy):
    """The result, once every block has been found to be what the Dask array promised."""
    whole = np.asarray(lazy.compute())
    assert (whole.shape, whole.dtype, type(lazy._meta)) == (lazy.shape, lazy.dtype, np.ndarray)
    return whole


@ca.fuse
def along_two_axes(x, w):
    return ca.scale_shift(ca.prelu(x, w, axis=0), bias=w * 2, axis=1) * w


@ca.fuse
def nested(x, w, v, axis):
    return ca.scale_shift(x, ca.scale_shift(w, v, axis=0), axis=axis)


@ca.fuse
def on_a_smaller_input(x, w, big):
    return ca.prelu(x, w) + big


@ca.fuse
def ignoring(unused, x):
    return ca.silu(x)


@ca.fuse
def constant(x):
    return 2.0


#: An op, the shapes of its arrays, and its other arguments.
CALLS = {
    "one input": (ca.celu, [(5, 7)], (0.5,)),
    "variant": (ca.geglu, [(5, 7), (5, 7)], ("tanh",)),
    "no axes": (ca.glu, [(), ()], ()),
    "broadcast": (ca.fma, [(5, 1), (3, 1, 4), ()], ()),
    "channels": (ca.prelu, [(4, 4, 4), (4,)], ()),
    "one value": (ca.prelu, [(4, 3), (1, 1, 1)], ()),
    "flat run": (ca.scale_shift, [(2, 3, 4, 5), (12,), (3, 4, 5)], ()),
    "last axis": (ca.scale_shift, [(3, 2, 3), (3,), (3, 1)], (-1,)),
    "a block would fit by rank": (ca.prelu, [(6, 3), (3, 1)], ()),
    "fused": (block, [(2, 3, 4), (3,), (12,), (4,)], ()),
    "along two axes": (along_two_axes, [(4, 4, 4), (4,)], ()),
    "nested": (nested, [(2, 3, 4, 2), (3, 4), (3,)], (1,)),
    "on a smaller input": (on_a_smaller_input, [(3, 4), (4,), (2, 3, 4)], ()),
    "unused": (ignoring, [(7,), (2, 3)], ()),
    "constant": (constant, [(2, 3)], ()),
    "empty": (ca.prelu, [(0, 3), (3,)], ()),
}


def chunked(da, data, array, *, may_stay=False):
    if may_stay and data.draw(st.booleans()):
        return array
    return da.from_array(array, [data.draw(st.integers(1, max(n, 1))) for n in array.shape])


@pytest.mark.parametrize(("op", "shapes", "rest"), CALLS.values(), ids=CALLS)
@settings(max_examples=4)
@given(st.data())
def test_any_chunking_gives_what_the_whole_arrays_give(da, op, shapes, rest, data):
    arrays = [normal(shape, np.float64, seed) for seed, shape in enumerate(shapes)]
    lazy = [chunked(da, data, array, may_stay=n > 0) for n, array in enumerate(arrays)]
    y = op(*arrays, *rest)
    assert_same_bits(computed(op(*lazy, *rest)), y)

    dy, wrt = normal(y.shape, np.float64, 9), op._operation.names[: len(arrays)]
    found = op.backward(chunked(da, data, dy, may_stay=True), *lazy, *rest, wrt=wrt)
    for ours, want in zip(found, op.backward(dy, *arrays, *rest, wrt=wrt), strict=True):
        np.testing.assert_allclose(computed(ours), want, rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_the_first_array_gives_the_dtype(da, dtype):
    x, slope = normal((4, 3), dtype), normal(3, np.float64)
    lazy = da.from_array(x, 2)
    assert_same_bits(computed(ca.prelu(lazy, slope)), ca.prelu(x, slope))
    assert_same_bits(computed(ca.gelu.backward(lazy, lazy)), ca.gelu.backward(x, x))


def test_sums_across_blocks_are_not_rounded_to_16_bits(da):
    dy = da.from_array(np.array([[60000], [60000], [-60000], [-59968]], np.float16), 2)
    found = ca.scale_shift.backward(dy, dy, bias=np.zeros(1, np.float16), wrt="bias")
    assert_same_bits(computed(found), np.array([32], np.float16))


def test_a_condition_and_a_list_may_stand_beside_a_dask_array(da):
    x = da.from_array(np.array([-1.0, 2.0, -3.0]), 2)
    assert computed(ca.where(x > 0, x, [7, 8, 9])).tolist() == [7.0, 2.0, 9.0]
    assert computed(ca.where.backward(x, x > 0, x, 0.0)).tolist() == [0.0, 2.0, 0.0]


def test_nothing_is_computed_at_the_call_whatever_the_size(da, untouchable):
    x, w = untouchable((4, 6)), untouchable((6,))
    assert block(x, w, w, x).shape == block.backward(x, x, w, w, x).shape == (4, 6)
    assert ca.silu(da.ones((1 << 25, 1 << 25), chunks=1 << 23)).shape == (1 << 25, 1 << 25)


def test_channel_arrays_are_split_as_x_is_and_not_the_reverse(da):
    x, slope = da.ones((4, 12), chunks=(2, 4)), da.ones(12, chunks=5)
    assert ca.prelu(x, slope).chunks == ca.prelu.backward(x, x, slope).chunks == x.chunks


def test_calls_share_their_tasks_only_if_they_are_the_same(da):
    def scaled(factor):
        return ca.fuse(lambda x: x * factor)

    x = da.ones(4, chunks=2)
    names = [y.name for y in (ca.elu(x, 1.0), ca.elu(x, 2.0), scaled(2)(x), scaled(3)(x))]
    assert len(set(names)) == 4
    assert ca.elu(x, 1.0).name == names[0]


def test_layers_and_descriptors_are_lazy_and_may_be_closed_before_the_result_is_computed(da):
    x, slope = normal((4, 6)), normal(6, seed=1)
    x[0, 0] = np.nan
    lazy = da.from_array(x, 3)
    with (
        ca.Layer("PReLU", slope=da.from_array(slope, 4)) as layer,
        ca.ActivationDescriptor("relu", propagate_nan=False) as act,
    ):
        found = [layer(lazy), layer.backward(lazy, lazy), act(lazy), act.backward(lazy, lazy)]
        want = [ca.prelu(x, slope), layer.backward(x, x), act(x), act.backward(x, x)]
    for ours, theirs in zip(found, want, strict=True):
        assert_same_bits(computed(ours), theirs)


def test_blocks_on_a_gpu_stay_there(da, cuda):
    x, slope = normal((4, 6)), normal(6, seed=1)
    lazy = [
        da.from_array(array, 3).map_blocks(cuda.put, meta=cuda.cupy.empty(0, x.dtype))
        for array in (x, slope)
    ]
    y = ca.prelu(*lazy)
    assert isinstance(y._meta, cuda.cupy.ndarray)
    with pytest.raises(ValueError, match="slope is on the host"):
        ca.prelu(lazy[0], slope)
    assert_same_bits(y.map_blocks(cuda.get, meta=x[:0, :0]).compute(), ca.prelu(x, slope))


WRONG = {
    "broadcast": (lambda x: ca.glu(x, np.ones(5)), ValueError, "do not broadcast"),
    "channels": (lambda x: ca.prelu(x, np.ones(2)), ValueError, r"\(2,\) does not fit.*\(4, 6\)"),
    "parameter": (lambda x: ca.celu(x, 0.0), ValueError, "alpha must be"),
    "lazy parameter": (lambda x: ca.celu(x, x.max()), TypeError, "must be a number"),
    "integers": (lambda x: ca.relu(x.astype(int)), TypeError, "int64"),
    "backend": (lambda x: ca.relu(x, backend="tpu"), ValueError, "backend must be"),
    "out": (lambda x: ca.relu(x, out=np.ones((4, 6))), ValueError, "out= cannot"),
    "lazy out": (lambda x: ca.relu(np.ones((4, 6)), out=x), ValueError, "out= cannot"),
    "stream": (lambda x: ca.relu(x, stream=0), ValueError, "stream= cannot"),
    "bind": (ca.relu.bind, ValueError, "bind cannot be used with Dask"),
    "explain": (ca.relu.explain, ValueError, "one block"),
    "unknown shape": (lambda x: ca.relu(x[x > 0]), ValueError, "compute_chunk_sizes"),
    "dy's shape": (lambda x: ca.relu.backward(x[:1], x), ValueError, r"dy has shape \(1, 6\)"),
    "dy's dtype": (lambda x: ca.relu.backward(x > 0, x), TypeError, "dy has dtype bool"),
    "dy a number": (lambda x: ca.relu.backward(1.0, x), TypeError, "dy must be an array"),
    "wrt": (lambda x: ca.relu.backward(x, x, wrt="bias"), ValueError, "wrt='bias'"),
}


@pytest.mark.parametrize(("call", "error", "complaint"), WRONG.values(), ids=WRONG)
def test_a_wrong_call_fails_at_once(untouchable, call, error, complaint):
    with pytest.raises(error, match=complaint):
        call(untouchable((4, 6)))


def test_masked_blocks_and_tensors_are_refused(da, torch):
    x = da.ones(4, chunks=2)
    with pytest.raises(TypeError, match="masked"):
        ca.relu(da.ma.masked_less(x, 0))
    with pytest.raises(TypeError, match="Tensor cannot be a block"):
        ca.glu(x, torch.ones(4))


def test_peak_memory_is_a_few_blocks_forward_and_backward(da):
    rows, columns, blocks = 256, 1024, 96
    x = da.arange(rows * blocks, chunks=rows, dtype=np.float32)[:, None] * np.ones(columns, "f4")
    w = np.ones(columns, np.float32)
    y = block(x, w, w, x)
    totals = y.max(), *block.backward(y, x, w, w, x, wrt=("w", "b"))
    da.compute(block.backward(y[:1], x[:1], w, w, x[:1], wrt="w"))
    tracemalloc.start()
    try:
        largest, _, _ = da.compute(*totals)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert largest == 2 * rows * blocks - 1
    assert peak < 10 * rows * columns * 4


SCRIPT = """
import cudnn_act as ca

@ca.fuse
def in_a_script(x, w):
    return ca.prelu(x, w) + 1
"""


def test_ops_and_fused_functions_from_anywhere_run_on_a_cluster(da, need, monkeypatch):
    import __main__

    namespace = {"__name__": "__main__"}
    exec(SCRIPT, namespace)
    in_a_script = namespace["in_a_script"]
    monkeypatch.setattr(__main__, "in_a_script", in_a_script, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    @ca.fuse
    def local(x, w, axis=1):
        return ca.scale_shift(in_a_script(x, w), w, axis=axis)

    x, w = normal((6, 6)), normal(6, seed=1)
    calls = [
        lambda x: ca.prelu(x, w),
        lambda x: block(x, w, w, x),
        lambda x: in_a_script(x, w),
        lambda x: local(x, w, 0),
        lambda x: local.backward(x, x, w, 0),
        ca.Layer("Scale", bias=w),
        ca.ActivationDescriptor("relu", propagate_nan=False),
    ]
    distributed, lazy = need("distributed"), da.from_array(x, (2, 4))
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        workers = client.run(os.getpid)
        assert len({os.getpid(), *workers.values()}) == 3
        for worker in workers:
            found = client.compute([call(lazy) for call in calls], workers=worker, sync=True)
            for ours, call in zip(found, calls, strict=True):
                assert_same_bits(ours, call(x))


@pytest.mark.parametrize("rows", [1, 3], ids=["alike", "broadcast"])
def test_a_filter_may_leave_empty_blocks_around_a_single_row(da, rows):
    x, source = normal((rows, 4)), normal((3, 4), seed=1)
    keep = np.array([False, True, False])
    row = da.from_array(source, (1, 2))[da.from_array(keep, 1)].compute_chunk_sizes()
    assert row.chunks[0] == (0, 1, 0)
    lazy = da.from_array(x, (1, 2))
    assert_same_bits(computed(ca.maximum(lazy, row)), ca.maximum(x, source[keep]))
    got = ca.maximum.backward(da.ones_like(lazy), lazy, row, wrt="b")
    want = ca.maximum.backward(np.ones_like(x), x, source[keep], wrt="b")
    assert_same_bits(computed(got), want)


def test_an_empty_block_does_not_make_a_row_appear_twice(da):
    x = normal((1, 4))
    a, b = da.from_array(x, ((0, 1), (4,))), da.from_array(-x, ((1,), (4,)))
    assert_same_bits(computed(ca.maximum(a, b)), abs(x))


def test_tuples_of_results_and_of_dy(da):
    gates, dy = (*normal((4, 6, 8)), normal(8, seed=1)), normal((6, 8), seed=2)
    lazy = [da.from_array(each, chunks=3) for each in gates]
    for got, want in zip(lstm_cell(*lazy), lstm_cell(*gates), strict=True):
        assert_same_bits(computed(got), want)
    got = computed(lstm_cell.backward((None, da.from_array(dy, chunks=4)), *lazy, wrt="c"))
    np.testing.assert_allclose(got, lstm_cell.backward((None, dy), *gates, wrt="c"), atol=1e-6)


@pytest.mark.parametrize("interleaved", [False, True])
def test_packed_halves_may_lie_in_different_blocks(da, interleaved):
    op, x, dy = ca.packed(ca.swiglu, interleaved), normal((4, 14)), normal((4, 7), seed=1)
    lazy = da.from_array(x, chunks=3)
    assert_same_bits(computed(op(lazy)), op(x))
    assert_same_bits(computed(op.backward(dy, lazy)), op.backward(dy, x))


@pytest.mark.parametrize("dtype", ["uint8", "float8_e4m3fn"])
def test_casts_8_bit_types_and_derivatives(da, dtype):
    x, scale = normal((4, 6)), np.linspace(0.1, 1, 6, dtype="f4")
    lazy = da.from_array(x, chunks=(3, 4))
    for function in (
        lambda x: ca.quantize(x, scale, 1, dtype),
        lambda x: ca.dequantize(ca.quantize(x, scale, 1, dtype), scale, 1),
        lambda x: ca.cast(x, "bfloat16"),
        ca.gelu.derivative().derivative(),
    ):
        assert_same_bits(computed(function(lazy)), function(x))
