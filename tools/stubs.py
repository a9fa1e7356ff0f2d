"""Write cudnn_act/ops/__init__.pyi, which shows type checkers and editors each op's signature.

A decorator cannot add keyword parameters to a function's type, so the stub spells them out.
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
# mypy: disable-error-code="override"
from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat

from cudnn_act.devices.base import StreamLike
from cudnn_act.op import Op
from cudnn_act.ops.modes import Mode
from cudnn_act.plan import Explanation, Plan

__all__ = {names}
"""
OPTIONS = "out: object = None, stream: StreamLike | None = None, backend: str | None = None"
CLASS = """
class _{title}(Op):
    def __call__(self, {own}, *, {options}) -> Any: ...
    def backward(
        self, dy: object, /, {own}, *, wrt: str | tuple[str, ...] | None = None, {options}
    ) -> Any: ...
    def bind(self, {own}, *, {options}) -> Plan: ...
    def explain(self, {own}, *, {options}) -> Explanation: ...
"""


def parameter(declared, takes, annotation):
    choices = f"Literal{list(get_args(annotation))}"
    kinds = {Takes.AXIS: "int", Takes.AXES: "int | Sequence[int] | None", Takes.FLAG: "bool"}
    kind = (kinds | {Takes.NUMBER: "SupportsFloat", Takes.CHOICE: choices}).get(takes, "object")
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
        title = classes.setdefault(own, f"Like{name.title().replace('_', '')}")
        members.append(f'{name}: _{title}\n"""{doc}"""\n')
    parts += [CLASS.format(title=title, own=own, options=OPTIONS) for own, title in classes.items()]
    parts += members
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.run(
        command, input="".join(parts), capture_output=True, text=True, check=True
    ).stdout


if __name__ == "__main__":
    TARGET.write_text(render())
