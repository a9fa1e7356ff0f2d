"""The public names and signatures.

Programs written against a release keep working: public_api.txt may gain lines, and parameters with
defaults, but may lose nothing.
"""

import types

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import ROOT
from tools import public_api, reference, stubs


def test_the_public_names_and_signatures_are_pinned(need):
    need("torch"), need("onnxscript")
    assert public_api.TARGET.read_text() == public_api.render(), "run `make generated`"


def test_every_activation_has_a_bound_a_reference_and_an_example():
    for mode in ca.ActivationMode:
        op = getattr(ca, mode)
        assert op._definition.max_ulp is not None
        assert mode in oracle.ROWS
        assert f">>> ca.{mode}(" in op.__doc__
    assert {*ca.ActivationMode} == {*oracle.ACTIVATIONS} - {"gelu_tanh"}


def test_a_star_import_brings_every_public_name_with_its_own_docstring():
    imported = {}
    exec("from cudnn_act import *", imported)
    del imported["__builtins__"]
    public = {
        name
        for name, value in vars(ca).items()
        if not name.startswith("_") and not isinstance(value, types.ModuleType)
    }
    assert imported.keys() == public
    docstrings = [value.__doc__ for value in imported.values()]
    assert all(docstrings)
    assert len(set(docstrings)) == len(docstrings)  # an op without one would have its class's


def test_the_stubs_and_the_reference_are_fresh(need):
    need("ruff")
    assert stubs.TARGET.read_text() == stubs.render(), "run `make generated`"
    assert reference.render() in (ROOT / "docs" / "ops.md").read_text(), "run `make generated`"


def test_an_editor_shows_each_ops_parameters_and_summary(need):
    jedi = need("jedi")
    project, environment = jedi.Project(ROOT), jedi.InterpreterEnvironment()

    def typed(text):
        source = f"import cudnn_act as ca\n{text}"
        return jedi.Script(source, project=project, environment=environment)

    for name in ca.ops.__all__:
        op = getattr(ca, name)
        own = list(op._definition.signature.parameters)
        for method, first in {"": [], ".backward": ["dy"], ".bind": [], ".explain": []}.items():
            (shown,) = typed(f"ca.{name}{method}(").get_signatures()
            assert [each.name for each in shown.params] == [*first, *own, "options"]
        (shown,) = typed(f"ca.{name}").help()
        assert shown.docstring(raw=True) == op.__doc__.partition("\n")[0]
