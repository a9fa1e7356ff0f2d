"""Printing a program as an LLVM loop over contiguous vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.instructions import CHAINS, LONG_PROGRAM, Evaluator, in_order
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.vectors import STORED, Vector
from cudnn_act.backends.interleaving import elements
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType

#: Every kernel's step divides this many elements.
MAX_STEP = 128
#: Bytes that inputs are prefetched ahead: worth 5 to 15% out of the cache, and free in it.
BYTES_AHEAD = 2048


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
        """Vectors per iteration."""
        return CHAINS if len(self.program.instructions) < LONG_PROGRAM else 1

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


def frame(program: Program, chains: int, target: Target, source: str) -> Frame:
    """``source`` is the printed kernel, which defines at most one value on each line."""
    vector = target.vector_bits // 8
    alive, peak, invariants = set(program.outputs), 0, 0
    for position in reversed(in_order(program)):
        peak = max(peak, len(alive))
        alive.discard(position)
        alive.update(program.instructions[position].args)
        invariants += program.instructions[position].op in ("const", "uniform")
    return Frame((peak * chains + invariants) * vector, source.count("\n") * 2 * vector)


class _Printer:
    def __init__(self, signature: Signature) -> None:
        self._emitter = Evaluator(signature.target, signature.program.precision.width)
        self._signature = signature

    def module(self) -> str:
        program, inputs, outputs, sums, target, windowed, _ = self._signature
        e, chains = self._emitter, self._signature.chains
        add = e.lines.append
        add(f"; {chains} vectors of {e.lanes} x {e.real} for {target.cpu}")
        add("define void @kernel(ptr %arrays, i64 %count, ptr %uniforms, i64 %streaming) #0 {")
        add("entry:")
        operands = len(inputs) + len(outputs) + sums
        names = {f"%array{n}": n for n in range(operands)}
        for name, n in (names | {f"%table{n}": operands + n for n in sorted(windowed)}).items():
            add(f"  {name}.at = getelementptr ptr, ptr %arrays, i64 {n}")
            add(f"  {name} = load ptr, ptr {name}.at")
        fixed = e.invariants(program)
        add("  %bypass = icmp ne i64 %streaming, 0\n  br label %loop\nloop:")
        add("  %i = phi i64 [ 0, %entry ], [ %next, %latch ]")
        add(f"  %vector = udiv exact i64 %i, {e.lanes}")
        self._prefetch()
        sources = elements([self._width_of(n) for n in range(len(inputs))])
        self._write(e.evaluate(program, fixed, chains, lambda n: self._read(*sources[n])))
        add(f"latch:\n  %next = add nuw i64 %i, {self._signature.step}")
        add("  %more = icmp ult i64 %next, %count\n  br i1 %more, label %loop, label %exit")
        add("exit:\n  ret void\n}\n")
        return "\n".join([*e.lines, e.declarations()])

    def _width_of(self, array: int) -> int:
        return 1 + (array in self._signature.interleaved)

    def _read(self, array: int, place: int) -> list[Vector]:
        e = self._emitter
        dtype, chains = self._signature.inputs[array], range(self._signature.chains)
        if array in self._signature.interleaved:
            pairs = (self._load(array, dtype, chain) for chain in chains)
            lanes = range(place, 2 * e.lanes, 2)
            return [e.widen(e.shuffle(each, each, lanes), dtype) for each in pairs]
        if not self._signature.by_words:
            return [e.widen(self._load(array, dtype, chain), dtype) for chain in chains]
        halves = []
        for chain in chains[::2]:
            at = self._address(array, dtype, chain)
            words = e.emit("i32", f"load <{e.lanes} x i32>, ptr {at}, align 1")
            halves += [e.binary("shl", words, 16), e.binary("and", words, -1 << 16)]
        return [e.cast("bitcast", half, "float") for half in halves]

    def _write(self, results: Sequence[Sequence[Vector]]) -> None:
        e, inputs, outputs = self._emitter, self._signature.inputs, self._signature.outputs
        stores = []
        seconds = iter(results[len(outputs) :])
        alternating = [lane // 2 + lane % 2 * e.lanes for lane in range(2 * e.lanes)]
        for n, vectors in enumerate(results[: len(outputs) + self._signature.sums], len(inputs)):
            odd = next(seconds) if n in self._signature.interleaved else None
            for chain, vector in enumerate(vectors):
                if self._signature.by_words:
                    if chain % 2:
                        at = self._address(n, DType.BFLOAT16, chain - 1)
                        stores.append((e.pair(vectors[chain - 1], vector), at))
                elif n - len(inputs) < len(outputs):
                    dtype = outputs[n - len(inputs)]
                    value = e.narrow(vector, dtype)
                    if odd:
                        value = e.shuffle(value, e.narrow(odd[chain], dtype), alternating)
                    stores.append((value, self._address(n, dtype, chain)))
                else:
                    term = e.convert(vector, "double")
                    total = e.binary("fadd", self._load(n, DType.FLOAT64, chain), term)
                    address = self._address(n, DType.FLOAT64, chain)
                    e.lines.append(f"  store {total}, ptr {address}, align 8")
        e.lines.append("  br i1 %bypass, label %streamed, label %cached")
        # Allocators align to 16 bytes, so non-temporal stores ask for no more than that.
        sizes = [dtype.size * e.lanes for dtype in outputs]
        streamed = "align 16, !nontemporal !0" if min(sizes, default=0) >= 16 else "align 1"
        for label, manner in (("streamed", streamed), ("cached", "align 1")):
            e.lines.append(f"{label}:")
            e.lines += [f"  store {value}, ptr {at}, {manner}" for value, at in stores]
            e.lines.append("  br label %latch")

    def _address(self, array: int, dtype: DType, chain: int) -> str:
        e = self._emitter
        element = f"[2 x {STORED[dtype]}]" if self._width_of(array) == 2 else STORED[dtype]
        if array in self._signature.windowed:
            entry = e.name(f"getelementptr [1 x i16], ptr %table{array}, i64 %vector, i64 {chain}")
            offset = e.name(f"zext i16 {e.name(f'load i16, ptr {entry}')} to i64")
            return e.name(f"getelementptr {element}, ptr %array{array}, i64 {offset}")
        start = e.name(f"getelementptr {element}, ptr %array{array}, i64 %i")
        return e.name(f"getelementptr {element}, ptr {start}, i64 {chain * e.lanes}")

    def _prefetch(self) -> None:
        """While it computes, the processor asks for too little to keep memory busy by itself."""
        e = self._emitter
        for n, dtype in enumerate(self._signature.inputs):
            if n in self._signature.windowed:
                continue
            start = self._address(n, dtype, 0)
            for offset in range(0, self._signature.step * dtype.size * self._width_of(n), 64):
                ahead = BYTES_AHEAD + offset
                e.prefetch(e.name(f"getelementptr i8, ptr {start}, i64 {ahead}"))

    def _load(self, array: int, dtype: DType, chain: int) -> Vector:
        e, at, element = self._emitter, self._address(array, dtype, chain), STORED[dtype]
        lanes = e.lanes * self._width_of(array)
        return Vector(element, e.name(f"load <{lanes} x {element}>, ptr {at}, align 1"), lanes)
