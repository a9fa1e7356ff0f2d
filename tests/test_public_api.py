"""The public names and signatures.

Programs written against a release keep working: public_api.txt may gain lines, and parameters with
defaults, but may lose nothing.
"""

import enum
import importlib
import inspect
from pathlib import Path

import cudnn_act as ca
from tests import oracle
from tests.support import ROOT
from tools import reference, stubs

MODULES = ("cudnn_act", "cudnn_act.compat", "cudnn_act.onnx", "cudnn_act.torch")
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__cuda_stream__")


def bare_signature(function):
    signature = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    elif isinstance(value, type):
        own = [base for base in value.__mro__ if base.__module__.startswith("cudnn_act")]
        made_by_users = value not in (ca.Op, ca.Plan, ca.Explanation)
        constructor = next((b.__init__ for b in own if "__init__" in vars(b)), None)
        yield name + (bare_signature(constructor) if constructor and made_by_users else "")
        members = {key for base in own for key in (*vars(base), *inspect.get_annotations(base))}
        for key in sorted(key for key in members if key[0] != "_" or key in PROTOCOLS):
            member = getattr(value, key, None)
            yield f"{name}.{key}" + (bare_signature(member) if callable(member) else "")
    else:
        yield name + (bare_signature(value) if callable(value) else f" = {value!r}")


def public_api():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_and_signatures_are_pinned(need):
    need("torch"), need("onnxscript")
    assert list(public_api()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


def test_every_activation_has_a_bound_a_reference_and_an_example():
    for mode in ca.ActivationMode:
        op = getattr(ca, mode)
        assert op._definition.max_ulp is not None
        assert mode in oracle.EXACT
        assert f">>> ca.{mode}(" in op.__doc__
    assert {*ca.ActivationMode} == {*ca.ops.define.ACTIVATIONS}
    assert {*ca.ops.__all__} <= {*ca.__all__}
    assert all(getattr(ca, name).__doc__ for name in ca.__all__)


def test_the_stubs_and_the_reference_are_fresh(need):
    need("ruff")
    assert stubs.TARGET.read_text() == stubs.render(), "run `make generated`"
    assert reference.render() in (ROOT / "docs" / "ops.md").read_text(), "run `make generated`"
