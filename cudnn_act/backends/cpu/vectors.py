"""Emitting LLVM vector instructions, and converting between storage and arithmetic types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.builder import Function, Word
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.support.dtypes import DType

STORED = {
    DType.FLOAT16: "i16",
    DType.BFLOAT16: "i16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    **{dtype: f"i{8 * dtype.size}" for dtype in DType if not dtype.is_float},
}
_MANGLED = {"float": "f32", "double": "f64"}


class Vector(NamedTuple):
    element: str
    name: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class Emitter:
    """Collects a module's instructions on vectors that fill one of the target's registers.

    The printers call it ``e``, beside ``f`` for the ``Function`` that has their loops.
    """

    def __init__(self, target: Target, width: int) -> None:
        """``width`` is the number of bits in the arithmetic's floats."""
        self.lanes = target.vector_bits // width
        self.width = width
        self._target = target
        self.real = "float" if self.width == 32 else "double"
        self.bits = f"i{self.width}"
        self._hardware_halves = target.has("f16c") or target.is_arm
        self.lines: list[str] = []
        self.functions: list[Function] = []
        self._declared: dict[str, None] = {}

    def begin(self, name: str, parameters: int) -> Function:
        """Start a new function of the module. Instructions go into it from now on."""
        self.functions.append(f := Function(name, parameters))
        self.lines = f.lines
        return f

    def declare(self, text: str) -> None:
        """Add a declaration or a helper function to the module, unless it is there already."""
        self._declared[text] = None

    def declarations(self) -> str:
        """What has to follow the module's functions."""
        notes = ["!0 = !{i32 1}", '!1 = !{!"branch_weights", i32 1, i32 9999}\n']
        return "\n".join([*self._declared, self._target.attributes, *notes])

    def name(self, expression: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {expression}")
        return name

    def emit(self, element: str, expression: str) -> Vector:
        return Vector(element, self.name(expression), self.lanes)

    def splat(self, element: str, text: object) -> Vector:
        return Vector(element, f"splat ({element} {text})", self.lanes)

    def broadcast(self, element: str, scalar: object) -> Vector:
        empty = Vector(element, "poison", self.lanes)
        first = self.emit(element, f"insertelement {empty}, {element} {scalar}, i64 0")
        mask = f"<{self.lanes} x i32> zeroinitializer"
        return self.emit(element, f"shufflevector {first}, {empty}, {mask}")

    def binary(self, opcode: str, a: Vector, b: Vector | int | str) -> Vector:
        other = b if isinstance(b, Vector) else self.splat(a.element, b)
        element = "i1" if "cmp" in opcode else a.element
        return Vector(element, self.name(f"{opcode} {a}, {other.name}"), a.lanes)

    def cast(self, opcode: str, value: Vector, element: str) -> Vector:
        return self.emit(element, f"{opcode} {value} to <{self.lanes} x {element}>")

    def select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return a._replace(name=self.name(f"select {condition}, {a}, {b}"))

    def shuffle(self, a: Vector, b: Vector, lanes: Sequence[int]) -> Vector:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Vector(a.element, self.name(f"shufflevector {a}, {b}, {mask}"), len(lanes))

    def load(self, address: Word, element: str, mask: Vector | None = None) -> Vector:
        """Lanes that ``mask`` switches off are 0, and their memory is not touched."""
        type = f"<{self.lanes} x {element}>"
        if mask is None:
            return Vector(element, str(address.load(type)), self.lanes)
        name = f"@llvm.masked.load.v{self.lanes}{_MANGLED.get(element, element)}.p0"
        self.declare(f"declare {type} {name}(ptr, i32, {mask.type}, {type})")
        call = f"call {type} {name}({address.pointer}, i32 1, {mask}, {type} zeroinitializer)"
        return self.emit(element, call)

    def store(self, value: Vector, address: Word, mask: Vector | None = None) -> None:
        if mask is None:
            return address.store(value.name, value.type)
        name = f"@llvm.masked.store.v{self.lanes}{_MANGLED.get(value.element, value.element)}.p0"
        self.declare(f"declare void {name}({value.type}, ptr, i32, {mask.type})")
        return self.lines.append(f"call void {name}({value}, {address.pointer}, i32 1, {mask})")

    def load_scalar(self, address: Word, element: str) -> Vector:
        """One element, in every lane."""
        return self.broadcast(element, address.load(element))

    def store_first_lane(self, value: Vector, address: Word) -> None:
        address.store(self.name(f"extractelement {value}, i64 0"), value.element)

    def prefetch(self, pointer: str) -> None:
        """Ask for a cache line that will soon be needed."""
        self.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"  call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def convert(self, value: Vector, element: str) -> Vector:
        if value.element == element:
            return value
        return self.cast("fpext" if element == "double" else "fptrunc", value, element)

    def widen(self, stored: Vector, dtype: DType) -> Vector:
        if dtype is DType.BOOL:
            return self.binary("icmp ne", stored, 0)
        if dtype.is_quantized:
            return self.cast("zext", stored, self.bits)
        if dtype.is_index:
            return self.cast("uitofp" if dtype.startswith("u") else "sitofp", stored, self.real)
        if dtype is DType.BFLOAT16:
            shifted = self.binary("shl", self.cast("zext", stored, "i32"), 16)
            stored = self.cast("bitcast", shifted, "float")
        elif dtype is DType.FLOAT16 and self._hardware_halves:
            stored = self.cast("fpext", self.cast("bitcast", stored, "half"), "float")
        elif dtype is DType.FLOAT16:
            stored = self._half_to_float(stored)
        return self.convert(stored, self.real)

    def narrow(self, value: Vector, dtype: DType) -> Vector:
        if dtype.is_quantized:
            return self.cast("trunc", value, "i8")
        # LLVM's own conversions crash without F16C, and to bfloat16 crash or flush subnormals.
        if dtype.size > 2:
            return self.convert(value, STORED[dtype])
        value = self.convert(value, "float")
        if dtype is DType.FLOAT16 and self._hardware_halves:
            return self.cast("bitcast", self.cast("fptrunc", value, "half"), "i16")
        if dtype is DType.FLOAT16:
            return self.cast("trunc", self._float_to_half(value), "i16")
        # Rounding could carry a NaN into the sign bit, or leave it an infinity.
        bits = self.cast("bitcast", value, "i32")
        is_nan = self.binary("fcmp uno", value, value)
        rounded = self.select(is_nan, self.splat("i32", 0x7FC00000), self._round(bits, 16))
        return self.cast("trunc", self.binary("lshr", rounded, 16), "i16")

    def _round(self, bits: Vector, dropped: int) -> Vector:
        """Add what makes dropping the low bits round to nearest, ties to even."""
        odd = self.binary("and", self.binary("lshr", bits, dropped), 1)
        return self.binary("add", self.binary("add", bits, (1 << dropped - 1) - 1), odd)

    def _half_to_float(self, stored: Vector) -> Vector:
        bits = self.cast("zext", stored, "i32")
        moved = self.binary("shl", self.binary("and", bits, 0x7FFF), 13)
        scaled = self.binary(
            "fmul", self.cast("bitcast", moved, "float"), "0x46F0000000000000"
        )  # 2**112
        special = self.binary("icmp uge", moved, 0x7C00 << 13)
        finite = self.cast("bitcast", scaled, "i32")
        magnitude = self.select(special, self.binary("or", moved, 0x7F800000), finite)
        sign = self.binary("shl", self.binary("and", bits, 0x8000), 16)
        return self.cast("bitcast", self.binary("or", magnitude, sign), "float")

    def _float_to_half(self, value: Vector) -> Vector:
        bits = self.cast("bitcast", value, "i32")
        size = self.binary("and", bits, 0x7FFFFFFF)
        # Adding 1/2 rounds to a multiple of 2**-24, which is float16's subnormal spacing.
        aligned = self.binary("fadd", self.cast("bitcast", size, "float"), "0.5")
        subnormal = self.binary("sub", self.cast("bitcast", aligned, "i32"), 0x3F000000)
        result = self.binary("lshr", self.binary("sub", self._round(size, 13), 112 << 23), 13)
        for test, bound, instead in (
            ("icmp ult", 113 << 23, subnormal),
            ("icmp uge", 143 << 23, self.splat("i32", 0x7C00)),
            ("icmp ugt", 0x7F800000, self.splat("i32", 0x7E00)),
        ):
            result = self.select(self.binary(test, size, bound), instead, result)
        return self.binary("or", result, self.binary("and", self.binary("lshr", bits, 16), 0x8000))

    def to_bfloat16(self, value: Vector) -> Vector:
        """A cheaper ``narrow``, for a value that was computed from bfloat16 inputs alone.

        A NaN needs no test then: its low 16 bits are 0, so rounding carries nothing out of them.
        """
        rounded = self._round(self.cast("bitcast", value, "i32"), 16)
        return self.cast("trunc", self.binary("lshr", rounded, 16), "i16")

    def pair(self, even: Vector, odd: Vector) -> Vector:
        """``to_bfloat16`` of two vectors, in the low and the high halves of 32-bit words."""
        low, high = (self._round(self.cast("bitcast", half, "i32"), 16) for half in (even, odd))
        return self.binary("or", self.binary("lshr", low, 16), self.binary("and", high, -1 << 16))
