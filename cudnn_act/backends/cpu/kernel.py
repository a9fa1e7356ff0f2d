"""Printing a program as an LLVM loop over contiguous vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.jit import Target
from cudnn_act.dtypes import DType
from cudnn_act.formula.primitives import LIBRARY_CALLS, Kind
from cudnn_act.formula.program import Instruction, Program

#: Every kernel's step divides this many elements.
MAX_STEP = 128
#: Bytes that inputs are prefetched ahead: worth 5 to 15% out of the cache, and free in it.
_AHEAD = 2048

_ARITHMETIC = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "quotient": "fdiv"},
    **{"iadd": "add", "isub": "sub", "iand": "and", "ior": "or", "shl": "shl", "shr": "lshr"},
    **{"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"},
    **{"and": "and", "or": "or"},
}
_INTRINSICS = {
    **{"fma": "fma", "abs": "fabs", "sqrt": "sqrt"},
    **{"floor": "floor", "ceil": "ceil", "rint": "rint"},
}
_STORED = {
    DType.FLOAT16: "i16",
    DType.BFLOAT16: "i16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    DType.BOOL: "i8",
}


class Signature(NamedTuple):
    """All that a kernel depends on. The program's last ``sums`` outputs add to float64 arrays."""

    program: Program
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    sums: int
    target: Target

    @property
    def lanes(self) -> int:
        return self.target.vector_bits // self.program.precision.width

    @property
    def chains(self) -> int:
        """Vectors per iteration. Polynomials are serial, so several must be in flight."""
        return 4 if len(self.program.instructions) < 400 else 1

    @property
    def step(self) -> int:
        return self.lanes * self.chains


class _Vector(NamedTuple):
    element: str
    name: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def print_kernel(signature: Signature) -> str:
    """``kernel(pointers, count, uniforms, streaming)``, for a multiple of the step."""
    return _Printer(signature).module()


class _Printer:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._lanes = signature.lanes
        self._width = signature.program.precision.width
        self._real = "float" if self._width == 32 else "double"
        self._bits = f"i{self._width}"
        self._hardware_halves = signature.target.has("f16c") or signature.target.is_arm
        self._lines: list[str] = []
        self._globals: dict[str, str] = {}

    def module(self) -> str:
        program, inputs, outputs, sums, target = self._signature
        add, chains = self._lines.append, range(self._signature.chains)
        add(f"; {self._signature.chains} vectors of {self._lanes} x {self._real} for {target.cpu}")
        add("define void @kernel(ptr %arrays, i64 %count, ptr %uniforms, i64 %streaming) #0 {")
        add("entry:")
        for n in range(len(inputs) + len(outputs) + sums):
            add(f"  %array{n}.at = getelementptr ptr, ptr %arrays, i64 {n}")
            add(f"  %array{n} = load ptr, ptr %array{n}.at")
        fixed = {
            position: self._invariant(instruction)
            for position, instruction in enumerate(program.instructions)
            if instruction.op in ("const", "uniform")
        }
        add("  %bypass = icmp ne i64 %streaming, 0\n  br label %loop\nloop:")
        add("  %i = phi i64 [ 0, %entry ], [ %next, %latch ]")
        self._prefetch()
        values: list[list[_Vector]] = []
        for position, instruction in enumerate(program.instructions):
            if position in fixed:
                values.append([fixed[position] for _ in chains])
            elif instruction.op == "input":
                n = instruction.attr
                values.append([self._widen(self._load(n, inputs[n], c), inputs[n]) for c in chains])
            else:
                args = [[values[arg][c] for arg in instruction.args] for c in chains]
                results = [self._apply(instruction.op, each) for each in args]
                values.append(self._abreast(results) if instruction.op == "fma" else results)
        self._write([values[position] for position in program.outputs])
        add(f"latch:\n  %next = add nuw i64 %i, {self._signature.step}")
        add("  %more = icmp ult i64 %next, %count\n  br i1 %more, label %loop, label %exit")
        add("exit:\n  ret void\n}\n")
        tail = [f"attributes #0 = {{ {target.attributes} }}", "!0 = !{i32 1}\n"]
        return "\n".join([*self._lines, *self._globals.values(), *tail])

    def _abreast(self, vectors: list[_Vector]) -> list[_Vector]:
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

    def _write(self, results: Sequence[Sequence[_Vector]]) -> None:
        _, inputs, outputs, _, _ = self._signature
        stores = []
        for n, vectors in enumerate(results, len(inputs)):
            for chain, vector in enumerate(vectors):
                if n - len(inputs) < len(outputs):
                    dtype = outputs[n - len(inputs)]
                    stores.append((self._narrow(vector, dtype), self._address(n, dtype, chain)))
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

    def _name(self, expression: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"  {name} = {expression}")
        return name

    def _emit(self, element: str, expression: str) -> _Vector:
        return _Vector(element, self._name(expression), self._lanes)

    def _splat(self, element: str, text: object) -> _Vector:
        return _Vector(element, f"splat ({element} {text})", self._lanes)

    def _binary(self, opcode: str, a: _Vector, b: _Vector | int | str) -> _Vector:
        other = b if isinstance(b, _Vector) else self._splat(a.element, b)
        return self._emit("i1" if "cmp" in opcode else a.element, f"{opcode} {a}, {other.name}")

    def _cast(self, opcode: str, value: _Vector, element: str) -> _Vector:
        return self._emit(element, f"{opcode} {value} to <{self._lanes} x {element}>")

    def _select(self, condition: _Vector, a: _Vector, b: _Vector) -> _Vector:
        return self._emit(a.element, f"select {condition}, {a}, {b}")

    def _call(self, function: str, args: Sequence[_Vector]) -> _Vector:
        return self._emit(
            self._real, f"call {args[0].type} {function}({', '.join(map(str, args))})"
        )

    def _invariant(self, instruction: Instruction) -> _Vector:
        if instruction.op == "const":
            bits = self._splat(self._bits, instruction.attr)
        else:
            at = self._name(f"getelementptr {self._bits}, ptr %uniforms, i64 {instruction.attr}")
            word = self._name(f"load {self._bits}, ptr {at}, align 1")
            empty = _Vector(self._bits, "poison", self._lanes)
            first = self._emit(self._bits, f"insertelement {empty}, {self._bits} {word}, i64 0")
            mask = f"<{self._lanes} x i32> zeroinitializer"
            bits = self._emit(self._bits, f"shufflevector {first}, {empty}, {mask}")
        if instruction.kind is Kind.TRUTH:
            return self._binary("icmp ne", bits, 0)
        if instruction.kind is Kind.BITS:
            return bits
        if instruction.op == "const":
            return _Vector(
                self._real, f"bitcast ({bits} to <{self._lanes} x {self._real}>)", self._lanes
            )
        return self._cast("bitcast", bits, self._real)

    def _apply(self, op: str, args: Sequence[_Vector]) -> _Vector:
        first = args[0]
        if op in _ARITHMETIC:
            return self._binary(_ARITHMETIC[op], *args)
        if op in _INTRINSICS:
            name = f"@llvm.{_INTRINSICS[op]}.v{self._lanes}f{self._width}"
            self._globals[name] = f"declare {first.type} {name}({', '.join(a.type for a in args)})"
            return self._call(name, args)
        if op in LIBRARY_CALLS:
            return self._call(self._lane_by_lane(op, args), args)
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

    def _lane_by_lane(self, op: str, args: Sequence[_Vector]) -> str:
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
        start = self._name(f"getelementptr {_STORED[dtype]}, ptr %array{array}, i64 %i")
        return self._name(f"getelementptr {_STORED[dtype]}, ptr {start}, i64 {chain * self._lanes}")

    def _prefetch(self) -> None:
        """While it computes, the processor asks for too little to keep memory busy by itself."""
        self._globals["prefetch"] = "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"
        for n, dtype in enumerate(self._signature.inputs):
            start = self._address(n, dtype, 0)
            for offset in range(0, self._signature.step * dtype.size, 64):
                at = self._name(f"getelementptr i8, ptr {start}, i64 {_AHEAD + offset}")
                self._lines.append(f"  call void @llvm.prefetch.p0(ptr {at}, i32 0, i32 3, i32 1)")

    def _load(self, array: int, dtype: DType, chain: int) -> _Vector:
        at, element = self._address(array, dtype, chain), _STORED[dtype]
        return self._emit(element, f"load <{self._lanes} x {element}>, ptr {at}, align 1")

    def _convert(self, value: _Vector, element: str) -> _Vector:
        if value.element == element:
            return value
        return self._cast("fpext" if element == "double" else "fptrunc", value, element)

    def _widen(self, stored: _Vector, dtype: DType) -> _Vector:
        if dtype is DType.BOOL:
            return self._binary("icmp ne", stored, 0)
        if dtype is DType.BFLOAT16:
            shifted = self._binary("shl", self._cast("zext", stored, "i32"), 16)
            stored = self._cast("bitcast", shifted, "float")
        elif dtype is DType.FLOAT16 and self._hardware_halves:
            stored = self._cast("fpext", self._cast("bitcast", stored, "half"), "float")
        elif dtype is DType.FLOAT16:
            stored = self._half_to_float(stored)
        return self._convert(stored, self._real)

    def _narrow(self, value: _Vector, dtype: DType) -> _Vector:
        # LLVM's own conversions crash without F16C, and to bfloat16 crash or flush subnormals.
        if dtype.size > 2:
            return self._convert(value, _STORED[dtype])
        value = self._convert(value, "float")
        if dtype is DType.FLOAT16 and self._hardware_halves:
            return self._cast("bitcast", self._cast("fptrunc", value, "half"), "i16")
        if dtype is DType.FLOAT16:
            return self._cast("trunc", self._float_to_half(value), "i16")
        # Rounding could carry a NaN into the sign bit, or leave it an infinity.
        bits = self._cast("bitcast", value, "i32")
        is_nan = self._binary("fcmp uno", value, value)
        rounded = self._select(is_nan, self._splat("i32", 0x7FC00000), self._round(bits, 16))
        return self._cast("trunc", self._binary("lshr", rounded, 16), "i16")

    def _round(self, bits: _Vector, dropped: int) -> _Vector:
        """Add what makes dropping the low bits round to nearest, ties to even."""
        odd = self._binary("and", self._binary("lshr", bits, dropped), 1)
        return self._binary("add", self._binary("add", bits, (1 << dropped - 1) - 1), odd)

    def _half_to_float(self, stored: _Vector) -> _Vector:
        bits = self._cast("zext", stored, "i32")
        moved = self._binary("shl", self._binary("and", bits, 0x7FFF), 13)
        scaled = self._binary(
            "fmul", self._cast("bitcast", moved, "float"), "0x46F0000000000000"
        )  # 2**112
        special = self._binary("icmp uge", moved, 0x7C00 << 13)
        finite = self._cast("bitcast", scaled, "i32")
        magnitude = self._select(special, self._binary("or", moved, 0x7F800000), finite)
        sign = self._binary("shl", self._binary("and", bits, 0x8000), 16)
        return self._cast("bitcast", self._binary("or", magnitude, sign), "float")

    def _float_to_half(self, value: _Vector) -> _Vector:
        bits = self._cast("bitcast", value, "i32")
        size = self._binary("and", bits, 0x7FFFFFFF)
        # Adding 1/2 rounds to a multiple of 2**-24, which is float16's subnormal spacing.
        aligned = self._binary("fadd", self._cast("bitcast", size, "float"), "0.5")
        subnormal = self._binary("sub", self._cast("bitcast", aligned, "i32"), 0x3F000000)
        result = self._binary("lshr", self._binary("sub", self._round(size, 13), 112 << 23), 13)
        for test, bound, instead in (
            ("icmp ult", 113 << 23, subnormal),
            ("icmp uge", 143 << 23, self._splat("i32", 0x7C00)),
            ("icmp ugt", 0x7F800000, self._splat("i32", 0x7E00)),
        ):
            result = self._select(self._binary(test, size, bound), instead, result)
        return self._binary(
            "or", result, self._binary("and", self._binary("lshr", bits, 16), 0x8000)
        )
