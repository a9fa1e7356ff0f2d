"""`fuse`, judged by onnxruntime before and after."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from cudnn_act.onnx import fuse, protos
from testkit.onnx_models import GELU, GELU_CONSTANTS, X, chain_of_gelus, model, op_types

CELU = "d = Div(x, a)  e = Elu(d)  y = Mul(a, e)"
SOFTSIGN = "m = Abs(x)  d = Add(m, one)  y = Div(x, d)"
RELU6 = "s = Add(x, three)  g = Clip(s, zero, six) "
ERF = "d = Div(x, root2)  e = Erf(d)  g = Add(e, one) "
TANH = " s = Add(x, k)  u = Mul(s, linear)  t = Tanh(u)  g = Add(t, one) "
HALF_LAST = "p = Mul(x, g)  y = Mul(p, half)"
HALF_ON_X = "p = Mul(x, half)  y = Mul(p, g)"
HALF_ON_GATE = "p = Mul(g, half)  y = Mul(x, p)"

CONSTANTS = {
    **GELU_CONSTANTS,
    **{"a": 1.5, "zero": 0, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6, "quick": 1.702},
    **{"cubic": 0.044715, "linear": (2 / np.pi) ** 0.5, "rootHalf": 0.5**0.5},
}

#: The op, the first opset that has it, and the nodes.
FORMS = {
    "celu": ("Celu", 12, CELU),
    "hardswish": ("HardSwish", 14, "g = HardSigmoid<alpha=0.16666667>(x)  y = Mul(x, g)"),
    "hardswish by clip": ("HardSwish", 14, RELU6 + "p = Mul(x, g)  y = Div(p, six)"),
    "hardswish, gate scaled": ("HardSwish", 14, RELU6 + "p = Mul(g, sixth)  y = Mul(x, p)"),
    "mish": ("Mish", 18, "s = Softplus(x)  t = Tanh(s)  y = Mul(x, t)"),
    "gelu, half last": ("Gelu", 20, ERF + HALF_LAST),
    "gelu, half on x": ("Gelu", 20, ERF + HALF_ON_X),
    "gelu, half on gate": ("Gelu", 20, ERF + HALF_ON_GATE),
    "gelu, Mul and Div swapped": (
        *("Gelu", 20),
        "d = Mul(x, rootHalf)  e = Erf(d)  g = Add(e, one)  p = Mul(x, g)  y = Div(p, two)",
    ),
    "tanh gelu by Pow": ("Gelu", 20, "c = Pow(x, three)  k = Mul(c, cubic)" + TANH + HALF_ON_X),
    "tanh gelu by x*x*x": (
        *("Gelu", 20),
        "q = Mul(x, x)  c = Mul(q, x)  k = Mul(c, cubic)" + TANH + HALF_ON_GATE,
    ),
    "tanh gelu by c*x*x*x": (
        *("Gelu", 20),
        "q = Mul(cubic, x)  c = Mul(q, x)  k = Mul(c, x)" + TANH + HALF_LAST,
    ),
    "tanh gelu with x factored out": (
        *("Gelu", 20),
        "q = Mul(x, x)  c = Mul(q, cubic)  s = Add(c, one)  l = Mul(x, linear)  u = Mul(l, s)"
        "  t = Tanh(u)  g = Add(t, one) " + HALF_ON_X,
    ),
    "silu": ("Swish", 24, "s = Sigmoid(x)  y = Mul(x, s)"),
    "quick gelu": ("Swish", 24, "t = Mul(x, quick)  s = Sigmoid(t)  y = Mul(x, s)"),
    "softsign": ("Softsign", 1, SOFTSIGN),
}


def form(name, opset=24, **options):
    nodes = FORMS[name][2]
    read = {value for node in model(nodes).graph.node for value in node.input}
    return model(nodes, opset, **{n: CONSTANTS[n] for n in read & CONSTANTS.keys()} | options)


@pytest.fixture
def fused(judge):
    """Fuses, and checks that the result is valid and computes the same."""

    def run(before, opset=None, **inputs):
        inputs = {"x": X, **inputs}
        untouched = before.SerializeToString()
        after = fuse(before, opset=opset)
        assert before.SerializeToString() == untouched
        onnx.checker.check_model(after, full_check=True)
        for got, want in zip(judge(after, **inputs), judge(before, **inputs), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-6, strict=True)
        return after

    return run


@pytest.mark.parametrize("constants", ["initializers", "nodes", "CastLike", "Cast"])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_becomes_one_node_however_its_constants_are_given(fused, name, constants):
    before = form(name)
    graph = before.graph
    while constants != "initializers" and graph.initializer:
        tensor = graph.initializer.pop()
        if constants == "nodes":
            graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
            continue
        raw, value = f"{tensor.name}_raw", numpy_helper.to_array(tensor).item()
        like, to = (["x"], {}) if constants == "CastLike" else ([], {"to": tensor.data_type})
        graph.node.insert(0, helper.make_node(constants, [raw, *like], [tensor.name], **to))
        graph.node.insert(0, helper.make_node("Constant", [], [raw], value_float=value))
    after = fused(before)
    assert op_types(after) == [FORMS[name][0]]
    assert not after.graph.initializer


@pytest.mark.parametrize("name", FORMS)
def test_the_order_of_operands_does_not_matter(name):
    before = form(name)
    expected = fuse(before)
    commutative = [node for node in before.graph.node if node.op_type in ("Add", "Mul")]
    operands = [list(node.input) for node in commutative]
    for steps in itertools.product((1, -1), repeat=len(commutative)):
        for node, inputs, step in zip(commutative, operands, steps, strict=True):
            node.input[:] = inputs[::step]
        assert fuse(before) == expected


@pytest.mark.parametrize("name", [name for name in FORMS if name != "softsign"])
def test_a_form_waits_for_the_opset_that_has_its_op(fused, name):
    op_type, since, _ = FORMS[name]
    before = form(name, since - 1)
    assert fused(before) == before
    assert op_types(fused(before, opset=since)) == [op_type]


@pytest.mark.parametrize(
    "name",
    [name for name in FORMS if name.startswith(("gelu", "tanh"))]
    + ["hardswish by clip", "softsign"],
)
def test_a_constant_that_is_slightly_off_stops_the_fusion(name):
    for tensor in form(name).graph.initializer:
        before = form(name, **{tensor.name: CONSTANTS[tensor.name] * 1.000001 + 1e-30})
        assert fuse(before) == before


TRAPS = {
    "a negative alpha": model(CELU, a=-0.5),
    "alpha 0": model(CELU, a=0),
    "an infinite alpha": model(CELU, a=np.inf),
    "a NaN alpha": model(CELU, a=np.nan),
    "two alphas": model(CELU.replace("Mul(a", "Mul(b"), a=2, b=2.0000002),
    "two roundings of one alpha": model(CELU.replace("Mul(a", "Mul(b"), a=1.4142135, b=1.4142137),
    "an Elu with its own alpha": model(CELU.replace("Elu", "Elu<alpha=2.0>"), a=2),
    "a reversed Div": model(CELU.replace("x, a", "a, x"), a=2),
    "a vector constant": model(CELU, a=[1, 2, 3, 4]),
    "a constant that raises the rank": model(CELU, outputs="float[1,2,3,4] y", a=[[[[2]]]]),
    "an intermediate that is an output": model(CELU, outputs="float[2,3,4] y, float[2,3,4] e", a=2),
    "an intermediate that is read": model(CELU + " z = Add(y, d)", outputs="float[2,3,4] z", a=2),
    "an intermediate that a subgraph reads": model(
        CELU
        + """ z = If(yes) <then_branch = t () => (float[2,3,4] p) { p = Neg(e) },
                           else_branch = f () => (float[2,3,4] q) { q = Neg(y) }>""",
        outputs="float[2,3,4] z",
        a=2,
        yes=np.True_,
    ),
    "HardSigmoid's default slope": model("g = HardSigmoid(x)  y = Mul(x, g)"),
    "another beta": model("g = HardSigmoid<alpha=0.16666667, beta=0.4>(x)  y = Mul(x, g)"),
    "a gate of another value": model("n = Neg(x)  s = Sigmoid(n)  y = Mul(x, s)"),
    "a Clip without a maximum": model(
        "s = Add(x, three)  g = Clip(s, zero)  p = Mul(x, g)  y = Div(p, six)",
        **{"three": 3, "zero": 0, "six": 6},
    ),
    "a function that is named Sigmoid": model(
        "s = local.Sigmoid(x)  y = Mul(x, s)",
        functions='<domain: "local", opset_import: ["": 24]> Sigmoid (a) => (b) { b = Neg(a) }',
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_lookalike_is_left_alone(fused, trap):
    assert fused(TRAPS[trap]) == TRAPS[trap]


@pytest.mark.parametrize("alpha", [1, 3, 2**0.5, 1 / 6])
@pytest.mark.parametrize(("name", "constant"), [("celu", "a"), ("quick gelu", "quick")])
def test_an_alpha_is_kept_as_stored_even_if_it_occurs_in_another_formula(
    fused, name, constant, alpha
):
    (node,) = fused(form(name, **{constant: alpha})).graph.node
    assert (node.attribute[0].f if node.attribute else 1) == np.float32(alpha)


def test_an_activation_that_lies_inside_another_spelling_of_itself_is_fused_once(fused):
    before = model("s = Sigmoid(x)  p = Mul(x, s)  y = Mul(p, one)", one=1)
    assert op_types(fused(before)) == ["Swish", "Mul"]


def test_an_initializer_that_is_also_an_input_is_no_constant(fused):
    before = model(CELU, inputs="float[2,3,4] x, float a", a=2)
    assert fused(before, a=np.array(-3, np.float32)) == before


def test_a_one_element_constant_is_fused_only_where_the_rank_is_known(fused):
    assert op_types(fused(model(CELU, a=[[2]]))) == ["Celu"]
    unranked = model(CELU, inputs="float[] x", outputs="float[] y", a=[[2]])
    assert fuse(unranked) == unranked


def test_integers_are_left_alone(fused):
    before = model(SOFTSIGN, inputs="int32[3] x", outputs="int32[3] y", one=np.int32(1))
    assert fused(before, x=np.array([-2, 0, 5], np.int32)) == before


@pytest.mark.parametrize(
    ("nodes", "text", "dtype", "since"),
    [(CELU, "float16", np.float16, 28), (SOFTSIGN, "bfloat16", ml_dtypes.bfloat16, 22)],
)
def test_a_dtype_waits_for_the_opset_in_which_the_op_takes_it(nodes, text, dtype, since):
    types = {"inputs": f"{text}[3] x", "outputs": f"{text}[3] y", "a": dtype(2), "one": dtype(1)}
    before = model(nodes, since - 1, **types)
    assert fuse(before) == before
    assert len(fuse(model(nodes, since, **types)).graph.node) == 1


def test_constants_are_compared_at_the_precision_of_their_type():
    def gelu(text, dtype, root2):
        values = {name: dtype(v) for name, v in (GELU_CONSTANTS | {"root2": root2}).items()}
        return fuse(model(GELU, inputs=f"{text}[3] x", outputs=f"{text}[3] y", **values))

    assert op_types(gelu("float16", np.float16, 1.414)) == ["Gelu"]
    assert "Gelu" not in op_types(gelu("float16", np.float16, 1.413))  # the next one down
    assert op_types(gelu("double", np.float64, 2**0.5)) == ["Gelu"]
    assert "Gelu" not in op_types(gelu("double", np.float64, 1.4142135))


@pytest.mark.parametrize(("text", "dtype"), [("float16", "f2"), ("float", "f4"), ("double", "f8")])
def test_a_model_that_onnxruntime_runs_still_runs(need, judge, text, dtype):
    errors = need("onnxruntime.capi.onnxruntime_pybind11_state")
    types, x, ran = {"inputs": f"{text}[] x", "outputs": f"{text}[] y"}, X.astype(dtype), 0
    numbers = CONSTANTS | {"quick": 1.75}
    for name, opset in itertools.product(FORMS, (14, 20, 24, 25, 28)):
        used = {t.name: np.array(numbers[t.name], dtype) for t in form(name).graph.initializer}
        before = form(name, opset, **types, **used)
        try:
            want = judge(before, x=x)
        except errors.NotImplemented:
            continue
        np.testing.assert_allclose(judge(fuse(before), x=x), want, atol=0.02, err_msg=name)
        ran += 1
    assert ran >= 40


def test_a_double_alpha_that_no_attribute_can_hold_is_left_alone():
    types = {"inputs": "double[3] x", "outputs": "double[3] y"}
    before = form("quick gelu", quick=np.float64(1.702), **types)
    assert fuse(before) == before
    assert op_types(fuse(form("quick gelu", quick=np.float64(1.75), **types))) == ["Swish"]


@pytest.mark.parametrize("taken", [True, False])
def test_subgraphs_are_fused_and_may_use_the_same_names(fused, taken):
    before = model(
        f"""z = If(c) <then_branch = t () => (float[2,3,4] y) {{ {CELU} }},
                       else_branch = f () => (float[2,3,4] y) {{ {GELU} }}>""",
        inputs="float[2,3,4] x, bool c",
        outputs="float[2,3,4] z",
        a=2,
        **GELU_CONSTANTS,
    )
    after = fused(before, c=np.array(taken))
    assert op_types(after) == ["If", "Celu", "Gelu"]
    assert not after.graph.initializer
    assert [g.node[0].output for g in protos.subgraphs(after.graph.node[0])] == [["y"], ["y"]]


def in_function(body, opset=24, call=""):
    header = f'<domain: "local", opset_import: ["": {opset}]>'
    signature = f"f {'<given>' if call else ''} (x) => (y)"
    return model(f"y = local.f{call}(x)", opset, functions=f"{header} {signature} {{ {body} }}")


def test_a_function_is_fused_with_the_type_that_its_callers_give(fused):
    before = in_function("raw = Constant<value_float=2.0>()  a = CastLike(raw, x) " + CELU)
    assert op_types(fused(before)) == ["f", "Celu"]
    before.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    before.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    assert fuse(before) == before


@pytest.mark.parametrize(
    "body",
    [
        "a = Constant<value_float: float = @given>() " + CELU,
        "a = Constant<value_float=2.0>() " + CELU.replace("Elu", "Elu<alpha: float = @given>"),
    ],
)
def test_what_the_caller_of_a_function_chooses_is_no_constant(fused, body):
    before = in_function(body, call="<given=-0.5>")
    assert fused(before) == before


@pytest.mark.parametrize("node", ["Celu<alpha=2.0>", "Gelu", 'Gelu<approximate="tanh">'])
def test_the_expansions_that_onnx_defines_are_recovered(fused, node):
    single = model(f"y = {node}(x)")
    call, x = single.graph.node[0], single.graph.input[0]
    schema = onnx.defs.get_schema(call.op_type, 24)
    context = call.SerializeToString(), [x.type.SerializeToString()]
    function = single.functions.add()
    function.ParseFromString(schema.get_context_dependent_function(*context))
    function.domain = call.domain = "local"
    function.opset_import[0].version = 24
    single.opset_import.add(domain="local", version=1)
    assert op_types(fused(single)) == [call.op_type] * 2


@pytest.mark.parametrize("opset", [None, 21])
def test_nothing_else_in_the_model_changes(fused, opset):
    def build(nodes, version, **constants):
        made = model(
            f"{nodes} [norm] z = Add(y, tiny)  [unused] w = Mul(y, half)",
            version,
            outputs="float[N,3,4] z",
            half=0.5,
            tiny=1e-12,
            spare=np.arange(2000.0),
            **constants,
        )
        made.producer_name, made.model_version = "someone", 7
        made.graph.value_info.append(helper.make_tensor_value_info("y", 1, ["N", 3, 4]))
        graph = made.graph
        for part in (made, graph, *graph.input, *graph.output, *graph.node, *graph.initializer):
            part.doc_string = "about"
            part.metadata_props.add(key="key", value="value")
        return made

    before = build(GELU, 20, root2=2**0.5, one=1)
    before.graph.node[4].name = "act"
    before.graph.value_info.append(helper.make_tensor_value_info("erf", 1, [2, 3, 4]))
    assert fused(before, opset) == build("[act] y = Gelu(x)", opset or 20)


def test_a_sparse_initializer_passes_through_without_a_warning(caplog):
    before = model("y = Add(x, s)")
    values, indices = numpy_helper.from_array(X[0, 0], "s"), numpy_helper.from_array(np.arange(4))
    before.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    assert fuse(before) == before
    assert not caplog.records


def test_a_sparse_constant_node_passes_through():
    before = model("t = Add(x, s)  g = Sigmoid(t)  y = Mul(t, g)")
    values, indices = numpy_helper.from_array(X[0, 0]), numpy_helper.from_array(np.arange(4))
    sparse = helper.make_sparse_tensor(values, indices, [4])
    before.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    after = fuse(before)
    assert op_types(after) == ["Constant", "Add", "Swish"]
    assert after.graph.node[0] == before.graph.node[0]


def test_an_intermediate_with_quantisation_parameters_stays():
    before = model(CELU, a=2)
    before.graph.quantization_annotation.add(tensor_name="e")
    assert fuse(before) == before


def test_an_upgrade_converts_the_nodes_of_functions_and_subgraphs(fused):
    body = """
        l = LeakyRelu<alpha: float = @given>(x)  m = ReduceMean<axes=[1]>(l)
        yes = Constant<value = bool {1}>()
        v = If(yes) <then_branch = t () => (float[2,3,1] p) { p = ReduceMax<axes=[2]>(l) },
                     else_branch = e () => (float[2,3,1] q) { q = ReduceMin<axes=[2]>(l) }>
        u = Add(m, v)  s = Softplus(u)  t = Tanh(s)  y = Mul(u, t)
    """
    after = fused(in_function(body, 13, "<given=0.3>"), opset=18)
    assert "Mish" in op_types(after)
    assert protos.opset_of(after) == protos.opset_of(after.functions[0]) == 18


@pytest.mark.parametrize("node", ["Clip<max=1.0>", "Pad<pads=[0,0,1,0,0,-1], value=2.0>"])
@pytest.mark.parametrize(
    ("place", "opset"), [("graph", 11), ("graph", 20), ("branch", 13), ("function", 15)]
)
def test_an_upgrade_gives_the_bounds_of_clip_and_the_value_of_pad_the_type_of_x(
    fused, node, place, opset
):
    branches = f"""<then_branch = t () => (float16[2,3,4] p) {{ p = {node}(h) }},
                    else_branch = f () => (float16[2,3,4] q) {{ q = {node}(h) }}>"""
    nodes = {"graph": f"{node}(h)", "branch": f"If(yes) {branches}", "function": "local.f(h)"}
    function = f'<domain: "local", opset_import: ["": 10]> f (a) => (b) {{ b = {node}(a) }}'
    before = model(
        f"h = Cast<to=10>(x)  r = {nodes[place]}  y = Cast<to=1>(r)",
        10,
        functions=function if place == "function" else "",
        yes=np.True_,
    )
    fused(before, opset, x=X.round())


SCAN = """y = Scan<num_scan_inputs=1,
                 body = b (float[4] e) => (float[4] r) { r = Neg(e) }>("", x)"""

#: The first opset that the converter gets wrong, and the model.
MISCONVERTED = {
    "PRelu": (7, model("y = PRelu(x, s)", 6, s=[1, 2, 3])),
    "Scan": (9, model(SCAN, 8)),
    "Resize": (11, model("y = Resize(x, s)", 10, outputs="float[2,3,2] y", s=[1, 1, 0.6])),
    "GroupNormalization": (21, model("y = GroupNormalization<num_groups=1>(x, s, s)", 18, s=[2])),
}


@pytest.mark.parametrize("op_type", MISCONVERTED)
def test_an_upgrade_that_would_change_the_meaning_of_a_node_is_refused(op_type):
    opset, before = MISCONVERTED[op_type]
    with pytest.raises(ValueError, match=rf"cannot upgrade.*\({op_type}\).* in opset {opset}"):
        fuse(before, opset=opset)
    assert op_types(fuse(before, opset=opset - 1)) == op_types(before)


@pytest.mark.parametrize("source", ["computed", "input", "replaceable", "external"])
def test_an_upgrade_is_refused_if_the_scales_of_a_nearest_resize_are_unknown(source):
    nodes = "s = Abs(k)  y = Resize(x, s)" if source == "computed" else "y = Resize(x, k)"
    inputs = "float[2,3,4] x" + ", float[3] k" * (source in ("input", "replaceable"))
    stored = {} if source == "input" else {"k": [1, 1, 2]}
    before = model(nodes, 10, inputs=inputs, outputs="float[a,b,c] y", **stored)
    if source == "external":
        before.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    with pytest.raises(ValueError, match=r"\(Resize\) has scales that may shrink"):
        fuse(before, opset=11)


def test_an_upgrade_is_refused_if_the_slope_of_an_old_prelu_is_computed():
    with pytest.raises(ValueError, match=r"\(PRelu\) lays its slope"):
        fuse(model("s = Abs(k)  y = PRelu(x, s)", 6, k=[1, 2, 3]), opset=7)


def test_the_forms_of_those_nodes_that_keep_their_meaning_are_upgraded(fused):
    fused(model("y = Resize(x, s)", 10, outputs="float[2,3,6] y", s=[1, 1, 1.5]), 20)
    for slope in ([2], [[1], [2], [3]]):
        assert op_types(fuse(model("y = PRelu(x, s)", 6, s=slope), opset=20)) == ["PRelu"]


def test_an_upgrade_that_depends_on_a_callers_attribute_is_refused():
    before = in_function("y = Softmax<axis: int = @given>(x)", 12, "<given=1>")
    with pytest.raises(ValueError, match=r"from opset 12 to 20.*Softmax.*inline"):
        fuse(before, opset=20)


@pytest.mark.parametrize(
    ("argument", "opset", "error", "message"),
    [
        ("model.onnx", None, TypeError, "onnx.load"),
        (onnx.ModelProto(), None, ValueError, "no graph"),
        (model(CELU, a=2), "20", TypeError, "integer"),
        (model(CELU, a=2), 23, ValueError, "from 24, the model's own"),
        (model(CELU, a=2), 1000, ValueError, "got 1000"),
        (model(CELU, 1000, a=2), None, ValueError, "upgrade onnx"),
        (model("y = Neg(x)  y = Abs(x)"), None, ValueError, "malformed.*'y'"),
    ],
)
def test_a_wrong_call_is_explained(argument, opset, error, message):
    with pytest.raises(error, match=message):
        fuse(argument, opset=opset)


def test_activations_in_a_row_share_their_constants(fused):
    assert op_types(fused(chain_of_gelus(3))) == ["Gelu"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("opset", [20, 17])
def test_a_hundred_thousand_nodes_are_rewritten(opset):
    assert op_types(fuse(chain_of_gelus(20_000, opset), opset=20)) == ["Gelu"] * 20_000
