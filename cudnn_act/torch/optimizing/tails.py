"""Cutting a ``forward`` in two, after its last call into the trunk.

Dynamo cannot resume after a graph break in a loop. So it either traces every block of a loop, or
gives up the whole function, with the head and the loss. The cut is made in the bytecode, which
needs no source file. Names only decide where the cut is, so a wrong guess changes no result.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from cudnn_act.arrays.torch_internals import PRIVATE
from cudnn_act.torch.optimizing.decorators import Function, with_code

_LOADS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_ENDS_PATH = "RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"


class Trunk(NamedTuple):
    """The trunk from one module down, as that module's code can name it."""

    #: The attribute names of the trunk's modules.
    names: frozenset[str]
    classes: frozenset[type]

    @classmethod
    def below(cls, module: nn.Module, trunk: set[nn.Module]) -> Trunk:
        found = {path: each for path, each in module.named_modules() if each in trunk}
        names = (path.rpartition(".")[2] for path in found)
        return cls(frozenset(names), frozenset(map(type, found.values())))

    def names_in(self, instructions: Iterable[dis.Instruction], seen: set[str]) -> set[str]:
        """Add to ``seen`` the attributes that are read, in the trunk's methods too, and return it.

        Of ``self.model.config`` only ``config`` counts, because ``model`` itself is not used.
        """
        for each, following in itertools.pairwise(instructions):
            if isinstance(each.argval, types.CodeType):
                self.names_in(dis.get_instructions(each.argval), seen)
            is_last = each.opname in _LOADS_ATTRIBUTE and following.opname not in _LOADS_ATTRIBUTE
            if is_last and each.argval not in seen:
                seen.add(each.argval)
                for method in self._methods(each.argval):
                    self.names_in(dis.get_instructions(method), seen)
        return seen

    def _methods(self, name: str) -> Iterator[Function]:
        for base in {base for cls in self.classes for base in cls.__mro__}:
            if isinstance(method := vars(base).get(name), types.FunctionType):
                yield inspect.unwrap(method)


class Tail(NamedTuple):
    #: The position of its first instruction, among those that ``_instructions`` gives.
    start: int
    #: The attributes that it reads, which include the submodules that it calls.
    attributes: frozenset[str]
    variables: frozenset[str]


def find(function: Function, trunk: Trunk) -> Tail | None:
    """The statements after the last one that uses the trunk, if there are any with a call."""
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
        return None
    code = _rewritten(function.__code__, lambda instructions, fields: None)
    instructions = _instructions(code)
    pairs = enumerate(itertools.pairwise(instructions))
    uses = [i for i, pair in pairs if trunk.names_in(pair, set()) & trunk.names]
    starts = (i for i in _statements(code) if uses and i > uses[-1])
    start = next(starts, len(instructions))
    before, after = instructions[:start], instructions[start:]
    has_call = any(each.opname.startswith("CALL") for each in after)
    reads_all_variables = any(each.argval == "locals" for each in after)
    if not has_call or reads_all_variables or _shares_a_variable(before, after):
        return None
    named = (each.argval for each in after if each.opcode in dis.haslocal + dis.hasfree)
    variables = (name for each in named for name in (each if isinstance(each, tuple) else [each]))
    return Tail(start, frozenset(trunk.names_in(after, set())), frozenset(variables))


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Without the prefixes of large arguments, which Dynamo's list of instructions lacks too."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _statements(code: types.CodeType) -> Iterator[int]:
    """The positions where the stack is empty, and that are in no loop, branch or ``try``."""
    depths, spans = {0: 0}, [(e.start - 1, e.end) for e in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
    instructions = list(dis.get_instructions(code))
    for each, following in itertools.pairwise(instructions):
        if (depth := depths.get(each.offset)) is None:  # only an exception leads here
            continue
        if each.opcode in dis.hasjrel:
            depths[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
            spans.append((min(each.offset, each.argval), max(following.offset, each.argval)))
        if not each.opname.startswith(_ENDS_PATH):
            depths[following.offset] = depth + dis.stack_effect(each.opcode, each.arg, jump=False)
    for position, each in enumerate(_instructions(code)):
        if depths.get(each.offset) == 0 and not any(a < each.offset < b for a, b in spans):
            yield position


def _shares_a_variable(before: list[dis.Instruction], after: list[dis.Instruction]) -> bool:
    """Whether a closure from before the cut has a variable that may be assigned after the cut.

    The tail gets the values of the variables, so the two would no longer see each other's changes.
    """
    closures = [each.argval for each in before if isinstance(each.argval, types.CodeType)]
    shared = {name for code in closures for name in code.co_freevars}
    return bool(
        shared & {*_assigned(after), *(n for c in closures for n in _assigned(_instructions(c)))}
    )


def _assigned(instructions: list[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if each.opname in ("STORE_DEREF", "DELETE_DEREF"):
            yield each.argval
        elif isinstance(each.argval, types.CodeType):
            yield from _assigned(_instructions(each.argval))


def cut(function: Function, tail: Tail, wrap: Callable[[Function], Function]) -> Function:
    """A function that does what ``function`` does, but calls ``wrap(f)`` for its tail ``f``.

    The arguments of ``f`` are ``self`` and the tail's variables that have a value at the cut.
    """
    code, tools = function.__code__, PRIVATE.bytecode
    variables = dict.fromkeys(code.co_varnames + code.co_cellvars)
    needed = [name for i, name in enumerate(variables) if i == 0 or name in tail.variables]

    @functools.cache
    def tail_for(arguments: tuple[str, ...]) -> Function:
        def start_at_tail(instructions: list[Any], fields: dict[str, Any]) -> None:
            first = [each.opname for each in instructions].index("RESUME") + 1
            jump = tools.create_instruction("JUMP_FORWARD", target=instructions[tail.start])
            instructions.insert(first, jump)
            names = tuple(dict.fromkeys(arguments + code.co_varnames))
            fields.update(co_varnames=names, co_nlocals=len(names), co_argcount=len(arguments))
            fields.update(co_posonlyargcount=0, co_kwonlyargcount=0)
            fields["co_flags"] &= ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)

        rest = _rewritten(code, start_at_tail)
        return wrap(types.FunctionType(rest, function.__globals__, closure=function.__closure__))

    def run_tail() -> object:
        values = sys._getframe(1).f_locals
        arguments = tuple(name for name in needed if name in values)
        return tail_for(arguments)(*[values[name] for name in arguments])

    def return_at_tail(instructions: list[Any], fields: dict[str, Any]) -> None:
        call = [
            tools.create_instruction("LOAD_CONST", argval=run_tail),
            *tools.create_call_function(0, True),
            tools.create_instruction("RETURN_VALUE"),
        ]
        for each in instructions:
            if each.target is instructions[tail.start]:
                each.target = call[0]
        instructions[tail.start : tail.start] = call

    return with_code(function, _rewritten(code, return_at_tail))


def _rewritten(
    code: types.CodeType, edit: Callable[[list[Any], dict[str, Any]], None]
) -> types.CodeType:
    """New code, after ``edit`` has changed the list of instructions and the code's fields."""
    result: types.CodeType = PRIVATE.bytecode.transform_code_object(code, edit)[0]
    return result
