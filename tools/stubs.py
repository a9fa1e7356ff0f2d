"""Write cudnn_act/ops/__init__.pyi, which shows type checkers and editors each op's signature.

A decorator cannot add keyword parameters to a function's type, so the stub spells out each
signature. A class that is generic over a ``ParamSpec`` would be shorter, but ``backward`` could not
add ``wrt`` to it, and jedi would show ``*args, **kwargs`` for every op.
"""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import get_args

from cudnn_act import ops
from cudnn_act.calls.builtin import Takes
from cudnn_act.ops.define import definition_of

TARGET = Path(ops.__file__).with_suffix(".pyi")
HEAD = """\
# Written by tools/stubs.py.
# mypy: disable-error-code="assignment, misc, override"
from collections.abc import Sequence
from typing import Any, Generic, Literal, SupportsFloat, TypedDict, TypeVar, Unpack

from cudnn_act.devices.base import StreamLike
from cudnn_act.op import Op
from cudnn_act.ops.modes import Mode
from cudnn_act.plan import Explanation, Plan

__all__ = {names}

_Result = TypeVar("_Result")

class _Options(TypedDict, total=False):
    out: object
    stream: StreamLike | None
    backend: str | None

class _BackwardOptions(_Options, total=False):
    wrt: str | tuple[str, ...] | None
"""
CLASS = """
class _Call{title}(Generic[_Result]):
    def __call__(self, {own}, **options: Unpack[_Options]) -> _Result: ...

class _Like{title}(_Call{title}[Any], Op):
    bind: _Call{title}[Plan]
    explain: _Call{title}[Explanation]
    def backward(self, dy: object, /, {own}, **options: Unpack[_BackwardOptions]) -> Any: ...
"""


def parameter(declared, takes, annotation):
    choices = f"Literal{list(get_args(annotation))}"
    kinds = {Takes.AXIS: "int", Takes.AXES: "int | Sequence[int] | None", Takes.FLAG: "bool"}
    kinds |= {Takes.NUMBER: "SupportsFloat", Takes.SHARE: "SupportsFloat", Takes.INTEGER: "int"}
    kind = (kinds | {Takes.CHOICE: choices}).get(takes, "object")
    default = "..." if declared.default in (float("inf"), -float("inf")) else repr(declared.default)
    return f"{declared.name}: {kind}" + f" = {default}" * (declared.default is not declared.empty)


def render():
    parts = [HEAD.format(names=ops.__all__)]
    parts += ["class ActivationMode(Mode):\n"]
    parts += [f'    {mode.name} = "{mode}"\n' for mode in ops.ActivationMode]
    classes, members = {}, []
    for name in ops.__all__:
        definition = definition_of(getattr(ops, name))
        declared = definition.signature.parameters.values()
        own = ", ".join(map(parameter, declared, definition.takes, definition.annotations))
        doc = inspect.getdoc(definition.formula).partition("\n")[0]
        title = classes.setdefault(own, name.title().replace("_", ""))
        members.append(f'{name}: _Like{title}\n"""{doc}"""\n')
    parts += [CLASS.format(title=title, own=own) for own, title in classes.items()]
    parts += members
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.run(
        command, input="".join(parts), capture_output=True, text=True, check=True
    ).stdout


if __name__ == "__main__":
    TARGET.write_text(render())
