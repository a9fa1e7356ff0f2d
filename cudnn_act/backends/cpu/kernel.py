"""Printing a program as an LLVM loop over contiguous vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.vectors import STORED, Emitter, Vector
from cudnn_act.backends.interleaving import elements
from cudnn_act.formula.primitives import SHORTCUTS, Kind
from cudnn_act.formula.program import Instruction, Program
from cudnn_act.support.dtypes import DType

#: Every kernel's step divides this many elements.
MAX_STEP = 128
#: Bytes that inputs are prefetched ahead: worth 5 to 15% out of the cache, and free in it.
_AHEAD = 2048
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


class Signature(NamedTuple):
    """All that a kernel depends on. The program's last ``sums`` outputs add to float64 arrays."""

    program: Program
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    sums: int
    target: Target
    #: The inputs that are read through a table; see ``sliding_windows.py``.
    windowed: frozenset[int] = frozenset()
    #: The operands that have two elements at each index; see ``interleaving.py``.
    interleaved: frozenset[int] = frozenset()

    @property
    def lanes(self) -> int:
        return self.target.vector_bits // self.program.precision.width

    @property
    def chains(self) -> int:
        """Vectors per iteration. Polynomials are serial, so several must be in flight."""
        return 4 if len(self.program.instructions) < 400 else 1

    @property
    def by_words(self) -> bool:
        """Whether bfloat16 is loaded as 32-bit words, whose low and high halves go to two chains.

        That needs no shuffle. It permutes the elements, so every array has to be bfloat16.
        """
        every = {*self.inputs, *self.outputs} == {DType.BFLOAT16} and not self.interleaved
        return every and not self.sums and self.chains > 1 and self.program.precision.width == 32

    @property
    def load_width(self) -> int:
        return self.lanes * (2 if self.by_words else 1)

    @property
    def step(self) -> int:
        return self.lanes * self.chains


def print_kernel(signature: Signature) -> str:
    """``kernel(pointers, count, uniforms, streaming)``, for a multiple of the step.

    ``pointers`` has each operand's address, and then each input's table.
    """
    return _Printer(signature).module()


class Frame(NamedTuple):
    """The stack that a kernel needs for values that do not fit in registers, in bytes."""

    #: From the most values that are alive at once.
    likely: int
    #: If every value had a place of its own.
    most: int


def frame(signature: Signature, source: str) -> Frame:
    """``source`` is the printed kernel, which defines at most one value on each line."""
    program, vector = signature.program, signature.target.vector_bits // 8
    alive, peak, invariants = set(program.outputs), 0, 0
    for position in reversed(_schedule(program)):
        peak = max(peak, len(alive))
        alive.discard(position)
        alive.update(program.instructions[position].args)
        invariants += program.instructions[position].op in ("const", "uniform")
    return Frame((peak * signature.chains + invariants) * vector, source.count("\n") * 2 * vector)


def _schedule(program: Program) -> Sequence[int]:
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


class _Printer(Emitter):
    def __init__(self, signature: Signature) -> None:
        super().__init__(signature.target, signature.program.precision.width)
        self._signature = signature
        self._globals: dict[str, str] = {}

    def module(self) -> str:
        program, inputs, outputs, sums, target, windowed, _ = self._signature
        add, chains = self._lines.append, range(self._signature.chains)
        add(f"; {self._signature.chains} vectors of {self._lanes} x {self._real} for {target.cpu}")
        add("define void @kernel(ptr %arrays, i64 %count, ptr %uniforms, i64 %streaming) #0 {")
        add("entry:")
        operands = len(inputs) + len(outputs) + sums
        names = {f"%array{n}": n for n in range(operands)}
        for name, n in (names | {f"%table{n}": operands + n for n in sorted(windowed)}).items():
            add(f"  {name}.at = getelementptr ptr, ptr %arrays, i64 {n}")
            add(f"  {name} = load ptr, ptr {name}.at")
        fixed = {
            position: self._invariant(instruction)
            for position, instruction in enumerate(program.instructions)
            if instruction.op in ("const", "uniform")
        }
        add("  %bypass = icmp ne i64 %streaming, 0\n  br label %loop\nloop:")
        add("  %i = phi i64 [ 0, %entry ], [ %next, %latch ]")
        add(f"  %vector = udiv exact i64 %i, {self._lanes}")
        self._prefetch()
        sources = elements([self._width_of(n) for n in range(len(inputs))])
        values = {position: [vector for _ in chains] for position, vector in fixed.items()}
        for position in _schedule(program):
            instruction = program.instructions[position]
            if position in fixed:
                continue
            if instruction.op == "input":
                values[position] = self._read(*sources[instruction.attr])
            elif instruction.op.startswith("library_"):
                needed, otherwise, *rest = (values[arg] for arg in instruction.args)
                values[position] = self._if_needed(
                    instruction.op.removeprefix("library_"), needed, otherwise, rest
                )
            else:
                args = [[values[arg][c] for arg in instruction.args] for c in chains]
                results = [self._apply(instruction.op, each) for each in args]
                values[position] = (
                    self._interleaved(results) if instruction.op == "fma" else results
                )
        self._write([values[position] for position in program.outputs])
        add(f"latch:\n  %next = add nuw i64 %i, {self._signature.step}")
        add("  %more = icmp ult i64 %next, %count\n  br i1 %more, label %loop, label %exit")
        add("exit:\n  ret void\n}\n")
        tail = [target.attributes, "!0 = !{i32 1}", '!1 = !{!"branch_weights", i32 1, i32 9999}\n']
        return "\n".join([*self._lines, *self._globals.values(), *tail])

    def _interleaved(self, vectors: list[Vector]) -> list[Vector]:
        """Keep the chains interleaved, with an empty instruction that takes and gives them all.

        LLVM would run one chain's whole polynomial before the next one's, to save registers. The
        processor does not look far enough ahead to overlap them again.
        """
        if len(vectors) == 1 or not self._signature.target.is_x86:
            return vectors
        types = "{" + ", ".join(vector.type for vector in vectors) + "}"
        constraints = ",".join(["=v"] * len(vectors) + [str(n) for n in range(len(vectors))])
        operands = ", ".join(map(str, vectors))
        tied = self._name(f'call {types} asm "", "{constraints}"({operands}) nounwind memory(none)')
        return [
            self._emit(self._real, f"extractvalue {types} {tied}, {n}") for n in range(len(vectors))
        ]

    def _width_of(self, array: int) -> int:
        return 1 + (array in self._signature.interleaved)

    def _read(self, array: int, place: int) -> list[Vector]:
        dtype, chains = self._signature.inputs[array], range(self._signature.chains)
        if array in self._signature.interleaved:
            pairs = (self._load(array, dtype, chain) for chain in chains)
            lanes = range(place, 2 * self._lanes, 2)
            return [self._widen(self._shuffle(each, each, lanes), dtype) for each in pairs]
        if not self._signature.by_words:
            return [self._widen(self._load(array, dtype, chain), dtype) for chain in chains]
        halves = []
        for chain in chains[::2]:
            at = self._address(array, dtype, chain)
            words = self._emit("i32", f"load <{self._lanes} x i32>, ptr {at}, align 1")
            halves += [self._binary("shl", words, 16), self._binary("and", words, -1 << 16)]
        return [self._cast("bitcast", half, "float") for half in halves]

    def _write(self, results: Sequence[Sequence[Vector]]) -> None:
        inputs, outputs = self._signature.inputs, self._signature.outputs
        stores = []
        seconds = iter(results[len(outputs) :])
        alternating = [lane // 2 + lane % 2 * self._lanes for lane in range(2 * self._lanes)]
        for n, vectors in enumerate(results[: len(outputs) + self._signature.sums], len(inputs)):
            odd = next(seconds) if n in self._signature.interleaved else None
            for chain, vector in enumerate(vectors):
                if self._signature.by_words:
                    if chain % 2:
                        at = self._address(n, DType.BFLOAT16, chain - 1)
                        stores.append((self._pair(vectors[chain - 1], vector), at))
                elif n - len(inputs) < len(outputs):
                    dtype = outputs[n - len(inputs)]
                    value = self._narrow(vector, dtype)
                    if odd:
                        value = self._shuffle(value, self._narrow(odd[chain], dtype), alternating)
                    stores.append((value, self._address(n, dtype, chain)))
                else:
                    term = self._convert(vector, "double")
                    total = self._binary("fadd", self._load(n, DType.FLOAT64, chain), term)
                    address = self._address(n, DType.FLOAT64, chain)
                    self._lines.append(f"  store {total}, ptr {address}, align 8")
        self._lines.append("  br i1 %bypass, label %streamed, label %cached")
        # Allocators align to 16 bytes, so non-temporal stores ask for no more than that.
        sizes = [dtype.size * self._lanes for dtype in outputs]
        streamed = "align 16, !nontemporal !0" if min(sizes, default=0) >= 16 else "align 1"
        for label, manner in (("streamed", streamed), ("cached", "align 1")):
            self._lines.append(f"{label}:")
            self._lines += [f"  store {value}, ptr {at}, {manner}" for value, at in stores]
            self._lines.append("  br label %latch")

    # Instructions

    def _call(self, function: str, args: Sequence[Vector]) -> Vector:
        return self._emit(
            self._real, f"call {args[0].type} {function}({', '.join(map(str, args))})"
        )

    def _invariant(self, instruction: Instruction) -> Vector:
        if instruction.op == "const":
            bits = self._splat(self._bits, instruction.attr)
        else:
            at = self._name(f"getelementptr {self._bits}, ptr %uniforms, i64 {instruction.attr}")
            word = self._name(f"load {self._bits}, ptr {at}, align 1")
            empty = Vector(self._bits, "poison", self._lanes)
            first = self._emit(self._bits, f"insertelement {empty}, {self._bits} {word}, i64 0")
            mask = f"<{self._lanes} x i32> zeroinitializer"
            bits = self._emit(self._bits, f"shufflevector {first}, {empty}, {mask}")
        if instruction.kind is Kind.TRUTH:
            return self._binary("icmp ne", bits, 0)
        if instruction.kind is Kind.BITS:
            return bits
        if instruction.op == "const":
            return Vector(
                self._real, f"bitcast ({bits} to <{self._lanes} x {self._real}>)", self._lanes
            )
        return self._cast("bitcast", bits, self._real)

    def _apply(self, op: str, args: Sequence[Vector]) -> Vector:
        first = args[0]
        if op in _ARITHMETIC:
            return self._binary(_ARITHMETIC[op], *args)
        if op in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[op]}.v{self._lanes}f{self._width}"
            self._globals[name] = f"declare {first.type} {name}({', '.join(a.type for a in args)})"
            return self._call(name, args)
        if op in SHORTCUTS:
            return args[-1]
        if op in ("at_least", "at_most"):  # the pattern that becomes one max or min on x86
            beyond = self._binary("fcmp olt" if op == "at_least" else "fcmp ogt", *args)
            return self._select(beyond, args[1], first)
        if op in ("to_bits", "from_bits"):
            return self._cast("bitcast", first, self._bits if op == "to_bits" else self._real)
        if op == "reciprocal":
            return self._binary("fdiv", self._splat(self._real, "1.0"), first)
        if op == "select":
            return self._select(*args)
        if op == "not":
            return self._binary("xor", first, "true")
        assert op == "neg", op
        return self._emit(self._real, f"fneg {first}")

    def _if_needed(
        self, function: str, needed: list[Vector], otherwise: list[Vector], args: list[list[Vector]]
    ) -> list[Vector]:
        """Call the C library, off the main path, if any lane of any chain needs it."""
        add, n = self._lines.append, len(self._lines)
        any_lane = functools.reduce(functools.partial(self._binary, "or"), needed)
        mask = self._name(f"bitcast {any_lane} to i{self._lanes}")
        rare = self._name(f"icmp ne i{self._lanes} {mask}, 0")
        add(f"  br label %ask{n}\nask{n}:")
        add(f"  br i1 {rare}, label %slow{n}, label %join{n}, !prof !1")
        add(f"slow{n}:")
        slow = [
            self._select(condition, self._call(self._lane_by_lane(function, own), own), usual)
            for condition, usual, *own in zip(needed, otherwise, *args, strict=True)
        ]
        add(f"  br label %join{n}\njoin{n}:")
        return [
            self._emit(self._real, f"phi {a.type} [ {a.name}, %ask{n} ], [ {b.name}, %slow{n} ]")
            for a, b in zip(otherwise, slow, strict=True)
        ]

    def _lane_by_lane(self, op: str, args: Sequence[Vector]) -> str:
        """Define a vector function that calls the C library for each lane."""
        real, vector, count = self._real, args[0].type, range(len(args))
        scalar = f"@{op}f" if real == "float" else f"@{op}"
        lines = [f"declare {real} {scalar}({', '.join(real for _ in count)}) nounwind"]
        parameters = ", ".join(f"{vector} %x{n}" for n in count)
        lines.append(f"define internal {vector} @each.{op}({parameters}) #0 {{")
        result = "poison"
        for lane in range(self._lanes):
            lines += [f"  %x{n}.{lane} = extractelement {vector} %x{n}, i64 {lane}" for n in count]
            operands = ", ".join(f"{real} %x{n}.{lane}" for n in count)
            lines.append(f"  %y{lane} = call {real} {scalar}({operands})")
            lines.append(
                f"  %r{lane} = insertelement {vector} {result}, {real} %y{lane}, i64 {lane}"
            )
            result = f"%r{lane}"
        self._globals[op] = "\n".join([*lines, f"  ret {vector} {result}", "}"])
        return f"@each.{op}"

    # Memory

    def _address(self, array: int, dtype: DType, chain: int) -> str:
        element = f"[2 x {STORED[dtype]}]" if self._width_of(array) == 2 else STORED[dtype]
        if array in self._signature.windowed:
            entry = self._name(
                f"getelementptr [1 x i16], ptr %table{array}, i64 %vector, i64 {chain}"
            )
            offset = self._name(f"zext i16 {self._name(f'load i16, ptr {entry}')} to i64")
            return self._name(f"getelementptr {element}, ptr %array{array}, i64 {offset}")
        start = self._name(f"getelementptr {element}, ptr %array{array}, i64 %i")
        return self._name(f"getelementptr {element}, ptr {start}, i64 {chain * self._lanes}")

    def _prefetch(self) -> None:
        """While it computes, the processor asks for too little to keep memory busy by itself."""
        self._globals["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        for n, dtype in enumerate(self._signature.inputs):
            if n in self._signature.windowed:
                continue
            start = self._address(n, dtype, 0)
            for offset in range(0, self._signature.step * dtype.size * self._width_of(n), 64):
                at = self._name(f"getelementptr i8, ptr {start}, i64 {_AHEAD + offset}")
                self._lines.append(f"  call void @llvm.prefetch.p0(ptr {at}, i32 0, i32 3, i32 1)")

    def _load(self, array: int, dtype: DType, chain: int) -> Vector:
        at, element = self._address(array, dtype, chain), STORED[dtype]
        lanes = self._lanes * self._width_of(array)
        return Vector(element, self._name(f"load <{lanes} x {element}>, ptr {at}, align 1"), lanes)
