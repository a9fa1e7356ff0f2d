"""`Backend`, beyond ONNX's own cases."""

import mpmath
import numpy as np
import onnx
import pytest
from onnx import helper

import cudnn_act as ca
from cudnn_act.onnx import Backend, assignments
from testkit import oracle
from testkit.helpers import assert_same_bits, normal
from testkit.onnx_models import GELU, GELU_CONSTANTS, X, model, save_with_external_data


def run(made, *inputs):
    return Backend.prepare(made).run(inputs or [X])


@pytest.fixture
def launches(monkeypatch):
    """The generated source of each kernel that runs."""
    sources, launch = [], assignments.FusedGroup.__call__

    def record(kernel, like, arguments, out=None):
        sources.append(kernel._op.explain(like, *arguments).source)
        return launch(kernel, like, arguments, out)

    monkeypatch.setattr(assignments.FusedGroup, "__call__", record)
    return sources


def batch_normalization(opset=15, attributes="", shape=(3,)):
    statistics = {name: np.abs(normal(shape, seed=n)) for n, name in enumerate("gbmv")}
    nodes = f"n = BatchNormalization{attributes}(x, g, b, m, v)  y = Relu(n)"
    return model(nodes, opset, **statistics), statistics.values()


def test_a_connected_group_with_one_output_is_one_kernel(launches):
    made = model(GELU + "z = Add(y, x)", outputs="float[2,3,4] z", **GELU_CONSTANTS)
    np.testing.assert_allclose(run(made).z, ca.gelu(X) + X, atol=1e-6)
    assert len(launches) == 1


def test_a_value_that_two_outputs_need_is_computed_once_and_an_unread_one_never(launches):
    nodes = "t = Tanh(x)  a = Neg(t)  b = Abs(t)  unread = Sin(x)"
    outputs = run(model(nodes, outputs="float[] a, float[] b"))
    assert_same_bits(outputs["a"], -ca.tanh(X))
    assert_same_bits(outputs[1], abs(ca.tanh(X)))
    assert len(launches) == 3


def test_neither_names_nor_scalar_constants_reach_the_source(launches):
    for name, factor in (("*/ first", 2.5), ("\n#second", 3.5)):
        made = model("y = Mul(x, c)", c=factor)
        made.graph.name = made.graph.input[0].name = made.graph.node[0].input[0] = name
        assert_same_bits(run(made).y, X * np.float32(factor))
    assert launches[0] == launches[1]


def test_a_chain_of_5000_nodes_runs_in_pieces(launches):
    made, want = model("", outputs="float[2,3,4] x5000", c=0.25), X
    made.graph.input[0].name = "x0"
    for n, kind in enumerate(np.random.default_rng(0).integers(0, 3, 5000)):
        op_type, extra = [("Add", ["c"]), ("Neg", []), ("Sub", ["x0"])][kind]
        made.graph.node.append(helper.make_node(op_type, [f"x{n}", *extra], [f"x{n + 1}"]))
        want = [want + 0.25, -want, want - X][kind]
    np.testing.assert_array_equal(run(made)[0], want)
    assert 1 < len(launches) < 50


def test_a_sum_of_more_arrays_than_a_kernel_takes_is_split():
    terms = {f"t{n}": np.full(4, n, np.float32) for n in range(150)}
    made = model(f"y = Sum(x, {', '.join(terms)})", **terms)
    assert_same_bits(run(made).y, sum(terms.values(), X))


@pytest.mark.parametrize(
    ("opset", "attributes", "shape"),
    [(6, "<is_test=1>", (3,)), (7, "<spatial=0>", (3, 4)), (9, "", (3,)), (15, "", (3,))],
)
def test_batch_normalization_is_a_scale_and_shift_worked_out_once(
    launches, opset, attributes, shape
):
    made, statistics = batch_normalization(opset, attributes, shape)
    prepared = Backend.prepare(made)
    launches.clear()
    g, b, m, v = (each.reshape(3, -1).astype(float) for each in statistics)
    want = np.maximum((X - m) / np.sqrt(v + 1e-5) * g + b, 0)
    np.testing.assert_allclose(prepared.run([X]).y, want, rtol=1e-6, atol=1e-6)
    (source,) = launches
    assert "sqrt" not in source


@pytest.mark.parametrize(("opset", "shape"), [(6, (3, 1)), (7, (3,)), (16, (3,))])
def test_prelu_aligns_with_the_channels_in_opset_6_and_with_the_last_axis_later(opset, shape):
    x, slope = normal((2, 3, 3)), np.array([1, 2, 3], np.float32)
    made = model("y = PRelu(x, s)", opset, inputs="float[] x", outputs="float[] y", s=slope)
    assert_same_bits(run(made, x).y, np.where(x > 0, x, x * slope.reshape(shape)))


@pytest.mark.parametrize(
    ("axis", "shape", "placed"),
    [(", axis=0", (2,), (2, 1, 1)), (", axis=1", (3,), (3, 1)), ("", (3, 4), (3, 4))],
)
def test_opset_6_broadcasts_from_the_axis_attribute(axis, shape, placed):
    b = normal(shape)
    made = model(f"y = Sub<broadcast=1{axis}>(x, b)", 6, b=b)
    assert_same_bits(run(made).y, X - b.reshape(placed))


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [("y = Clip<max=2.0>(x)", 10), ('y = Clip(x, "", two)', 11), ("y = Min(two, x)", 8)],
)
def test_clip_takes_attributes_or_inputs_by_its_opset(nodes, opset):
    assert_same_bits(run(model(nodes, opset, two=2)).y, np.minimum(X, 2))


@pytest.mark.parametrize("exponent", [np.float32(3), np.int64(-2), np.int64(7), np.arange(4)])
def test_pow_takes_float_and_integer_constants(exponent):
    got = run(model("same = Identity(e)  y = Pow(x, same)", e=exponent)).y
    np.testing.assert_allclose(got, X.astype(float) ** exponent, rtol=3e-7)


@pytest.mark.parametrize(("text", "dtype"), [("float16", "f2"), ("float", "f4"), ("double", "f8")])
@pytest.mark.parametrize(
    "exponent",
    [
        *(np.int32(2**24 + 1), np.int64(-(2**24) - 1), np.float64(2**24 + 1)),
        *(np.int64(2**53 + 1), np.int64(-(2**63)), np.uint64(2**64 - 1), np.full(5, 2**62 + 3)),
    ],
    ids=repr,
)
def test_pow_keeps_every_digit_of_a_large_exponent(text, dtype, exponent):
    x = np.array([-1, 1, -2, -0.5, -1 - np.finfo(dtype).eps], dtype)
    made = model("y = Pow(x, e)", inputs=f"{text}[5] x", outputs=f"{text}[5] y", e=exponent)
    with mpmath.workprec(200), np.errstate(over="ignore"):
        want = np.array([float(mpmath.mpf(float(v)) ** int(exponent.max())) for v in x], dtype)
    got = run(made, x).y
    np.testing.assert_array_equal(np.signbit(got), np.signbit(want))
    np.testing.assert_allclose(got, want, rtol=2 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
def test_a_cast_from_float64_to_16_bits_rounds_once(dtype):
    """On each side of every tie, by less than float32 can tell, and on the tie itself."""
    codes = np.arange(np.array(np.inf, dtype).view("u2"), dtype="u2")
    values = codes.view(dtype).astype("f8")
    ties = (values + np.append(values[1:], 2 * values[-1] - values[-2])) / 2
    x = np.concatenate([ties * (1 - 2**-40), ties, ties * (1 + 2**-40), [1e300, np.inf, np.nan]])
    want = np.concatenate([codes, codes + codes % 2, codes + 1]).view(dtype)
    want = np.append(want, np.array([np.inf, np.inf, np.nan], dtype))
    to = helper.np_dtype_to_tensor_dtype(dtype)
    made = model(f"y = Cast<to={to}>(x)", inputs="double[] x", outputs=f"{dtype}[] y")
    assert_same_bits(run(made, x).y, want)
    assert_same_bits(run(made, -x).y, -want)


def test_a_cast_of_an_integer_to_bfloat16_rounds_once():
    made = model("y = Cast<to=16>(n)", outputs="bfloat16 y", n=np.int32(2**24 + 2**16 + 1))
    assert float(run(made).y) == 2**24 + 2**17


def test_a_cast_to_16_bits_rounds_in_the_middle_of_a_graph():
    made = model("h = Cast<to=10>(x)  f = Cast<to=1>(h)  y = Sub(x, f)")
    assert_same_bits(run(made).y, X - X.astype(np.float16))


def test_double_arithmetic_stays_double_before_a_float_result():
    nodes = "d = Cast<to=11>(x)  s = Add(d, big)  t = Sub(s, big)  y = Cast<to=1>(t)"
    big = np.float64(2**24)
    assert_same_bits(run(model(nodes, big=big)).y, (X + big - big).astype(np.float32))


def test_a_condition_may_be_shared_between_kernels_and_be_an_output():
    nodes = "c = Less(x, zero)  y = Where(c, zero, x)  n = Not(c)"
    y, n, c = run(model(nodes, outputs="float[] y, bool[] n, bool[] c", zero=0))
    assert_same_bits(y, np.maximum(X, 0))
    np.testing.assert_array_equal([c, n], [X < 0, X >= 0], strict=True)


def test_a_one_element_constant_may_raise_the_rank():
    made = model("y = Add(x, c)", inputs="float x", outputs="float[1,1] y", c=[[1]])
    assert run(made, np.float32(2)).y.tolist() == [[3]]


def test_local_functions_are_inlined():
    functions = '<domain: "local", opset_import: ["": 24]> f (a) => (b) { b = Neg(a) }'
    assert_same_bits(run(model("y = local.f(x)", functions=functions)).y, -X)


LOCAL = '<domain: "local", opset_import: ["": 24, "local": 1]>'
LEAKY = LOCAL + "f <a: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @a>(p) }"


@pytest.mark.parametrize(
    ("call", "alpha"), [("f", 0.5), ("f<a=0.25>", 0.25), ("g", 0.5), ("g<b=2.0>", 2)]
)
def test_a_function_takes_its_own_default_for_an_attribute_that_is_not_given(call, alpha):
    outer = LOCAL + "g <b> (p) => (q) { q = local.f<a: float = @b>(p) }"
    made = model(f"y = local.{call}(x)", functions=LEAKY + outer)
    assert_same_bits(run(made).y, np.where(X > 0, X, X * alpha))


def test_a_function_may_have_an_earlier_opset_and_be_called_without_an_optional_input():
    functions = '<domain: "local", opset_import: ["": 13]> f (a, b, c) => (d) { d = Clip(a, b, c) }'
    made = model("m = local.f(x, zero)  y = Swish(m)", functions=functions, zero=0)
    assert_same_bits(run(made).y, ca.swish(np.maximum(X, 0)))


def test_an_initializer_that_is_an_input_can_be_replaced():
    prepared = Backend.prepare(model("y = Mul(x, k)", inputs="float[2,3,4] x, float k", k=2))
    assert_same_bits(prepared.run({"x": X, "k": np.float32(3)}).y, X * 3)
    assert_same_bits(prepared.run(X).y, X * 2)


def test_outputs_share_no_memory_with_inputs_constants_or_each_other():
    made = model("y = Neg(x)", outputs="float[2,3,4] x, float[2] c, float[] y", c=[1, 2])
    prepared, x = Backend.prepare(made), X.copy()
    for output in prepared.run([x]):
        output[...] = 0
    for got, want in zip(prepared.run([x]), (X, [1, 2], -X), strict=True):
        np.testing.assert_array_equal(got, want)


def test_one_node_runs_by_itself():
    node = helper.make_node("Clip", ["x"], ["y"], min=0.0)
    assert_same_bits(Backend.run_node(node, [X], opset_version=6)[0], np.maximum(X, 0))


def test_a_gpu_returns_the_kind_of_array_that_it_is_given(cuda):
    made, _ = batch_normalization()
    prepared, want = Backend.prepare(made, "CUDA"), run(made).y
    assert_same_bits(prepared.run([np.asfortranarray(X)]).y, want)
    assert_same_bits(cuda.get(prepared.run([cuda.put(X)]).y), want)
    with pytest.raises(TypeError, match="must be a NumPy array"):
        run(made, cuda.put(X))


@pytest.mark.gpu
def test_a_bool_output_stays_on_the_gpu(need):
    """CuPy's own kernel converts it, which the simulated device cannot run."""
    prepared = Backend.prepare(model("y = Less(x, zero)", outputs="bool[] y", zero=0), "CUDA")
    got = prepared.run([need("cupy").asarray(X)]).y
    np.testing.assert_array_equal(got.get(), X < 0, strict=True)


@pytest.mark.simulated
def test_a_run_on_device_arrays_is_one_launch_and_no_copy(machine):
    import cupy

    prepared, x = Backend.prepare(batch_normalization()[0], "CUDA:0"), cupy.asarray(X)
    assert any("emcpy" in str(call) for call in machine.calls)
    machine.calls.clear()
    prepared.run([x])
    assert len(machine.launches) == 1
    assert not any("emcpy" in str(call) for call in machine.calls)


def test_the_device_number_chooses_the_gpu(two_gpus):
    prepared = Backend.prepare(batch_normalization()[0], "CUDA:1")
    with two_gpus.cupy.cuda.Device(1):
        x = two_gpus.put(X)
    assert prepared.run([x]).y.device.id == 1
    assert_same_bits(prepared.run([X]).y, two_gpus.get(prepared.run([x]).y))
    with pytest.raises(TypeError, match="on GPU 1"):
        prepared.run([two_gpus.put(X)])


def test_an_unknown_device_is_refused():
    assert Backend.supports_device("CPU")
    assert not Backend.supports_device("TPU")
    assert not Backend.supports_device("CUDA:999")
    with pytest.raises(ValueError, match="'CPU', 'CUDA' or 'CUDA:n', got 'gpu'"):
        Backend.prepare(model("y = Neg(x)"), "gpu")


BRANCHES = """<then_branch = t () => (float[] p) { p = Neg(x) },
               else_branch = f () => (float[] q) { q = Abs(x) }>"""

UNSUPPORTED = {
    r"node 'soft' \(Softmax\)": model("[soft] y = Softmax(x)"),
    r"computes 'y' \(vendor.Relu\)": model("y = vendor.Relu(x)"),
    "input 'x' has dtype int32": model("y = Neg(x)", inputs="int32[1] x", outputs="int32[1] y"),
    r"\(Cast\): its result has dtype int64": model("y = Cast<to=7>(x)", outputs="int64[] y"),
    r"\(local.f\).*\(Softmax\)": model(
        "y = local.f(x)", functions=LOCAL + "f (p) => (q) { q = Softmax(p) }"
    ),
    "opset 5": model("y = Neg(x)", 5),
    "only inference": batch_normalization(15, "<training_mode=1>")[0],
    "eval mode": batch_normalization(6)[0],
    "not a constant": model(f"y = If(c) {BRANCHES}", inputs="float[2,3,4] x, bool c"),
}
INVALID = {
    r"\(Celu\).*alpha must be finite and not 0": model("y = Celu<alpha=0.0>(x)"),
    r"\(Gelu\).*approximate must be": model('y = Gelu<approximate="fast">(x)'),
    "'w' is not an input": model("y = Add(x, w)"),
    "not valid ONNX.*Add": model("y = Add(x)"),
    "not valid ONNX.*Gelu": model("y = Gelu(x)", 19),
    "not valid ONNX.*Mul": model("y = Mul(x, d)", d=np.float64(1)),
    r"\(local.f\).*2 inputs": model("y = local.f(x, x)", functions=LEAKY),
    "recursive": model("y = local.f(x)", functions=LOCAL + "f (p) => (q) { q = local.f(p) }"),
    "not valid ONNX.*Sub": model(
        "y = local.f(x, d)", functions=LOCAL + "f (a, b) => (c) { c = Sub(a, b) }", d=np.float64(1)
    ),
    "has no name": model('y = Sum(x, "")'),
    "opset 1000.*upgrade onnx": model("y = Neg(x)", 1000),
    "no graph": onnx.ModelProto(),
}


@pytest.mark.parametrize("message", [*UNSUPPORTED, *INVALID])
def test_what_cannot_run_is_refused_at_prepare(message):
    made = (UNSUPPORTED | INVALID)[message]
    with pytest.raises(ValueError if message in INVALID else NotImplementedError, match=message):
        Backend.prepare(made)
    assert not Backend.is_compatible(made)


def test_external_data_must_be_loaded(tmp_path):
    save_with_external_data(model("y = Add(x, c)", c=[1, 2, 3, 4]), tmp_path / "model.onnx")
    assert Backend.is_compatible(onnx.load(tmp_path / "model.onnx"))
    with pytest.raises(ValueError, match="external data of 'c' is not loaded"):
        Backend.prepare(onnx.load(tmp_path / "model.onnx", load_external_data=False))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([X], ValueError, r"got 1 inputs.*\['x', 'b'\]"),
        ({"x": X}, ValueError, r"\['b'\] are missing"),
        ({"x": X, "b": X, "c": X}, ValueError, "no input 'c'"),
        ([X, 1.0], TypeError, "'b' must be an array"),
        ([X.astype(float), X], TypeError, r"'x' has dtype float64.*astype\('float32'\)"),
        ([X[:, :2], X], ValueError, r"'x' has shape \(2, 2, 4\), but must have \('N', 3, 4\)"),
        ([X, X[0, 0, :3]], ValueError, r"node 'sum' \(Add\): shapes do not broadcast"),
    ],
)
def test_wrong_inputs_are_explained(inputs, error, message):
    made = model("[sum] y = Add(x, b)", inputs="float[N,3,4] x, float[] b")
    with pytest.raises(error, match=message):
        Backend.prepare(made).run(inputs)


def test_a_large_result_is_reused_only_once_nothing_refers_to_it():
    text = '<ir_version: 9, opset_import: ["": 20]> g (float[n] x) => (float[n] y) { y = Neg(x) }'
    prepared, x = Backend.prepare(onnx.parser.parse_model(text)), np.ones(1 << 22, np.float32)
    corner = prepared.run([x]).y[:2]
    address = corner.ctypes.data
    second = prepared.run([2 * x]).y
    assert (corner.tolist(), second[0]) == ([-1, -1], -2)
    del corner
    decoy = np.empty_like(x)  # would get that memory if it had been freed
    third = prepared.run([3 * x]).y
    assert decoy.ctypes.data != third.ctypes.data == address
    assert (third == -3).all()
    del third
    assert prepared.run([x[1:]]).y.shape == (x.size - 1,)
