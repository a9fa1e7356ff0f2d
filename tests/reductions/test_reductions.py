"""The four reductions: their values, shapes, bits and errors, and how many kernels they take."""

import functools
import math

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.opencl import geometry
from testkit import norms, oracle
from testkit.helpers import assert_same_bits, backward_recipe, normal

NUMPY = norms.Plain(np)
DTYPES = (*oracle.HALVES, np.dtype("f4"), np.dtype("f8"))


def all_four(lib, x, axis):
    return tuple(getattr(lib, f"reduce_{name}")(x, axis) for name in ("sum", "mean", "max", "min"))


FOUR = norms.fused(all_four)


def assert_close(got, want, tolerance=1e-5):
    for mine, theirs in zip(norms.as_tuple(got), norms.as_tuple(want), strict=True):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine.astype("f8"), theirs, tolerance, tolerance)


@pytest.mark.memcheck
@pytest.mark.parametrize("axis", [-1, 1, (0, 2), (3, 2), None], ids=str)
def test_any_axes_give_numpys_values_and_shapes(rig, axis):
    x = normal((3, 21, 4, 10))
    assert_close(rig.run(FOUR, x, axis), all_four(NUMPY, x.astype("f8"), axis))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_axis_of_every_layout_on_the_cpu(dtype):
    whole = normal((4, 42, 6, 10), dtype)
    nhwc = np.ascontiguousarray(whole.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    views = whole, nhwc, whole.T, whole[::-1, ::2, :, ::-3], np.broadcast_to(whole[:1], whole.shape)
    for x in views:
        for axis in 0, 1, 3, (0, 1), (1, 2, 3), (0, 2, 3), [-1, 0], ():
            got = FOUR(x, axis)
            want = all_four(NUMPY, x.astype("f8"), tuple(axis) if type(axis) is list else axis)
            assert {each.dtype for each in got} == {dtype}
            assert_close(got, want, {2: 1e-2, 4: 1e-4, 8: 1e-12}[dtype.itemsize])


def documented_sum(row):
    """The order of docs/reductions.md, for one row."""

    def folded(values):
        while values.shape[-1] > 1:
            values = np.add(*np.split(values, 2, -1))
        return values[..., 0]

    padded = np.concatenate([row, np.full(-len(row) % 16384, -0.0, row.dtype)])
    accumulators = functools.reduce(np.add, padded.reshape(-1, 64, 4, 64).transpose(2, 0, 1, 3))
    totals = folded(folded(accumulators))
    return totals[0] if len(totals) == 1 else documented_sum(totals)


def assert_sums_in_order(run, x):
    want = [documented_sum(row) for row in x.astype(np.promote_types(x.dtype, "f4"))]
    assert_same_bits(run(x)[:, 0], np.array(want))


@ca.fuse
def wide_sum(x, dtype="float32"):
    return ca.cast(ca.reduce_sum(x), dtype)


@pytest.mark.assumption
@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(5, "f4"), (24, "f2"), (80, "f2"), (197, "f8"), (768, "f2"), (2824, "f4"), (16384 + 77, "f2")],
)
def test_every_backend_adds_a_row_in_the_documented_order(rig, width, dtype):
    wide = "float64" if dtype == "f8" else "float32"
    assert_sums_in_order(lambda x: rig.run(wide_sum, x, wide), normal((3, width), dtype))


@pytest.mark.slow
@pytest.mark.assumption
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_rows_of_many_lengths_are_added_in_that_order(rig, dtype):
    wide = "float64" if dtype == "f8" else "float32"
    for width in (2, 8, 9, 32, 33, 64, 65, 128, 256, 257, 768, 1024, 1025, 2304, 5120, 8200, 16384):
        assert_sums_in_order(lambda x: rig.run(wide_sum, x, wide), normal((5, width), dtype))


def test_the_cpu_keeps_that_order_at_every_length():
    lengths = [*range(1, 330), 511, 4097, 16383, 16385, 40_000, 1 << 18, (1 << 18) + 1, 1_100_000]
    for width in lengths:
        assert_sums_in_order(wide_sum, normal((2, width), seed=width))


@pytest.mark.opencl
def test_an_opencl_work_group_that_shares_a_row_gives_the_same_bits(monkeypatch):
    from testkit.rigs import OpenClRig

    monkeypatch.setattr(geometry, "CPU", geometry.GPU)
    op, x, w = ca.fuse(lambda x, w: ca.rope(ca.rms_norm(x), w, w)), normal((3, 1300)), normal(1300)
    assert_same_bits(OpenClRig().run(op, x, w), op(x, w))


@pytest.mark.parametrize("seed", range(12))
def test_a_rows_bits_depend_on_neither_batch_nor_layout_nor_threads(seed):
    rng = np.random.default_rng(seed)
    op = [ca.softmax, ca.log_softmax, ca.rms_norm, ca.layer_norm][seed % 4]
    shape, axis = (300, int(rng.integers(1, 9)), int(rng.integers(2, 400))), [-1, (1, 2)][seed % 2]
    x, threads = normal(shape, DTYPES[seed // 3], seed), ca.get_num_threads()

    def both(x):
        return np.stack([op(x, axis=axis), op.backward(x, x, axis=axis)], 1)

    want = both(x)
    gapped = np.zeros((*shape[:2], 2 * shape[2] + 3), x.dtype)[..., 1:-2:2]
    gapped[:] = x
    for other in np.asfortranarray(x), gapped, x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1]:
        assert_same_bits(both(other), want)
    for rows in slice(7, 8), slice(11, 44), slice(None, None, -9):
        assert_same_bits(both(x[rows]), want[rows])
    try:
        for count in 1, 3:
            ca.set_num_threads(count)
            assert_same_bits(both(x), want)
    finally:
        ca.set_num_threads(threads)


def test_special_values(rig):
    nan, inf = math.nan, math.inf
    x = np.float32([[1, nan, 3], [inf, 1, 2], [inf, -inf, 0], [-0.0, -0.0, -0.0], [0, -0.0, -1]])
    x = np.tile(x, 23)
    with np.errstate(invalid="ignore"):
        want = all_four(NUMPY, x, -1)
    for got in rig.run(FOUR, x, -1), [each.T for each in rig.run(FOUR, x.T.copy(), 0)]:
        np.testing.assert_allclose(got, want, 1e-6)


def test_empty_axes(rig):
    x = np.zeros((2, 0), "f4")
    np.testing.assert_array_equal(rig.run(ca.reduce_sum, x), [[0], [0]])
    np.testing.assert_array_equal(rig.run(ca.reduce_mean, x), [[math.nan]] * 2)
    assert rig.run(ca.reduce_max, x, 0).shape == (1, 0)
    assert rig.run(ca.softmax, x).shape == rig.run(ca.layer_norm, x.T).T.shape == (2, 0)
    no_rows = rig.run(ca.rms_norm.backward, x.T, x.T, np.ones(2, "f4"), wrt="weight")
    np.testing.assert_array_equal(no_rows, [0, 0])
    for op in ca.reduce_max, ca.reduce_min:
        with pytest.raises(ValueError, match="empty axis has no maximum"):
            rig.run(op, x)


def test_rows_of_one_element():
    x = normal((5, 1))
    assert_close(FOUR(x, -1), (x,) * 4, 0)
    np.testing.assert_array_equal(ca.softmax(x), 1)
    np.testing.assert_array_equal([ca.log_softmax(x), ca.layer_norm(x)], 0)
    assert_close(ca.softmax.backward(x, x), 0 * x, 1e-6)


def test_tied_extremes_share_the_gradient():
    x, dy = np.array([[3, 1, 3, 1, 1], [0, math.nan, 2, 2, 0]]), np.array([[6.0], [1.0]])
    np.testing.assert_array_equal(ca.reduce_max.backward(dy, x), [[3, 0, 3, 0, 0], [math.nan] * 5])
    np.testing.assert_array_equal(ca.reduce_min.backward(dy, x)[0], [0, 2, 0, 2, 2])


def test_a_branch_not_taken_adds_nothing_through_a_reduction():
    @ca.fuse
    def unit(x, mask):
        length = ca.sqrt(ca.reduce_sum(x * x))
        return ca.where(length > 0, x / length, 0.0), ca.where(mask, length, 0.0)

    x, mask = np.array([[0.0, 0.0], [3.0, 4.0]]), np.array([[False, False], [True, False]])
    got = unit.backward((np.ones((2, 2)), np.ones((2, 2))), x, mask)
    np.testing.assert_allclose(got, [[0, 0], [0.032 + 0.6, -0.024 + 0.8]])


def test_a_mask_that_selects_from_a_softmax_has_a_gradient():
    picked = ca.fuse(lambda x, mask: ca.reduce_sum(ca.where(mask, ca.log_softmax(x), 0.0)))
    x, mask = normal((3, 4), "f8"), np.eye(3, 4, dtype=bool)
    assert_close(picked.backward(np.ones((3, 1)), x, mask), mask - NUMPY.softmax(x), 1e-12)


def test_a_broadcast_array_is_counted_once_and_each_result_has_its_own_shape():
    x, y, w = (normal(shape, "f8", n) for n, shape in enumerate(norms.CASES[norms.uneven]))
    assert_close(norms.fused(norms.uneven)(x, y, w), norms.uneven(NUMPY, x, y, w), 1e-12)
    first_axis_of_each = ca.fuse(lambda x, w: (x + ca.reduce_sum(w, 0), ca.reduce_sum(x, 0), 2.0))
    assert_close(first_axis_of_each(x, w), (x + w.sum(), x.sum(0)[None], np.array(2.0)), 1e-12)


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1 << 19, 3)], ids=str)
def test_a_long_sum_does_not_drift(rig, shape):
    if rig.backend == "cuda" and shape[1] == 1:
        shape = (1 << 17, 1)  # the simulated device is slow
    got = rig.run(ca.reduce_mean, np.full(shape, 0.1, "f4"), 0)
    np.testing.assert_allclose(got, np.float32(0.1), 3e-7)


def test_a_row_of_2_to_the_25_elements():
    x = np.resize(normal(100_003), 1 << 25)
    total = math.fsum(np.exp(x[:100_003], dtype="f8") * np.bincount(np.arange(1 << 25) % 100_003))
    np.testing.assert_allclose(ca.softmax(x)[-999:], np.exp(x[-999:], dtype="f8") / total, 5e-7)


@pytest.mark.slow
@pytest.mark.assumption
def test_a_device_gives_the_cpus_bits_for_a_row_of_2_to_the_25_elements(accelerator):
    x = np.resize(normal(100_003), 1 << 25)
    assert_same_bits(accelerator.run(ca.softmax, x), ca.softmax(x))


@pytest.mark.slow
@pytest.mark.assumption
def test_more_than_2_to_the_31_elements(rig, request):
    if rig.backend == "opencl" or "machine" in request.fixturenames:
        pytest.skip("too large for an OpenCL buffer, and too slow for the simulated device")
    x = (rig.cupy if rig.backend == "cuda" else np).empty((524_300, 4096), "f2")
    rows, columns = np.arange(len(x), dtype="f4")[:, None] % 5, np.arange(4096, dtype="f4") % 3
    ca.fuse(lambda like, a, b: a * b)(*map(rig.put, (np.ones((), "f2"), rows, columns)), out=x)
    wide_mean = ca.fuse(lambda x, axis: ca.cast(ca.reduce_mean(x, axis), "float32"))
    for axis, want in (
        (1, rows * columns.mean()),
        (0, [2 * columns]),
        (None, [[2 * columns.mean()]]),
    ):
        np.testing.assert_allclose(rig.get(wide_mean(x, axis)), want, 1e-6)
    ca.softmax(x, out=x)
    assert_same_bits(rig.get(x[-5:]), ca.softmax((rows[-5:] * columns).astype("f2")))


def test_a_view_whose_rows_span_more_than_four_gibibytes(rig):
    if rig.backend == "opencl":
        pytest.skip("an OpenCL buffer is committed whole, and often limited to 2 GiB")
    view = (rig.cupy if rig.backend == "cuda" else np).empty((149_910, 28_672), "f2")[::1499, -24:]
    data = normal(view.shape, "f2")
    ca.softmax(rig.put(data), out=view)
    assert_same_bits(rig.get(ca.rms_norm(view)), ca.rms_norm(ca.softmax(data)))
    if rig.backend == "cuda":
        del view
        rig.cupy.get_default_memory_pool().free_all_blocks()


IN_PLACE = {
    "rows": lambda x, y: (ca.rope(ca.layer_norm(x), y, 0.5), x + y),
    "columns": lambda x, y: (ca.softmax(x, 0), x * y),
    "both": lambda x, y: (ca.softmax(y), x * ca.reduce_sum(ca.rms_norm(x), 0) + y),
}


@pytest.mark.parametrize("name", IN_PLACE)
@pytest.mark.parametrize("width", [10, 5000])
def test_out_may_be_exactly_an_input(name, width):
    op, (x, y, dy) = ca.fuse(IN_PLACE[name]), (normal((3, width), seed=n) for n in range(3))
    want, gradients = op(x, y), op.backward((dy, dy), x, y, wrt=("x", "y"))
    for order in (0, 1), (1, 0):
        arrays = x.copy(), y.copy()
        assert_close(op(*arrays, out=tuple(arrays[n] for n in order)), want, 0)
        arrays = x.copy(), y.copy()
        out = tuple(arrays[n] for n in order)
        assert_close(op.backward((dy, dy), *arrays, wrt=("x", "y"), out=out), gradients, 0)


def test_in_place_on_a_device(accelerator):
    x = normal((5, 200), "f2")
    there = accelerator.put(x)
    assert ca.softmax(there, out=there) is there
    assert_same_bits(accelerator.get(there), ca.softmax(x))


def test_a_packed_gradient_may_overwrite_its_input():
    op, x, dy = norms.fused(norms.softmax_of_gated), normal((3, 40)), normal((3, 20))
    want = op.backward(dy, x)
    assert_same_bits(op.backward(dy, x, out=x), want)


@pytest.mark.parametrize("width", [2, 80, 16384])
@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_rows_take_one_kernel_that_moves_each_array_once(backend, width):
    x, w = np.zeros((2, 256, width + 8), "f2")[..., :width], np.zeros(width, "f2")
    per_batch = np.zeros((2, 1, width), "f2")
    cases = [
        (ca.softmax, (x, -1), ("x",), 2),
        (ca.layer_norm, (x, w, w, 1e-5, -1), ("x", "weight", "bias"), 2),
        (norms.fused(norms.qwen_gated), (x, w, x, "float16"), ("x", "w", "gate"), 3),
        (norms.fused(norms.adaln), (x, per_batch, per_batch), ("x", "scale", "shift"), 2),
        (norms.fused(norms.tempered), (x, w[:1]), ("x", "temperature"), 2),
        (norms.swiglu_fp8, (x, x), (), 2.5),
    ]
    cases += [(norms.fused(norms.norm_and_rope), (x, w, w, w, False), ("x", "w"), 2)] * (
        width < 999
    )
    for op, args, wrt, arrays in cases:
        assert len(op._operation.recipe(args, None, backend).commands) == 1
        assert 0 <= op.explain(*args, backend=backend).bytes - arrays * x.nbytes <= 8 * width + 2048
        if wrt:
            main, *small = backward_recipe(op, x, args, wrt, backend).commands
            assert main.task.layout.size == x.size
            assert all(step.task.layout.size <= x.size / min(width, 8) for step in small)
            assert len(small) <= 2 * (len(wrt) > 1)


def test_a_group_norms_gradient_takes_one_pass_over_the_large_arrays():
    op, x, w = norms.fused(norms.group_norm), normal((64, 3, 10), "f8"), normal((3, 1), "f8")
    sizes = [
        step.task.layout.size for step in backward_recipe(op, x, (x, w), ("x", "w"), "cpu").commands
    ]
    assert sum(size > x.size / 8 for size in sizes) == 1
    want = (x * NUMPY.layer_norm(x, axis=(1, 2))).sum((0, 2))[:, None]
    assert_close(op.backward(x, x, w, wrt="w"), want, 1e-12)


def test_rotations_beside_a_reduction(rig):
    op = ca.fuse(lambda q, k, c: (ca.rope(q, c, c), ca.rope(k, c, c, True), ca.rms_norm(k)))
    q, k, c = (normal((4, 64), seed=seed) for seed in range(3))
    want = NUMPY.rope(q, c, c), NUMPY.rope(k, c, c, True), NUMPY.rms_norm(k)
    assert_close(rig.run(op, q, k, c), want)


def test_more_reductions_than_shared_memory_holds_take_further_kernels():
    op, x = (
        ca.fuse(lambda x: x * sum(ca.reduce_max(x + n) for n in range(30))),
        normal((2, 9), "f8"),
    )
    assert_close(op(x), x * sum(x.max(-1, keepdims=True) + n for n in range(30)), 1e-12)
    programs = [step.task.program for step in op._operation.recipe((x,), None, "opencl").commands]
    assert [sum(each.op == "max" for each in p.instructions) for p in programs] == [12, 12, 6]


def test_a_new_length_or_number_gives_its_own_result():
    for width in [*range(2, 40), 3, 300, 301]:
        x, eps = normal((width % 5 + 1, width)), width / 9
        for _ in range(3):  # the third is replayed
            assert_close(ca.rms_norm(x, eps=eps), NUMPY.rms_norm(x.astype("f8"), eps=eps))
            assert_close(ca.softmax(x, 0), NUMPY.softmax(x.astype("f8"), 0))


def test_a_plan_follows_its_arrays_and_can_be_captured(cuda):
    x, w = normal((6, 40)), normal(40)
    there, stream = cuda.put(np.zeros_like(x)), cuda.cupy.cuda.Stream(non_blocking=True)
    plan = norms.fused(norms.batch_norm).bind(there.reshape(6, 5, 8), cuda.put(w[:5, None]))
    cuda.cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        y, _ = plan()
        graph = stream.end_capture()
        there.set(x)
        graph.launch(stream)
        want, _ = norms.batch_norm(NUMPY, x.reshape(6, 5, 8).astype("f8"), w[:5, None])
        assert_close(cuda.get(y), want)


X = np.ones((2, 3, 4), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda o: ca.softmax(X, 3, out=o), ValueError, "axis 3 is out of range .* 3 axes"),
        (lambda o: ca.softmax(X, (0, -4), out=o), ValueError, "axis -4 is out of range"),
        (lambda o: ca.softmax(X, (2, -1), out=o), ValueError, "names an axis twice"),
        (lambda o: ca.softmax(X, 1.0, out=o), TypeError, "axis must be an integer"),
        (lambda o: ca.softmax(X, True, out=o), TypeError, "axis must be an integer"),
        (lambda o: ca.softmax(X, np.ones(1), out=o), TypeError, "axis must be an integer"),
        (lambda o: ca.softmax(1.0), ValueError, "out of range"),
        (
            lambda o: ca.rms_norm(X, np.ones(3), out=o),
            ValueError,
            r"weight of shape \(3,\).*\(4,\)",
        ),
        (lambda o: ca.layer_norm(X, None, np.ones(4), axis=1, out=o), ValueError, "bias of shape"),
        (lambda o: ca.layer_norm(X, (4,), out=o), ValueError, r"weight of shape \(1,\)"),
        (lambda o: ca.rms_norm(X, np.ones((4, 1)), out=o), ValueError, "weight of shape"),
        (lambda o: ca.rms_norm(X, eps=-1.0, out=o), ValueError, "eps must be"),
        (lambda o: ca.rope(X[..., :3], 1.0, 0.0, out=o[..., :3]), ValueError, "even length"),
        (lambda o: ca.rope(X, X[..., :2], 0.0, out=o), ValueError, "do not broadcast"),
        (lambda o: ca.rope(X, 1.0, 0.0, 1, out=o), TypeError, "True or False"),
        (lambda o: ca.reduce_sum(X, out=o), ValueError, r"must have shape \(2, 3, 1\)"),
        (lambda o: ca.reduce_sum.backward(X, X, out=o), ValueError, "dy has shape"),
        (lambda o: ca.quantize_dynamic(X, "float16"), ValueError, "dtype must be one of"),
        (lambda o: ca.softmax.derivative()(X, out=o), TypeError, "depends on a whole row"),
        (lambda o: ca.rope.derivative()(X, X, X, out=o), TypeError, "depends on a whole row"),
        (
            lambda o: ca.fuse(lambda x: x - ca.reduce_max(x), lambda x: 1.0)(X, out=o),
            TypeError,
            "describes one element",
        ),
        (
            lambda o: ca.fuse(lambda x: -x, lambda x: ca.reduce_max(x)).backward(X, X, out=o),
            TypeError,
            "describes one element",
        ),
        (lambda o: ca.fuse(lambda x: ca.silu_and_mul(ca.softmax(x, 0)))(X), TypeError, "two calls"),
        (lambda o: ca.fuse(lambda x: ca.silu_and_mul(ca.rope(x, x, x)))(X), TypeError, "two calls"),
        (lambda o: ca.fuse(lambda x: ca.silu_and_mul(ca.reduce_sum(x)))(X), ValueError, "even"),
        (
            lambda o: ca.fuse(lambda x, w: ca.prelu(x, ca.softmax(w)))(X, X[0, :, 0], out=o),
            TypeError,
            "as many axes as x",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(call, error, message):
    out = np.full_like(X, 7)
    with pytest.raises(error, match=message):
        call(out)
    assert (out == 7).all()


def test_a_tuple_of_integers_is_still_an_array_unless_it_is_used_as_axes():
    op = ca.fuse(lambda x, axis, dims: ca.reduce_sum(x * axis, dims))
    np.testing.assert_array_equal(op(np.ones((2, 3)), (0, 0, 1), (0, 1)), [[2]])
    np.testing.assert_array_equal(ca.reduce_sum((1, 2), (0,)), [3])
    either = ca.fuse(lambda x, a, reduces: ca.reduce_sum(x, a) if reduces else x + a)
    for reduces, want in (False, [[1, 2]]), (True, [[2]]), (False, [[1, 2]]):
        np.testing.assert_array_equal(either(np.ones((1, 2)), (0, 1), reduces), want)


def test_a_derivative_that_crosses_no_reduction_is_allowed():
    x, w = normal((3, 4)), normal(4)
    assert_same_bits(ca.rms_norm.derivative("weight")(x, w), ca.rms_norm(x))
