"""A habit from NumPy, torch or JAX gets an error that names what to write here."""

import math
import re

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.formula import advice
from testkit.helpers import normal

X = normal((3, 4), "f8")
ALIKE = {name: f"ca.{name}" for name in ("exp", "tanh", "sqrt", "log1p", "floor")}
REDUCTIONS = {name: f"ca.reduce_{name}" for name in ("sum", "mean", "max", "min")}
REDUCTIONS |= {"amax": "ca.reduce_max", "var": "ca.reduce_mean", "std": "ca.sqrt"}


def advised(formula, *args, error=TypeError):
    """What the error says to write, up to its arguments."""
    with pytest.raises(error) as caught:
        ca.fuse(formula)(X, *args)
    found = re.search(r"; write (ca\.\w+|[^.]+)", str(caught.value))
    assert found, caught.value
    return found[1]


METHODS = {
    **ALIKE,
    **REDUCTIONS,
    **dict.fromkeys(("astype", "to", "float", "half", "bfloat16", "type_as"), "ca.cast"),
    **dict.fromkeys(("clip", "clamp", "clamp_"), "ca.clip"),
    **{"sigmoid": "ca.sigmoid", "softmax": "ca.softmax", "relu_": "ca.relu", "pow": "x ** y"},
    **{"detach": "ca.stop_gradient", "masked_fill": "ca.where", "arctan": "ca.atan"},
}


@pytest.mark.parametrize(("name", "want"), METHODS.items())
def test_a_method(name, want):
    assert advised(lambda x: getattr(2 * x, name)(), error=AttributeError) == want


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_a_librarys_function_however_it_is_reached(need, library):
    xp = need(library)
    for name, want in (ALIKE | REDUCTIONS | {"arcsin": "ca.asin"}).items():
        function = getattr(xp, name)
        assert (
            advised(eval(f"lambda x: 1 + xp.{name}(ca.relu(x) * 2)", {"xp": xp, "ca": ca})) == want
        )
        assert advised(lambda x, name: getattr(xp, name)(x), name) == want
        assert advised(lambda x, activation: activation(x), function) == want
    assert advised(lambda x: xp.where(x > 0, x, 0.0)) == "ca.where"
    assert advised(lambda x: xp.maximum(x, x)) == "ca.maximum"
    assert advised(lambda x: xp.clip(x, 0, 1)) == "ca.clip"
    assert advised(lambda x: xp.mean(x, axis=-1, keepdims=True)) == "ca.reduce_mean"
    assert advised(lambda x: xp.linalg.norm(x)) == "ca.sqrt"


def test_the_frameworks_activations(torch, jax):
    functional = torch.nn.functional
    assert advised(lambda x: functional.gelu(x)) == "ca.gelu"
    assert advised(lambda x: functional.softmax(x, dim=-1), error=AttributeError) == "ca.softmax"
    assert advised(lambda x: functional.layer_norm(x, [4])) == "ca.layer_norm"
    assert advised(lambda x: jax.nn.softmax(x)) == "ca.softmax"
    assert advised(lambda x: jax.nn.hard_swish(x)) == "ca.hardswish"


def test_pythons_own_functions():
    for name, want in ALIKE.items():
        assert advised(eval(f"lambda x: math.{name}(x)", {"math": math})) == want
    assert advised(lambda x: round(x)) == "ca.round"


def test_the_call_that_failed_is_named_and_no_other():
    def gelu(x):
        return np.sqrt(2.0) * np.maximum(
            np.exp(1.0),
            x,
        )

    assert advised(lambda x: ca.exp(gelu(x))) == "ca.maximum"
    assert advised(lambda x: ca.fuse(gelu)(x)) == "ca.maximum"
    with pytest.raises(TypeError, match="to another library's function"):
        ca.fuse(lambda x: np.cumsum(x))(X)
    with pytest.raises(TypeError, match=r"^unsupported operand"):
        ca.fuse(lambda x: ca.exp(x) @ x)(X)
    with pytest.raises(TypeError, match=r"^must be real number"):
        ca.fuse(lambda x: x * math.exp("one"))(X)


@pytest.mark.parametrize(("name", "want"), [*REDUCTIONS.items(), ("clamp", "ca.clip")])
def test_a_name_that_the_package_lacks(name, want):
    assert advised(lambda x: getattr(ca, name)(x), error=AttributeError) == want
    assert not hasattr(ca, name)
    assert name not in {*ca.__all__, *dir(ca)}


def test_a_name_without_a_spelling_gets_pythons_usual_error():
    with pytest.raises(AttributeError, match=r"^module 'cudnn_act' has no attribute 'matmul'$"):
        _ = ca.matmul


@pytest.mark.parametrize("op", [ca.reduce_mean, ca.softmax])
@pytest.mark.parametrize(
    ("keyword", "remedy"), [("keepdims", "without"), ("keepdim", "without"), ("dim", "with axis=")]
)
def test_a_keyword(op, keyword, remedy):
    for call in op, ca.fuse(lambda x: op(x, **{keyword: 1})):
        with pytest.raises(TypeError, match=rf"{keyword}=, call ca\.{op.__name__} {remedy}"):
            call(X, **{keyword: 1} if call is op else {})


def test_every_spelling_traces():
    names = {"ca": ca, "math": math, "axis": -1, "dtype": "float16", "min": 0, "max": 1}
    for text in advice._SPELLINGS:
        for spelled in (
            advice.spelling(text.split()[0]).removesuffix(" for two values").split(", or ")
        ):
            call = spelled + "(x)" * bool(re.fullmatch(r"ca\.\w+", spelled))
            formula = eval(f"lambda x, y, condition: {call}", names)
            assert ca.fuse(formula).explain(X, X, X > 0).bytes


@pytest.mark.parametrize("name", ["var", "std", "norm", "logsumexp", "log2", "log10", "exp2"])
def test_a_spelling_of_several_ops_has_the_same_value(torch, name):
    x, along = np.abs(X), () if name[-1].isdigit() else (-1,)
    ours = eval(f"lambda x: {advice.spelling(name)}", {"ca": ca, "math": math, "axis": -1})
    options = {"correction": 0} if name in ("var", "std") else {}
    options |= {"dim": -1, "keepdim": True} if along else {}
    np.testing.assert_allclose(ca.fuse(ours)(x), getattr(torch, name)(torch.tensor(x), **options))


def test_numpys_scalars_still_combine_with_traced_values():
    two = np.float32(2)
    np.testing.assert_array_equal(ca.fuse(lambda x: two * x - (two < x))(X), 2 * X - (X > 2))
