"""The error bounds, on the CPU. test_same_bits.py carries them over to the other devices."""

import json

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import ROOT, normal, op_named

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NaN inputs, in NumPy

SWEPT = json.loads((ROOT / "docs" / "accuracy.json").read_text())
ORACLE_NOISE = 1e-6
each_activation = pytest.mark.parametrize("name", oracle.ACTIVATIONS)
each_swept = pytest.mark.parametrize("name", oracle.ACTIVATIONS + oracle.MATHS)


def assert_within(bound, got, want, x):
    errors = oracle.ulps(got, want)
    assert errors.max() <= bound, f"{errors.max()} ULP at {x[errors.argmax()]!r}"


@each_activation
@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
def test_every_16_bit_value_is_within_one_ulp(name, dtype):
    (op, rest), x = op_named(name), oracle.every_value(dtype)
    assert_within(1, op(x, *rest), oracle.value(name, x), x)
    longer = ca.fuse(lambda x: -op(x, *rest))  # its result is not rounded straight away
    assert_within(1, longer(x), -oracle.value(name, x), x)


@each_swept
def test_float32_is_within_the_declared_bound_and_that_within_four(name):
    op, rest = op_named(name)
    worst = np.float32([row["input"] for row in SWEPT.values()])
    x = np.concatenate([worst, oracle.sample(np.float32, 1 << 19)])
    assert op._definition.max_ulp <= 4
    assert_within(op._definition.max_ulp + ORACLE_NOISE, op(x, *rest), oracle.value(name, x), x)


@each_swept
def test_the_published_worst_case_is_what_the_code_gives(name):
    assert name in SWEPT, f"run `make accuracy NAMES={name}`"
    (op, rest), x = op_named(name), np.float32([SWEPT[name]["input"]])
    error = oracle.ulps(op(x, *rest), oracle.value(name, x))[0]
    assert error == pytest.approx(SWEPT[name]["float32"], abs=1e-5), "run `make accuracy`"


@each_activation
def test_float64_is_within_eight_ulp(name):
    (op, rest), x = op_named(name), oracle.sample(np.float64, 1200)
    got, finite = op(x, *rest), np.isfinite(x)
    np.testing.assert_allclose(got[~finite], oracle.value(name, x[~finite]), rtol=1e-15)
    with mp.workdps(40):
        for point, result in zip(x[finite].tolist(), got[finite].tolist(), strict=True):
            want = oracle.exact(name, point)
            unit = np.spacing(min(abs(float(want)), 1e308))
            assert result == float(want) or abs(result - want) <= 8 * mp.mpf(unit), point


@each_activation
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_a_derivative_is_within_its_bounds(name, dtype):
    (op, rest), x = op_named(name), oracle.sample(dtype)
    got, want = op.backward(np.ones_like(x), x, *rest).astype(np.float64), oracle.slope(name, x)
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want))
    want = np.where(np.isinf(want.astype(dtype)), np.inf, want)  # relu2's slope can overflow
    error, size = np.nan_to_num(np.abs(got - want)), np.nan_to_num(np.abs(want))
    assert (error <= 8 * float(ml_dtypes.finfo(dtype).eps) * np.maximum(1, size)).all()
    if dtype == np.float32:
        tail = (np.abs(x) > 4) & (size >= np.finfo(dtype).smallest_normal)
        assert (error[tail] <= 1e-5 * size[tail]).all()


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("abs", "sign", "floor", "ceil", "round", "sqrt")},
    **{name: getattr(np, name) for name in ("reciprocal", "exp", "expm1", "log", "log1p")},
    **{name: getattr(np, name) for name in oracle.MATHS},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
}
EXACT = ("abs", "sign", "floor", "ceil", "round")


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_a_maths_function_is_numpys(name, dtype):
    x = oracle.sample(dtype)
    bound = 0 if name in EXACT else 1 if dtype.itemsize == 2 else 4
    assert_within(bound, getattr(ca, name)(x), FUNCTIONS[name](x.astype(np.float64)), x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_maths_function_has_the_slope_of_its_values(name):
    x = np.array([1.3, 2.9, 17.2] if name == "acosh" else [0.13, 0.37, 0.81])
    step = 1e-6
    slope = (FUNCTIONS[name](x + step) - FUNCTIONS[name](x - step)) / (2 * step)
    np.testing.assert_allclose(getattr(ca, name).backward(np.full(3, 2.0), x), 2 * slope, rtol=1e-8)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arguments_next_to_a_multiple_of_half_pi_keep_their_digits(name, dtype):
    with mp.workdps(60):
        turns = [*range(1, 300), *range(83_300, 83_600), 10**6, 10**9]  # 2**17 lies among them
        x = np.array([float(n * mp.pi / 2) for n in turns], dtype)
        want = np.array([float(getattr(mp, name)(mp.mpf(v))) for v in x.tolist()])
    assert_within(4, getattr(ca, name)(x), want, x)


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_a_devices_own_maths_library_is_close(accelerator, name):
    x = oracle.sample(np.float32)
    got = accelerator.run(getattr(ca, name), x)
    assert_within(5, got, FUNCTIONS[name](x.astype(np.float64)), x)  # OpenCL's limit


POWER = ca.fuse(lambda x, y: x**y)


def test_a_general_power_is_within_four_ulp():
    rng = np.random.default_rng(0)
    x = np.concatenate([abs(oracle.sample(np.float32)), 1 + normal(1 << 16) / 64])
    y = (rng.uniform(-105, 90, x.size) / np.log(x.astype("f8"))).astype("f4")  # results of any size
    assert_within(4, POWER(x, y), x.astype("f8") ** y, x)
    y = np.rint(normal(x.size) * 4)
    assert_within(4, POWER(-x, y), (-x).astype("f8") ** y, x)


def test_a_power_has_the_special_cases_of_c(rig):
    edges = np.float32([0, 0.5, 1, 2, 3, 2**24 - 1, 2**24, 1e30, np.inf, np.nan])
    x, y = np.meshgrid(*[np.concatenate([edges, -edges])] * 2)
    got, want = rig.run(POWER, x, y), x.astype("f8") ** y
    assert_within(4, got.ravel(), want.ravel(), x.ravel())
    assert (np.signbit(got) == np.signbit(want))[want == want].all()


def _clamped_swiglu(gate, up):
    gate = np.minimum(gate, 7)
    return gate * special.expit(np.float32(1.702) * gate) * (np.clip(up, -7, 7) + 1)


def _xielu(x, alpha):
    below = alpha * (np.expm1(np.minimum(x, np.float32(-1e-6))) - x)
    return 0.5 * x + np.where(x > 0, alpha * x * x, below)


@pytest.mark.parametrize(
    ("op", "definition"),
    [
        (ca.clamped_swiglu, _clamped_swiglu),
        (ca.snake, lambda x, alpha: x + np.sin(alpha * x) ** 2 / (alpha + 1e-9)),
        (ca.fuse(lambda x, alpha: ca.xielu(x, alpha, alpha)), _xielu),
    ],
    ids=["clamped_swiglu", "snake", "xielu"],
)
def test_the_activations_of_two_arrays_and_their_gradients(rig, op, definition):
    x, other, step = 3 * normal((40, 8)), 2 * normal((40, 8), seed=1), 1e-7
    wide = x.astype("f8"), other.astype("f8")
    np.testing.assert_allclose(rig.run(op, x, other), definition(*wide), rtol=2e-5, atol=2e-5)
    names = tuple(op.__signature__.parameters)[:2]
    for got, (dx, dother) in zip(
        rig.run(op.backward, np.ones_like(x), x, other, wrt=names), np.eye(2) * step, strict=True
    ):
        rise = definition(wide[0] + dx, wide[1] + dother) - definition(
            wide[0] - dx, wide[1] - dother
        )
        np.testing.assert_allclose(got, rise / (2 * step), rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("op", "activation", "rest"),
    [
        (ca.glu, "sigmoid", ()),
        (ca.reglu, "relu", ()),
        (ca.swiglu, "silu", ()),
        (ca.geglu, "gelu", ()),
        (ca.geglu, "gelu_tanh", ("tanh",)),
    ],
)
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_a_gated_op_is_its_activation_times_up(op, activation, rest, dtype):
    gate, up, dy = (normal(4096, dtype, seed) for seed in range(3))
    want = oracle.value(activation, gate)
    bound = {2: 1, 4: 8, 8: 256}[dtype.itemsize]  # in float64 the oracle's own rounding leads
    assert_within(bound, op(gate, up, *rest), want * up.astype("f8"), gate)
    dgate, dup = op.backward(dy, gate, up, *rest, wrt=("gate", "up"))
    assert_within(bound, dup, want * dy.astype("f8"), gate)
    scale = dy.astype("f8") * up.astype("f8")
    error = np.abs(dgate.astype("f8") - scale * oracle.slope(activation, gate))
    assert (error <= 8 * float(ml_dtypes.finfo(dtype).eps) * np.maximum(np.abs(scale), 1)).all()


def _celu(x, alpha):
    return x if x > 0 else alpha * mp.expm1(x / alpha)


def elu_slope(x, alpha):
    return ca.elu.backward(np.ones_like(x), x, alpha)


#: The definition, and the size of the exponent, by which rounding it is magnified.
PARAMETRIC = {
    ca.elu: (lambda x, a: x if x > 0 else a * mp.expm1(x), lambda x, a: 0),
    elu_slope: (lambda x, a: 1 if x > 0 else a * mp.exp(x), lambda x, a: 0),
    ca.celu: (_celu, lambda x, a: max(x / a, 0) * (x < 0)),
    ca.swish: (lambda x, a: x / (1 + mp.exp(-a * x)), lambda x, a: max(-a * x, 0)),
    ca.softplus: (lambda x, b: mp.log1p(mp.exp(b * x)) / b, lambda x, b: max(-b * x, 0)),
}


@pytest.mark.parametrize("op", PARAMETRIC, ids=lambda op: op.__name__)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("parameter", [0.1, 0.5, 1.702, 7.0, 300.0, 1e-20, 1e20, 1e-26, 1e26])
def test_other_parameters_lose_only_what_rounding_the_exponent_costs(op, sign, parameter):
    definition, exponent = PARAMETRIC[op]
    a = float(np.float32(sign * parameter))
    steps = np.array(
        [1e-30, 1e-9, 1e-3, 0.4, 1, 3, 17, 60, 88.9, 100, 130, 160, 172, 175, 200, 1e6]
    )
    x = np.concatenate([s * steps * scale for s in (1, -1) for scale in (1, a, 1 / a)]).astype("f4")
    with mp.workdps(60):
        want = np.array([float(definition(mp.mpf(v), mp.mpf(a))) for v in x.tolist()])
    allowed = [4 + 2 * min(exponent(v, a), 200) for v in x.tolist()]
    errors = oracle.ulps(op(x, a), want)
    assert (errors <= allowed).all(), (x[errors > allowed], errors[errors > allowed])


@pytest.mark.parametrize(
    ("op", "parameters", "limits"),
    [
        (ca.leaky_relu, (0.0,), (0, np.inf)),
        (ca.hardsigmoid, (0.0, 0.25), (0.25, 0.25)),
        (ca.hardsigmoid, (-1.0,), (1, 0)),
        (ca.swish, (0.0,), (-np.inf, np.inf)),
        (ca.swish, (-1.0,), (-np.inf, 0)),
        (ca.elu, (0.0,), (0, np.inf)),
        (ca.celu, (-0.5,), (-np.inf, np.inf)),
        (ca.celu, (2.0**-140,), (-(2.0**-140), np.inf)),
        (ca.celu, (-(2.0**-140),), (-np.inf, np.inf)),
        (ca.swish, (2.0**-140,), (0, np.inf)),
        (ca.softplus, (2.0**127,), (0, np.inf)),
        (ca.softplus, (-2.0,), (-np.inf, 0)),
        (ca.softplus, (2.0**-140,), (0, np.inf)),
    ],
)
def test_infinities_give_the_limit_at_odd_parameters(op, parameters, limits):
    x = np.float32([-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(op(x, *parameters), [*limits, np.nan])


def test_snake_of_a_huge_or_infinite_number_is_that_number(rig):
    x = np.float32([[np.inf, -np.inf, 3e38, -3e38, np.inf, np.nan]])
    np.testing.assert_array_equal(rig.run(ca.snake, x, np.float32([1, 2, 4, 9, 0, 1])), x)
