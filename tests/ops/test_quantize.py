"""`quantize` and `dequantize`, against tables of every 8-bit value."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import assert_same_bits, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NaN inputs, in NumPy

TYPES = [np.dtype(t) for t in ("i1", "u1", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)]
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def every_code(dtype):
    return np.arange(256, dtype="u1").view(dtype)


def quantized(x, scale, zero, dtype):
    """ONNX's definition. A float8 value is the table's nearest, and the even code for a tie."""
    arithmetic = np.float64 if x.dtype == np.float64 else np.float32
    steps = x.astype(arithmetic) / arithmetic(scale)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        whole = np.rint(np.where(np.isnan(steps), 0, steps))
        return np.clip(whole + zero, info.min, info.max).astype(dtype)
    steps = np.where(zero == 0, steps, steps + arithmetic(zero)).astype("f8")
    table = every_code(dtype)[:128].astype("f8")
    table = table[np.isfinite(table)]
    ties = (table[1:] + table[:-1]) / 2
    below, above = (np.searchsorted(ties, abs(steps), side) for side in ("left", "right"))
    codes = np.where(np.isnan(steps), 0x7F, np.where(below % 2, above, below))
    return (codes + 128 * np.signbit(steps)).astype("u1").view(dtype)


@pytest.mark.parametrize("source", oracle.FLOATS, ids=str)
def test_every_16_bit_input_and_samples_of_the_others(rig, source):
    x = oracle.sample(source)
    cases = [(dtype, 1.0, 0) for dtype in TYPES] + [(dtype, 0.3, 3) for dtype in TYPES]
    every = ca.fuse(lambda x: tuple(ca.quantize(x, s, zero, dtype) for dtype, s, zero in cases))
    for got, (dtype, scale, zero) in zip(rig.run(every, x), cases, strict=True):
        assert_same_bits(got, quantized(x, scale, zero, dtype))


@pytest.mark.parametrize("dtype", TYPES[2:], ids=str)
@pytest.mark.parametrize("source", ["f4", "f8"])
def test_both_sides_of_each_tie_between_float8_values(dtype, source):
    table = np.unique(every_code(dtype).astype(source))
    ties = (table[1:] + table[:-1]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
    assert_same_bits(ca.quantize(x, 1, 0, dtype), quantized(x, 1, 0, dtype))


@each_type
def test_every_8_bit_value(rig, dtype):
    q = every_code(dtype)
    want = (q.astype("f4") - np.float32(3)) * np.float32(0.3)
    assert_same_bits(rig.run(ca.dequantize, q, 0.3, 3), want)


@each_type
def test_channel_arrays_and_the_way_back_in_one_kernel(rig, dtype):
    x, scale = 9 * normal((2, 3, 5, 7)), np.float32([0.5, 0.1, 2])
    zero = np.array([0, 2, 8]).astype(dtype)
    planes = scale[:, None, None], zero.astype("f4")[:, None, None]
    both = ca.fuse(lambda x, s, z: (q := ca.quantize(x, s, z, dtype), ca.dequantize(q, s, z)))
    q, back = rig.run(both, x, scale, zero)
    assert_same_bits(q, quantized(x, *planes, dtype))
    assert_same_bits(back, (q.astype("f4") - planes[1]) * planes[0])


def test_any_layout_and_length(rig):
    @settings(max_examples=40 if rig.backend == "cpu" else 6)
    @given(
        st.sampled_from(TYPES[1:3]),
        st.integers(1, 70),
        st.integers(0, 17),
        st.sampled_from([1, 2, -1]),
    )
    def check(dtype, length, start, step):
        x = (9 * normal((3, 90)))[:, start : start + length][:, ::step]
        q = rig.run(ca.quantize, x, 0.25, 0, dtype)
        assert_same_bits(q, quantized(x, 0.25, 0, dtype))
        assert_same_bits(rig.run(ca.dequantize, q[:, ::step], 0.25), q[:, ::step].astype("f4") / 4)

    check()


def test_an_activation_from_int8_to_int8():
    q = every_code(TYPES[0])
    table = ca.fuse(lambda q: ca.quantize(ca.gelu(ca.dequantize(q, 0.05)), 0.03, -20))
    assert_same_bits(table(q), quantized(ca.gelu(ca.dequantize(q, 0.05)), 0.03, -20, q.dtype))


def test_the_scale_gives_its_dtype_to_the_result_and_has_a_gradient():
    q, scale = np.int8([[1, 2], [3, 4]]), np.float16([0.5, 2])
    assert_same_bits(ca.dequantize(q, scale), np.float16([[0.5, 4], [1.5, 8]]))
    assert ca.dequantize.backward(np.ones((2, 2)), q, scale, wrt="scale").tolist() == [4, 6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((scale,), "scale must be finite and not 0") for scale in (0, np.inf, np.nan, 1e-60)),
        *(((1, zero), "whole number from -128 to 127") for zero in (128, -129, 0.5, np.nan)),
        ((1, -1, "uint8"), "from 0 to 255"),
        ((1, 500, "float8_e4m3fn"), "from -448 to 448"),
        *(((1, 0, dtype), "dtype must be one of") for dtype in ("int4", "float16", bool)),
    ],
)
def test_bad_parameters_are_refused_before_anything_is_written(arguments, message):
    out = np.zeros(3, arguments[2] if "from" in message and len(arguments) > 2 else "i1")
    with pytest.raises(ValueError, match=message):
        ca.quantize(np.ones(3, "f4"), *arguments, out=out)
    assert not out.view("u1").any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ca.relu(x.astype("i1")), "int8 are not supported.*dequantize"),
        (lambda x: ca.dequantize(x, 1.0), "q must be an int8"),
        (ca.fuse(lambda x: ca.quantize(x, 1) + 1), "can only be a result"),
        (lambda x: ca.quantize.backward(x, x, 1.0), "quantize has no gradient"),
        (lambda x: ca.quantize.derivative()(x, 1.0), "quantize has no gradient"),
        (
            lambda x: ca.fuse(lambda x: ca.dequantize(ca.quantize(x, 1), 1)).backward(x, x),
            "straight-through",
        ),
    ],
)
def test_8_bit_values_are_for_these_two_ops_alone(call, message):
    with pytest.raises(TypeError, match=message):
        call(np.ones(3, "f4"))


def test_onnxs_own_node_cases(need):
    onnx = need("onnx")
    ran = []
    for case in need("onnx.backend.test.case.node").collect_testcases():
        node, *others = case.model.graph.node
        if others or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        (inputs, (want,)), axis = case.data_sets[0], attributes.get("axis", 1)
        want, *inputs = (
            onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a)
            for a in (want, *inputs)
        )
        if "block_size" in attributes or not {want.dtype, inputs[0].dtype} & set(TYPES):
            continue
        if node.op_type == "QuantizeLinear":
            assert_same_bits(ca.quantize(*inputs, dtype=want.dtype, axis=axis), want)
        else:
            assert_same_bits(ca.dequantize(*inputs, axis=axis), want)
        ran.append(case.name)
    assert len(ran) >= 10, ran
