"""Cutting a ``forward`` in two, after its last call into the trunk.

Dynamo cannot resume after a graph break in a loop. So it either traces every block of a loop, or
gives up the whole function, with the head and the loss. The cut is made in the bytecode, which
needs no source file. Names only decide where the cut is, so a wrong guess changes no result.

Each branch may have a cut of its own. So may each method through which the ``forward`` reaches the
trunk, such as a parent class's ``forward``.
"""

from __future__ import annotations

import bisect
import copy
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from cudnn_act.arrays.torch_internals import PRIVATE, is_marked_for_dynamo
from cudnn_act.torch.optimizing.decorators import Function, layers, replaced, with_code

_LOADS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_ENDS_PATH = "RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD"


class Trunk(NamedTuple):
    """The trunk from one module down, as that module's code can name it."""

    #: The attribute names of the trunk's modules.
    names: frozenset[str]
    classes: frozenset[type]
    #: The attribute names of their other children with weights, one of which may be the head.
    layers: frozenset[str]

    @classmethod
    def below(cls, module: nn.Module, trunk: set[nn.Module]) -> Trunk:
        found = {path: each for path, each in module.named_modules() if each in trunk}
        names = (path.rpartition(".")[2] for path in found)
        children = (pair for each in found.values() for pair in each.named_children())
        others = (
            name
            for name, child in children
            if child not in trunk and next(child.parameters(), None) is not None
        )
        return cls(frozenset(names), frozenset(map(type, found.values())), frozenset(others))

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
                for method in self.methods(each.argval):
                    self.names_in(dis.get_instructions(inspect.unwrap(method)), seen)
        return seen

    def methods(self, name: str) -> Iterator[Function]:
        for base in {base for cls in self.classes for base in cls.__mro__}:
            if isinstance(method := vars(base).get(name), types.FunctionType):
                yield method


class Tail(NamedTuple):
    #: The position of its first instruction, among those that ``_instructions`` gives.
    start: int
    #: The attributes that it reads, which include the submodules that it calls.
    attributes: frozenset[str]
    variables: frozenset[str]


class Plan(NamedTuple):
    """How to cut one function."""

    tails: list[Tail]
    #: The positions at which it loads a method that is cut too.
    loads: list[int]
    methods: set[Function]


def find(function: Function, trunk: Trunk, callers: tuple[Function, ...] = ()) -> Plan | None:
    """The tails of a ``forward``, or of a method that ``callers`` lead to, if there are any.

    A tail in a branch or in such a method needs a layer with weights. Others are only bookkeeping.
    """
    if (
        not inspect.isfunction(function)
        or inspect.isgeneratorfunction(function)
        or not function.__code__.co_argcount
        or function in callers
    ):
        return None
    code = _rewritten(function.__code__, lambda instructions, fields: None)
    instructions, successors = _instructions(code), _successors(code)
    pairs = enumerate(itertools.pairwise(instructions))
    uses = [i for i, pair in pairs if trunk.names_in(pair, set()) & trunk.names]
    if not uses:
        return None

    statements, plan = _statements(code), Plan([], [], set())
    free = [i for i in statements if _reached(successors, i).isdisjoint(uses)]
    last = next((i for i in free if i > uses[-1] and not statements[i]), None)
    for start in {last, *(next((i for i in free if i > use), None) for use in uses)} - {None}:
        assert start is not None
        after = [instructions[i] for i in sorted(_reached(successors, start))]
        tail = _tail(start, instructions[:start], after, trunk)
        if tail and (tail.attributes & trunk.layers or (start == last and not callers)):
            plan.tails.append(tail)

    for use in uses:
        if instructions[use].opname in _LOADS_ATTRIBUTE:
            methods = {
                each
                for each in trunk.methods(instructions[use].argval)
                if not is_marked_for_dynamo(each)
                and find(layers(each)[-1], trunk, (*callers, function))
            }
            plan.loads.extend([use] * bool(methods))
            plan.methods.update(methods)
    return plan if plan.tails or plan.loads else None


def _tail(
    start: int, before: list[dis.Instruction], after: list[dis.Instruction], trunk: Trunk
) -> Tail | None:
    """The tail that has the instructions ``after``, if it has a call and may be cut off."""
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


def _successors(code: types.CodeType) -> list[list[int]]:
    """For each instruction, the positions of those that may run next."""
    offsets = [each.offset for each in _instructions(code)]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    found = []
    for each in _instructions(code):
        targets = [e.target for e in handlers if e.start <= each.offset < e.end]
        targets += [each.argval] * (each.opcode in dis.hasjrel)
        targets += [each.offset + 1] * (not each.opname.startswith(_ENDS_PATH))
        found.append([bisect.bisect_left(offsets, x) for x in targets if x <= offsets[-1]])
    return found


def _reached(successors: list[list[int]], start: int) -> set[int]:
    found, waiting = set(), [start]
    while waiting:
        if (position := waiting.pop()) not in found:
            found.add(position)
            waiting += successors[position]
    return found


def _statements(code: types.CodeType) -> dict[int, bool]:
    """Each position outside a ``try`` where the stack is empty, and whether it is in a branch."""
    tries = [(e.start - 1, e.end) for e in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
    depths, branches = {0: 0}, []
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        if (depth := depths.get(each.offset)) is None:  # only an exception leads here
            continue
        if each.opcode in dis.hasjrel:
            depths[each.argval] = depth + dis.stack_effect(each.opcode, each.arg, jump=True)
            branches.append((min(each.offset, each.argval), max(following.offset, each.argval)))
        if not each.opname.startswith(_ENDS_PATH):
            depths[following.offset] = depth + dis.stack_effect(each.opcode, each.arg, jump=False)
    return {
        position: any(a < each.offset < b for a, b in branches)
        for position, each in enumerate(_instructions(code))
        if depths.get(each.offset) == 0 and not any(a < each.offset < b for a, b in tries)
    }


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


def cut(
    function: Function,
    trunk: Trunk,
    wrap: Callable[[Function, frozenset[str]], Function],
    callers: tuple[Function, ...] = (),
) -> Function:
    """A function that does what ``function`` does, but calls ``wrap(f, names)`` for a tail ``f``.

    ``names`` has the children that ``f`` may call.
    """
    inner = layers(function)[-1]
    if not (plan := find(inner, trunk, callers)):
        return function
    tools = PRIVATE.bytecode
    methods = {each: cut(each, trunk, wrap, (*callers, inner)) for each in plan.methods}

    def edit(instructions: list[Any], fields: dict[str, Any]) -> None:
        new = {i: _load_of_cut_method(instructions[i], methods) for i in plan.loads}
        for tail in plan.tails:
            runner = _runner(inner, tail, functools.partial(wrap_tail, tail))
            new[tail.start] = [
                tools.create_instruction("LOAD_CONST", argval=runner),
                *tools.create_call_function(0, True),
                tools.create_instruction("RETURN_VALUE"),
                copy.copy(instructions[tail.start]),
            ]
        for i in sorted(new, reverse=True):
            instructions[i : i + 1] = tools.overwrite_instruction(instructions[i], new[i])

    def wrap_tail(tail: Tail, rest: Function) -> Function:
        return wrap(rest, tail.attributes - trunk.names)

    return replaced(function, inner, with_code(inner, _rewritten(inner.__code__, edit)))


def _load_of_cut_method(load: Any, methods: dict[Function, Function]) -> list[Any]:
    """Instructions in place of one that loads an attribute. They exchange these methods."""
    tools, name = PRIVATE.bytecode, load.argval

    def stand_in(owner: object) -> object:
        value = getattr(owner, name)
        if isinstance(value, types.FunctionType):
            value = methods.get(value, value)
        elif isinstance(value, types.MethodType) and value.__func__ in methods:
            value = types.MethodType(methods[value.__func__], value.__self__)
        return types.SimpleNamespace(**{name: value})

    is_super = load.opname == "LOAD_SUPER_ATTR"  # which has `super` and its arguments on the stack
    return [
        *(tools.create_call_function(2, True) if is_super else []),
        tools.create_instruction("LOAD_CONST", argval=stand_in),
        tools.create_instruction("SWAP", arg=2),
        *tools.create_call_function(1, True),
        tools.create_instruction("LOAD_ATTR", arg=load.arg % 2, argval=name)
        if is_super
        else copy.copy(load),
    ]


def _runner(function: Function, tail: Tail, wrap: Callable[[Function], Function]) -> Function:
    """What ``function`` calls at the cut. That in turn calls ``wrap(f)`` for the tail ``f``.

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

    return run_tail


def _rewritten(
    code: types.CodeType, edit: Callable[[list[Any], dict[str, Any]], None]
) -> types.CodeType:
    """New code, after ``edit`` has changed the list of instructions and the code's fields."""
    result: types.CodeType = PRIVATE.bytecode.transform_code_object(code, edit)[0]
    return result
