"""Write cudnn_act/ops/__init__.pyi, which shows type checkers and editors each op's signature.

A decorator cannot add keyword parameters to a function's type, so the stub spells them out.
"""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin

from cudnn_act import ops
from cudnn_act.formula.parameters import Domain

TARGET = Path(ops.__file__).with_suffix(".pyi")
HEAD = """\
# Written by tools/stubs.py.
# mypy: disable-error-code="override"
from typing import Any, Literal, SupportsFloat

from cudnn_act.op import Op
from cudnn_act.plan import Explanation, Plan

__all__ = {names}
"""
OPTIONS = "out: Any = None, stream: object = None, backend: str | None = None"
CLASS = """
class _{title}(Op):
    def __call__(self, {own}, *, {options}) -> Any: ...
    def backward(
        self, dy: Any, /, {own}, *, wrt: str | tuple[str, ...] | None = None, {options}
    ) -> Any: ...
    def bind(self, {own}, *, {options}) -> Plan: ...
    def explain(self, {own}, *, {options}) -> Explanation: ...
"""


def parameter(declared, annotation):
    if annotation is int:
        kind = "int"
    elif get_origin(annotation) is Literal:
        kind = f"Literal{list(get_args(annotation))}"
    else:
        is_number = any(isinstance(m, Domain) for m in getattr(annotation, "__metadata__", ()))
        kind = "SupportsFloat" if is_number else "Any"
    default = "..." if declared.default in (float("inf"), -float("inf")) else repr(declared.default)
    return f"{declared.name}: {kind}" + f" = {default}" * (declared.default is not declared.empty)


def render():
    parts = [HEAD.format(names=ops.__all__)]
    classes, members = {}, []
    for name in ops.__all__:
        definition = getattr(ops, name)._definition
        declared = definition.signature.parameters.values()
        own = ", ".join(map(parameter, declared, definition.annotations))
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
