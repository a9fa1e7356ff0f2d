"""Printing a program's instructions as LLVM's, for several independent vectors at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from cudnn_act.backends.cpu.vectors import Emitter, Vector
from cudnn_act.formula.primitives import SHORTCUTS, Kind
from cudnn_act.formula.program import Instruction, Program

#: A *chain* is a program's instructions for one vector. A polynomial's steps wait for each other,
#: so this many chains are interleaved to keep the processor busy.
CHAINS = 4
#: A program of about this many instructions runs as one chain. It has enough independent work of
#: its own, and several copies would take long to compile.
LONG_PROGRAM = 400
#: The most instructions that are reordered, and the cycles of those that take more than one.
_SCHEDULED = 100
_LATENCY = {"add": 3, "sub": 3, "mul": 3, "fma": 4, "div": 11, "quotient": 11, "reciprocal": 11}

_ARITHMETIC = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "quotient": "fdiv"},
    **{"iadd": "add", "isub": "sub", "iand": "and", "ior": "or", "shl": "shl", "shr": "lshr"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
    **{"and": "and", "or": "or"},
}
_INTRINSICS = {
    **{"fma": "fma", "abs": "fabs", "sqrt": "sqrt", "root": "sqrt"},
    **{"floor": "floor", "ceil": "ceil", "rint": "rint"},
}


def in_order(program: Program) -> Sequence[int]:
    """Each instruction as late as it can start, which interleaves independent polynomials.

    A long program stays in its own order: it would have too many values in flight.
    """
    positions = range(len(program.instructions))
    if len(positions) > _SCHEDULED:
        return positions
    to_go = [0 for _ in positions]
    for position in reversed(positions):
        op, _, args, _ = program.instructions[position]
        to_go[position] += _LATENCY.get(op, 1)
        for arg in args:
            to_go[arg] = max(to_go[arg], to_go[position])
    return sorted(positions, key=lambda position: -to_go[position])


class Evaluator(Emitter):
    """Emits whole programs, into a function that has the uniforms' address in ``%uniforms``."""

    def invariants(self, program: Program) -> dict[int, Vector]:
        """The constants and the uniforms, by their positions."""
        return {
            position: self._invariant(instruction)
            for position, instruction in enumerate(program.instructions)
            if instruction.op in ("const", "uniform")
        }

    def evaluate(
        self,
        program: Program,
        fixed: Mapping[int, Vector],
        chains: int,
        read: Callable[[int], list[Vector]],
    ) -> list[list[Vector]]:
        """Each output's vector in each chain. ``read`` gives those of an input."""
        values = {position: [vector] * chains for position, vector in fixed.items()}
        for position in in_order(program):
            op, _, args, attr = program.instructions[position]
            if position in fixed:
                continue
            if op == "input":
                values[position] = read(attr)
            elif op.startswith("library_"):
                needed, otherwise, *rest = (values[arg] for arg in args)
                function = op.removeprefix("library_")
                values[position] = self._if_needed(function, needed, otherwise, rest)
            else:
                results = [self.apply(op, [values[a][c] for a in args]) for c in range(chains)]
                values[position] = self._interleaved(results) if op == "fma" else results
        return [values[position] for position in program.outputs]

    def _interleaved(self, vectors: list[Vector]) -> list[Vector]:
        """Keep the chains interleaved, with an empty instruction that takes and gives them all.

        LLVM would run one chain's whole polynomial before the next one's, to save registers. The
        processor does not look far enough ahead to overlap them again.
        """
        if len(vectors) == 1 or not self._target.is_x86:
            return vectors
        types = "{" + ", ".join(vector.type for vector in vectors) + "}"
        constraints = ",".join(["=v"] * len(vectors) + [str(n) for n in range(len(vectors))])
        operands = ", ".join(map(str, vectors))
        tied = self.name(f'call {types} asm "", "{constraints}"({operands}) nounwind memory(none)')
        return [
            self.emit(self.real, f"extractvalue {types} {tied}, {n}") for n in range(len(vectors))
        ]

    def _call(self, function: str, args: Sequence[Vector]) -> Vector:
        return self.emit(self.real, f"call {args[0].type} {function}({', '.join(map(str, args))})")

    def _invariant(self, instruction: Instruction) -> Vector:
        if instruction.op == "const":
            bits = self.splat(self.bits, instruction.attr)
        else:
            at = self.name(f"getelementptr {self.bits}, ptr %uniforms, i64 {instruction.attr}")
            word = self.name(f"load {self.bits}, ptr {at}, align 1")
            bits = self.broadcast(self.bits, word)
        if instruction.kind is Kind.TRUTH:
            return self.binary("icmp ne", bits, 0)
        if instruction.kind is Kind.BITS:
            return bits
        if instruction.op == "const":
            return Vector(
                self.real, f"bitcast ({bits} to <{self.lanes} x {self.real}>)", self.lanes
            )
        return self.cast("bitcast", bits, self.real)

    def apply(self, op: str, args: Sequence[Vector]) -> Vector:
        first = args[0]
        if op in _ARITHMETIC:
            return self.binary(_ARITHMETIC[op], *args)
        if op in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[op]}.v{self.lanes}f{self.width}"
            self.declare(f"declare {first.type} {name}({', '.join(a.type for a in args)})")
            return self._call(name, args)
        if op in SHORTCUTS:
            return args[-1]
        if op in ("at_least", "at_most"):  # the pattern that becomes one max or min on x86
            beyond = self.binary("fcmp olt" if op == "at_least" else "fcmp ogt", *args)
            return self.select(beyond, args[1], first)
        if op in ("to_bits", "from_bits"):
            return self.cast("bitcast", first, self.bits if op == "to_bits" else self.real)
        if op == "reciprocal":
            return self.binary("fdiv", self.splat(self.real, "1.0"), first)
        if op == "select":
            return self.select(*args)
        if op == "not":
            return self.binary("xor", first, "true")
        assert op == "neg", op
        return self.emit(self.real, f"fneg {first}")

    def _if_needed(
        self, function: str, needed: list[Vector], otherwise: list[Vector], args: list[list[Vector]]
    ) -> list[Vector]:
        """Call the C library, off the main path, if any lane of any chain needs it."""
        add, n = self.lines.append, len(self.lines)
        any_lane = functools.reduce(functools.partial(self.binary, "or"), needed)
        mask = self.name(f"bitcast {any_lane} to i{self.lanes}")
        rare = self.name(f"icmp ne i{self.lanes} {mask}, 0")
        add(f"  br label %ask{n}\nask{n}:")
        add(f"  br i1 {rare}, label %slow{n}, label %join{n}, !prof !1")
        add(f"slow{n}:")
        slow = [
            self.select(condition, self._call(self._lane_by_lane(function, own), own), usual)
            for condition, usual, *own in zip(needed, otherwise, *args, strict=True)
        ]
        add(f"  br label %join{n}\njoin{n}:")
        return [
            self.emit(self.real, f"phi {a.type} [ {a.name}, %ask{n} ], [ {b.name}, %slow{n} ]")
            for a, b in zip(otherwise, slow, strict=True)
        ]

    def _lane_by_lane(self, op: str, args: Sequence[Vector]) -> str:
        """Define a vector function that calls the C library for each lane."""
        real, vector, count = self.real, args[0].type, range(len(args))
        scalar = f"@{op}f" if real == "float" else f"@{op}"
        lines = [f"declare {real} {scalar}({', '.join(real for _ in count)}) nounwind"]
        parameters = ", ".join(f"{vector} %x{n}" for n in count)
        lines.append(f"define internal {vector} @each.{op}({parameters}) #0 {{")
        result = "poison"
        for lane in range(self.lanes):
            lines += [f"  %x{n}.{lane} = extractelement {vector} %x{n}, i64 {lane}" for n in count]
            operands = ", ".join(f"{real} %x{n}.{lane}" for n in count)
            lines.append(f"  %y{lane} = call {real} {scalar}({operands})")
            lines.append(
                f"  %r{lane} = insertelement {vector} {result}, {real} %y{lane}, i64 {lane}"
            )
            result = f"%r{lane}"
        self.declare("\n".join([*lines, f"  ret {vector} {result}", "}"]))
        return f"@each.{op}"
