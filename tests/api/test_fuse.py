"""`@ca.fuse`: what can be written in it, what it costs, and what it refuses."""

import inspect
import math
import operator
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from cudnn_act.backends.cpu import backend as cpu
from cudnn_act.backends.cuda import backend as cuda_backend
from cudnn_act.backends.opencl import backend as opencl
from cudnn_act.formula.graph import MAX_NODES
from testkit import oracle
from testkit.helpers import assert_same_bits, block, normal, python

SHAPE = (2, 6, 5, 8)
X, SKIP, BIAS = normal(SHAPE), normal(SHAPE, seed=1), normal((6, 1, 1), seed=2)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, bias, skip: ca.gelu(x + bias),
        lambda x, bias, skip: ca.mish(x) + skip,
        lambda x, bias, skip: ca.relu(x + skip),
        lambda x, bias, skip: ca.selu(x + bias) + skip,
        lambda x, bias, skip: ca.hardswish(x + bias + skip),
        lambda x, bias, skip: ca.where(x > bias, x * ca.tanh(ca.softplus(x)), -skip / 3),
    ],
)
@pytest.mark.slow_on_opencl
def test_a_fused_function_gives_the_bits_of_its_steps(rig, formula):
    assert_same_bits(rig.run(ca.fuse(formula), X, BIAS, SKIP), formula(X, BIAS, SKIP))


@ca.fuse
def batch_norm(x, mean, variance, gamma, beta, activation, eps=1e-5, axis=1):
    scale = gamma / ca.sqrt(variance + eps)
    return activation(ca.scale_shift(x, scale, beta - mean * scale, axis))


@pytest.mark.parametrize("axis", [1, -1])
def test_a_batch_norm_folds_into_any_activation(rig, axis):
    mean, variance, gamma, beta = abs(normal((4, SHAPE[axis]), seed=3))
    m, v, g, b = (a.reshape(-1, *[1] * (3 - axis % 4)) for a in (mean, variance, gamma, beta))
    want = oracle.value("silu", (X.astype("f8") - m) / np.sqrt(v.astype("f8") + 1e-5) * g + b)
    got = rig.run(batch_norm, X, mean, variance, gamma, beta, ca.silu, axis=axis)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, "minimum", "maximum"]
LEAVES = st.sampled_from(["a", "b", "c", "k", 0.0, -0.0, 1.0, -2.5, 0.1, math.inf])
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(BINARY), inner, inner),
        st.tuples(st.sampled_from([operator.neg, abs, "sqrt", "floor"]), inner),
        st.tuples(st.sampled_from([operator.lt, operator.ge, operator.ne]), *[inner] * 4),
    ),
    max_leaves=12,
)


def interpret(tree, library, names, number):
    if not isinstance(tree, tuple):
        return names[tree] if isinstance(tree, str) else number(tree)
    function, *args = tree[0], *(interpret(each, library, names, number) for each in tree[1:])
    if len(args) == 4:
        return library.where(function(*args[:2]), *args[2:])
    if function in ("minimum", "maximum") and library is np:  # NumPy orders -0 and 0 as it likes
        a, b = args
        return np.where((a < b if function == "minimum" else a > b) | (a != a), a, b)
    return (getattr(library, function) if isinstance(function, str) else function)(*args)


def check_expression(rig, tree):
    a, b, c = oracle.sample(np.float32, 64).reshape(-1, 1), normal(9, seed=1), normal((), seed=2)

    @ca.fuse
    def fused(a, b, c, k):
        one = k / k  # makes each literal a traced value, so that Python does not fold it in float64
        value = interpret(tree, ca, {"a": a, "b": b, "c": c, "k": k}, lambda n: one * n)
        return ca.where(a < b, value, value)

    with np.errstate(all="ignore"):
        want = interpret(tree, np, {"a": a, "b": b, "c": c, "k": np.float32(0.3)}, np.float32)
    assert_same_bits(rig.run(fused, a, b, c, 0.3), np.broadcast_to(want, (len(a), 9)))


@pytest.mark.slow_on_opencl
def test_random_expressions_are_numpys_in_float32(rig):
    examples = settings(max_examples=150 if rig.backend == "cpu" else 8)
    examples(given(TREES)(lambda tree: check_expression(rig, tree)))()


def test_a_literal_integer_power_multiplies():
    x = normal(99)
    assert_same_bits(ca.fuse(lambda x: x**2)(x), x * x)
    assert_same_bits(ca.fuse(lambda x: x**-1)(x), 1 / x)
    np.testing.assert_allclose(ca.fuse(lambda x: x**7)(x), x.astype("f8") ** 7, rtol=1e-6)
    assert "pow" not in ca.fuse(lambda x: x**7).explain(x).source
    np.testing.assert_allclose(ca.fuse(lambda x, n: 2**x * n**x)(x, 3), 6.0**x, rtol=2e-6)


def test_power_and_exp_scale_and_shift_first(rig):
    x = abs(normal(50))
    base = (2 * x.astype("f8") + 0.5).astype("f4").astype("f8")
    for exponent in (1, 2, 0.5, -1.5, 0):
        np.testing.assert_allclose(
            rig.run(ca.power, x, exponent, 2, 0.5), base**exponent, rtol=2e-6
        )
    np.testing.assert_allclose(rig.run(ca.exp, x, 2, 0.5), np.exp(base), rtol=2e-7)


def test_conditions_combine_and_count_as_zero_or_one(rig):
    x, mask = normal(40), normal(40, seed=1) > 0

    def formula(mask, x, where=ca.where):
        return where(~mask & (x > 0) | (mask ^ (x <= -1)), x, 5.0) * (x != 0)

    np.testing.assert_array_equal(
        rig.run(ca.fuse(formula), mask, x), formula(mask, x, np.where), strict=True
    )


def test_each_argument_is_an_array_or_a_number_by_the_call():
    axpy = ca.fuse(lambda a, x, *, y=1.0: a * x + y)
    x = np.float16([1, 2])
    np.testing.assert_array_equal(axpy(2, x), np.float16([3, 5]), strict=True)
    np.testing.assert_array_equal(axpy(x, np.float64(2), y=x), np.float16([3, 6]), strict=True)
    np.testing.assert_array_equal(axpy([1, 2], x), [2.0, 5.0], strict=True)
    assert axpy(2, 3) == 7


def test_strings_bools_none_and_counts_select_a_variant():
    @ca.fuse
    def stack(x, kind="relu", negate=False, bias=None, depth=1):
        for _ in range(depth):
            x = getattr(ca, kind)(x + (1 if bias is None else bias))
        return -x if negate else x

    x = np.array([-3.0, 1.0])
    assert stack(x).tolist() == [0, 2]
    assert stack(x, "abs", True).tolist() == [-2, -2]
    assert stack(x, bias=0.5, depth=3).tolist() == [1, 2.5]


def test_the_sign_of_a_zero_argument_counts():
    divide = ca.fuse(lambda x, k: x / k)
    assert [divide(np.ones(1), k)[0] for k in (0.0, -0.0)] == [np.inf, -np.inf]


def test_inner_ops_validate_their_parameters_at_every_call():
    shifted = ca.fuse(lambda x, a: ca.celu(x, a - 1))
    assert shifted(np.ones(1), 3.0) == 1
    with pytest.raises(ValueError, match="celu: alpha must be finite and not 0, got 0"):
        shifted(np.ones(1), 1.0)


def test_new_numbers_and_sizes_compile_nothing(rig):
    fused = ca.fuse(lambda x, w, alpha: ca.celu(ca.scale_shift(x, w), alpha) * 1.25)

    def compiled():
        kernels = {"cpu": cpu.compiled, "cuda": cuda_backend.loaded, "opencl": opencl.built}
        return kernels[rig.backend].cache_info().misses

    sources, counts, before = set(), set(), compiled()
    for alpha, shape in enumerate([(2, 8, 8, 8), (3, 5, 7, 7), (1, 6, 9, 2), (4, 2, 30, 30)], 1):
        arrays = normal(shape), normal(shape[1])
        rig.run(fused, *arrays, alpha)
        sources.add(fused.explain(*arrays, alpha, backend=rig.backend).source)
        counts.add(compiled())
    assert (len(sources), counts) == (1, {before + 1})


def test_a_call_on_the_host_allocates_its_output_and_nothing_else():
    x, w = normal((8, 16, 64, 64)), normal(16)
    out = block(x, w, w, x[..., ::-1])
    for options, expected in (({}, x.nbytes), ({"out": out}, 0)):
        tracemalloc.start()
        block(x, w, w, x[..., ::-1], **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert expected <= peak < expected + 50_000


def test_a_call_on_a_gpu_allocates_its_output_and_nothing_else(cuda):
    x, w = cuda.put(normal((2, 16, 8, 8))), cuda.put(normal(16))
    sizes, allocator = [], cuda.cupy.cuda.get_allocator()
    with cuda.cupy.cuda.using_allocator(lambda size: sizes.append(size) or allocator(size)):
        block(x, w, w, x, out=block(x, w, w, x))
    assert sizes == [x.nbytes]


CAPTURED = np.ones(3)


@pytest.mark.parametrize(
    ("formula", "remedy"),
    [
        (lambda x: x if x > 0 else 0, r"ca\.where"),
        (lambda x: max(x, 0), r"ca\.maximum"),
        (lambda x: x + CAPTURED, "make it a parameter"),
        (lambda x: CAPTURED * x, "make it a parameter"),
        (lambda x: ca.prelu(x, CAPTURED), "make it a parameter"),
        (lambda x: CAPTURED, "make it a parameter"),
        (lambda x: math.exp(x), r"ca\.exp"),
        (lambda x: np.asarray(x), r"ca\.exp"),
        (lambda x: x[:2], "slice the array"),
        (lambda x: (x, (x, x)), "one value"),
        (lambda x: (), "one value"),
        (lambda x: None, "one value"),
        (lambda x: ca.where(x, 1, 2), "comparison"),
        (lambda x: ca.elu(x, alpha=x), "must be a number"),
        (lambda x: ca.relu(x, out=x), "outer call"),
        (lambda x: ca.relu.backward(x, x), "fused function's backward"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(formula, remedy):
    with pytest.raises(TypeError, match=remedy):
        ca.fuse(formula)(np.ones(3))


@pytest.mark.parametrize(
    "formula", [lambda x, out: x, lambda stream: 0, lambda backend: 0, lambda wrt: 0, lambda *xs: 0]
)
def test_reserved_and_variadic_parameters_are_refused(formula):
    with pytest.raises(TypeError, match=r"rename it|name each"):
        ca.fuse(formula)


def test_a_traced_value_has_no_array_attributes():
    with pytest.raises(AttributeError, match=r"no \.shape.*pass it as an argument"):
        ca.fuse(lambda x: x / x.shape[0])(np.ones(3))


def test_a_value_that_outlives_its_trace_is_refused():
    kept = []
    ca.fuse(lambda x: kept.append(x) or x)(np.ones(1))
    with pytest.raises(TypeError, match="after its @fuse function returned"):
        ca.relu(kept[0])
    with pytest.raises(TypeError, match="another @fuse call"):
        ca.fuse(lambda x: x + kept[0])(np.ones(1))


def test_shapes_that_do_not_broadcast_are_shown_by_name():
    with pytest.raises(ValueError, match=r"gate \(2, 3\), up \(4,\).*reshape"):
        ca.glu(np.ones((2, 3)), np.ones(4))


def test_an_expression_past_the_limit_is_refused_before_it_is_built():
    steps = []

    @ca.fuse
    def endless(x):
        while True:
            steps.append(x := ca.gelu(x))

    with pytest.raises(ValueError, match=f"more than {MAX_NODES} primitive"):
        endless(np.ones(1))
    assert len(steps) < MAX_NODES


def test_too_many_arrays_are_refused():
    def total(*arrays):
        return sum(arrays)

    names = [inspect.Parameter(f"a{n}", inspect.Parameter.POSITIONAL_ONLY) for n in range(65)]
    total.__signature__ = inspect.Signature(names[:64])
    assert ca.fuse(total)(*[np.ones(3)] * 64).tolist() == [64] * 3
    total.__signature__ = inspect.Signature(names)
    with pytest.raises(ValueError, match="at most 64"):
        ca.fuse(total)(*[np.ones(3)] * 65)


def test_a_long_chain_needs_no_recursion(rig):
    @ca.fuse
    def chain(x):
        for _ in range(1100):
            x = x + 1
        return x

    assert rig.run(chain, np.zeros(70, "f4")).tolist() == [1100] * 70
    assert chain.backward(np.ones(1), np.ones(1)) == 1


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_names_never_reach_generated_source(backend):
    def formula(hostile_name, größe):
        return hostile_name * größe

    formula.__name__ = '*/ hostile"\n#error'
    source = ca.fuse(formula).explain(np.ones(3), 2.0, backend=backend).source
    assert "hostile" not in source
    assert source.isascii()


def test_ops_pickle():
    assert pickle.loads(pickle.dumps(ca.celu)) is ca.celu
    assert pickle.loads(pickle.dumps(ca.sin)) is ca.sin
    assert pickle.loads(pickle.dumps(block)) is block
    python("""
        import pickle, cudnn_act as ca
        @ca.fuse
        def twice(x): return 2 * x
        assert pickle.loads(pickle.dumps(twice))([4])[0] == 8
    """)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_another_librarys_function_in_a_formula_names_the_cause(need, library):
    exp = need(library).exp
    with pytest.raises(TypeError, match=r"such as ca\.exp in place of np\.exp"):
        ca.fuse(lambda x: exp(x))(np.ones(2))
