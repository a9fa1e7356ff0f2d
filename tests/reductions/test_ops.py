"""Softmax, the norms, dynamic scales and rope, alone and in the formulas of real models."""

import math

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.ops.define import definition_of
from testkit import norms, oracle
from testkit.helpers import assert_same_bits, normal
from testkit.norms import ulps

NUMPY = norms.Plain(np)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = (*oracle.HALVES, np.dtype("f4"), np.dtype("f8"))


def rows(dtype):
    """Short and long rows, flat and peaked ones, and some far from 0."""
    for seed, (width, spread, mean) in enumerate(
        [(4, 1, 0), (80, 0.01, 0), (768, 1, 0), (768, 10, 0), (4096, 3, 300), (50_258, 1, 1000)]
    ):
        yield (normal((2**17 // width, width), "f8", seed) * spread / 2 + mean).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", norms.BOUNDED)
def test_each_is_within_its_declared_bound(name, dtype):
    op = getattr(ca, name)
    bound = 1 if dtype.itemsize == 2 else definition_of(op).max_ulp
    for x in rows(dtype):
        args, want, scale = norms.reference(name, x)
        assert ulps(op(x, *args), want, scale).max() <= bound


@pytest.mark.parametrize("name", norms.BOUNDED)
def test_each_is_no_less_accurate_than_torch(torch, name):
    errors = []
    for x in rows(np.float32):
        args, want, scale = norms.reference(name, x)
        both = getattr(ca, name)(x, *args), norms.by_torch(name, x, *args)
        errors.append([ulps(each, want, scale).ravel() for each in both])
    ours, theirs = np.concatenate(errors, 1)
    if name == "rms_norm":  # the same arithmetic, so chance decides whose largest error is larger
        assert ours.mean() <= 1.05 * theirs.mean()
    else:
        assert definition_of(getattr(ca, name)).max_ulp <= theirs.max()
        assert ours.mean() <= theirs.mean()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_softmax_of_extreme_rows(dtype):
    top, inf, nan = float(ml_dtypes.finfo(dtype).max), math.inf, math.nan
    x = [
        [top, -top, top],
        [-top, -top, -inf],
        [-inf, 3, -inf],
        [-inf] * 3,
        [1, nan, 2],
        [inf, 0, 1],
    ]
    want = np.array([[0.5, 0, 0.5], [0.5, 0.5, 0], [0, 1, 0], *[[nan] * 3] * 3])
    x = np.array(x).astype(dtype)
    np.testing.assert_array_equal(ca.softmax(x).astype("f8"), want)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(ca.log_softmax(x).astype("f8"), np.log(want), 4e-3)
    np.testing.assert_array_equal(ca.softmax.backward(np.ones_like(x), x)[:3].astype("f8"), 0)


def test_softmax_is_as_accurate_wherever_its_row_lies():
    offsets = np.float32([0, 0.1, 119, 120, 239.9, 240, 241, 500, 1e4, 3e6])
    x = np.concatenate([offsets, -offsets])[:, None] - np.linspace(0, 110, 999, dtype="f4")
    assert ulps(ca.softmax(x), NUMPY.softmax(x.astype("f8"))).max() <= 4


def test_a_constant_row_has_a_layer_norm_of_zero():
    x = np.float32([0, 0.1, 1e10, -3e15])[:, None].repeat(77, 1)
    np.testing.assert_array_equal(ca.layer_norm(x), 0)


@pytest.mark.parametrize("axis", [1, (1, 2), (3, 1), (0, 1, 2, 3)], ids=str)
def test_weights_lie_along_the_reduced_axes(axis):
    x = normal((2, 3, 4, 5), "f8")
    kept = [n if a in np.atleast_1d(axis) else 1 for a, n in enumerate(x.shape)]
    w, b = normal(kept, "f8", 1), normal(kept, "f8", 2)
    want = NUMPY.layer_norm(x, w, b, axis=axis)
    for form in np.asarray, np.squeeze, np.ravel:
        np.testing.assert_allclose(ca.layer_norm(x, form(w), form(b), axis=axis), want, 1e-10)
    np.testing.assert_allclose(
        ca.layer_norm(x, bias=b, axis=axis), NUMPY.layer_norm(x, 1, b, axis=axis)
    )
    np.testing.assert_allclose(
        ca.rms_norm(x, w.squeeze(), axis=axis), NUMPY.rms_norm(x, w, axis=axis)
    )


X, W, PER_BATCH, ANGLES = (2, 9, 96), (96,), (2, 1, 96), (9, 96)
MODELS = {
    norms.llama: (X, W, "dtype"),
    norms.olmo: (X, W),
    norms.gemma: (X, W),
    norms.mamba: (X, W, X, "dtype"),
    norms.qwen_gated: (X, W, X, "dtype"),
    norms.add_norm: (X, X, W),
    norms.adaln: (X, PER_BATCH, PER_BATCH),
    norms.norm_and_rope: (X, W, ANGLES, ANGLES),
}


def arguments(shapes, dtype):
    return [dtype.name if s == "dtype" else normal(s, dtype, n) for n, s in enumerate(shapes)]


def widened(args):
    return [each if isinstance(each, str) else each.astype("f8") for each in args]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("formula", MODELS, ids=lambda formula: formula.__name__)
def test_the_formulas_of_real_models_against_float64(formula, dtype):
    args = arguments(MODELS[formula], dtype)
    got, want = norms.fused(formula)(*args), formula(NUMPY, *widened(args))
    bound = 2 if dtype.itemsize == 2 else 16
    is_a_sum = formula in (norms.adaln, norms.norm_and_rope)  # whose terms may cancel
    for mine, exact in zip(norms.as_tuple(got), norms.as_tuple(want), strict=True):
        assert mine.dtype == dtype
        assert ulps(mine, exact, 4.0 if is_a_sum else 1e-2).max() <= bound


def test_a_cast_inside_rounds_where_the_model_does():
    x, w, _ = arguments(MODELS[norms.llama], BFLOAT16)
    assert_same_bits(norms.fused(norms.llama)(x, w, "bfloat16"), w * ca.rms_norm(x))


@pytest.mark.assumption
@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("formula", "shapes", "dtype"),
    [
        pytest.param(
            norms.add_norm, [(37, 1280)] * 2 + [(1280,)], BFLOAT16, marks=pytest.mark.rehearsed
        ),
        (norms.adaln, [(2, 33, 77), (2, 1, 77), (77,)], np.dtype("f4")),
        (norms.norm_and_rope, [(2, 9, 128), (128,), (9, 128), (9, 128)], np.dtype("f2")),
        (norms.softmax_of_gated, [(5, 600)], np.dtype("f8")),
        pytest.param(norms.olmo, [(17, 9000), (9000,)], BFLOAT16, marks=pytest.mark.slow_on_opencl),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_device_gives_the_cpus_bits_for_results_and_for_gradients_of_rows(
    accelerator, formula, shapes, dtype
):
    op, args = norms.fused(formula), arguments(shapes, dtype)
    want = op(*args)
    for pair in zip(norms.as_tuple(accelerator.run(op, *args)), norms.as_tuple(want), strict=True):
        assert_same_bits(*pair)
    wrt, dys = op._operation.names[: len(args)], [accelerator.put(y) for y in norms.as_tuple(want)]
    got = accelerator.run(op.backward, tuple(dys) if len(dys) > 1 else dys[0], *args, wrt=wrt)
    for mine, theirs in zip(got, op.backward(want, *args, wrt=wrt), strict=True):
        if mine.shape == shapes[0]:
            assert_same_bits(mine, theirs)
        else:  # a sum over rows, which each backend orders in its own way
            assert ulps(mine, theirs.astype("f8"), float(abs(theirs).max())).max() <= 4


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("width", [2, 70, 128, 5000])
def test_rope(rig, width, interleaved):
    if rig.backend != "cpu" and width in (2, 128):
        return pytest.skip("the other widths take the same paths on a device")
    x, angles = normal((2, 3, width)), normal((3, width), seed=1)
    cos, sin = np.cos(angles), np.sin(angles)
    got = rig.run(ca.rope, x, cos, sin, interleaved)
    want = NUMPY.rope(x.astype("f8"), cos, sin, interleaved)
    terms = NUMPY.rope(x, 0, 1, interleaved) * sin
    assert ulps(got, want, abs(terms)).max() <= definition_of(ca.rope).max_ulp
    return None


def test_fused_and_unfused_have_the_same_bits():
    x, w, cos, sin = arguments(MODELS[norms.norm_and_rope], np.dtype("f4"))
    for interleaved in False, True:
        fused = norms.fused(norms.norm_and_rope)(x, w, cos, sin, interleaved)
        assert_same_bits(fused, ca.rope(ca.rms_norm(x, w), cos, sin, interleaved))
    assert_same_bits(
        norms.fused(norms.gated_after_a_norm)(x, w), ca.silu_and_mul(ca.rms_norm(x, w))
    )
    half = ca.fuse(lambda x: ca.silu_and_mul(ca.softmax(x)))
    want = NUMPY.silu_and_mul(NUMPY.softmax(x.astype("f2").astype("f8")))
    assert ulps(half(x.astype("f2")), want).max() <= 1


def plainly_quantized(x, dtype, floor=1e-10):
    """For float32, whose own division is the definition."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    info = np.iinfo(dtype) if dtype.kind in "iu" else ml_dtypes.finfo(dtype)
    scale = np.maximum(abs(x).max(-1, keepdims=True), np.float32(floor)) / np.float32(info.max)
    steps = (x / scale).clip(float(info.min), float(info.max))
    return (np.rint(steps) if dtype.kind in "iu" else steps).astype(dtype), scale


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8", "uint8"])
def test_dynamic_scales_give_the_codes_of_a_true_division(dtype):
    x = normal((12, 20_000)).astype(BFLOAT16).astype("f4")  # few digits, so there are many ties
    x *= np.float32([1, 3, 1e-3, 1e30, 1e-12, 0, 1e-30, 1e-36, 7, 1e37, 0.3, 448])[:, None]
    for floor in 1e-10, 1e-38:
        codes, scale = ca.quantize_dynamic(x, dtype, floor=floor)
        want_codes, want_scale = plainly_quantized(x, dtype, floor)
        assert_same_bits(scale, want_scale)
        assert_same_bits(codes, want_codes)


def test_a_row_that_is_not_finite_has_such_a_scale():
    codes, scale = ca.quantize_dynamic(np.float32([[1, math.inf], [1, math.nan]]))
    np.testing.assert_array_equal(scale, [[math.inf], [math.nan]])
    np.testing.assert_array_equal(codes.astype("f4"), [[0, math.nan], [math.nan] * 2])


@pytest.mark.memcheck
@pytest.mark.parametrize("block", [1280, 128])
def test_swiglu_to_float8_with_a_scale_per_row_or_per_block(rig, block):
    gate, up = (normal((3, 1280), BFLOAT16, seed).reshape(3, -1, block) for seed in range(2))
    codes, scale = rig.run(norms.swiglu_fp8, gate, up)
    exact = NUMPY.silu(gate.astype("f8")) * up.astype("f8")
    np.testing.assert_allclose(scale, abs(exact).max(-1, keepdims=True) / 448, 5e-7)
    assert (codes.dtype, scale.dtype) == (ml_dtypes.float8_e4m3fn, np.float32)
    assert ulps(codes, exact / scale).max() <= 0.5001


def test_a_straight_through_fake_quantization_is_one_function():
    @ca.fuse
    def faked(x):
        return x + ca.stop_gradient(ca.dequantize(*ca.quantize_dynamic(x, "int8")) - x)

    x = normal((4, 50))
    codes, scale = plainly_quantized(x, "int8")
    np.testing.assert_allclose(faked(x), codes * scale, 1e-6, 1e-6)
    assert_same_bits(faked.backward(x, x), x)


def test_layers_under_onnxs_and_opencvs_names():
    x, w = normal((2, 3, 4)), normal((3, 4))
    for name, parameters, want in [
        ("Softmax", {}, ca.softmax(x)),
        ("SoftMax", {"axis": 1, "log_softmax": True}, ca.log_softmax(x, 1)),
        ("LogSoftmax", {"axis": 0}, ca.log_softmax(x, 0)),
        ("ReduceMean", {"axis": (0, 2)}, ca.reduce_mean(x, (0, 2))),
        ("rms_norm", {"weight": w, "axis": [1, 2]}, ca.rms_norm(x, w, axis=(1, 2))),
    ]:
        with ca.Layer(name, **parameters) as layer:
            assert_same_bits(layer(x), want)
            assert layer.flops(x.shape) >= x.size
    out = x.copy()
    ca.Layer("Softmax")(x, out=out, blend=(2, 3))
    np.testing.assert_allclose(out, 2 * ca.softmax(x) + 3 * x, 1e-6, 1e-6)
