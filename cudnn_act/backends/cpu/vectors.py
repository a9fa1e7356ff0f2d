"""Emitting LLVM vector instructions, and converting between storage and arithmetic types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.backends.cpu.jit import Target
from cudnn_act.support.dtypes import DType

STORED = {
    DType.FLOAT16: "i16",
    DType.BFLOAT16: "i16",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
    **{dtype: "i8" for dtype in DType if dtype.size == 1},
}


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
    """Collects instructions on vectors that fill one of the target's registers."""

    def __init__(self, target: Target, width: int) -> None:
        self._lanes = target.vector_bits // width
        self._width = width
        self._real = "float" if self._width == 32 else "double"
        self._bits = f"i{self._width}"
        self._hardware_halves = target.has("f16c") or target.is_arm
        self._lines: list[str] = []

    def _name(self, expression: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"  {name} = {expression}")
        return name

    def _emit(self, element: str, expression: str) -> Vector:
        return Vector(element, self._name(expression), self._lanes)

    def _splat(self, element: str, text: object) -> Vector:
        return Vector(element, f"splat ({element} {text})", self._lanes)

    def _broadcast(self, element: str, scalar: object) -> Vector:
        empty = Vector(element, "poison", self._lanes)
        first = self._emit(element, f"insertelement {empty}, {element} {scalar}, i64 0")
        mask = f"<{self._lanes} x i32> zeroinitializer"
        return self._emit(element, f"shufflevector {first}, {empty}, {mask}")

    def _binary(self, opcode: str, a: Vector, b: Vector | int | str) -> Vector:
        other = b if isinstance(b, Vector) else self._splat(a.element, b)
        return self._emit("i1" if "cmp" in opcode else a.element, f"{opcode} {a}, {other.name}")

    def _cast(self, opcode: str, value: Vector, element: str) -> Vector:
        return self._emit(element, f"{opcode} {value} to <{self._lanes} x {element}>")

    def _select(self, condition: Vector, a: Vector, b: Vector) -> Vector:
        return self._emit(a.element, f"select {condition}, {a}, {b}")

    def _shuffle(self, a: Vector, b: Vector, lanes: Sequence[int]) -> Vector:
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Vector(a.element, self._name(f"shufflevector {a}, {b}, {mask}"), len(lanes))

    def _convert(self, value: Vector, element: str) -> Vector:
        if value.element == element:
            return value
        return self._cast("fpext" if element == "double" else "fptrunc", value, element)

    def _widen(self, stored: Vector, dtype: DType) -> Vector:
        if dtype is DType.BOOL:
            return self._binary("icmp ne", stored, 0)
        if dtype.is_quantized:
            return self._cast("zext", stored, self._bits)
        if dtype is DType.BFLOAT16:
            shifted = self._binary("shl", self._cast("zext", stored, "i32"), 16)
            stored = self._cast("bitcast", shifted, "float")
        elif dtype is DType.FLOAT16 and self._hardware_halves:
            stored = self._cast("fpext", self._cast("bitcast", stored, "half"), "float")
        elif dtype is DType.FLOAT16:
            stored = self._half_to_float(stored)
        return self._convert(stored, self._real)

    def _narrow(self, value: Vector, dtype: DType) -> Vector:
        if dtype.is_quantized:
            return self._cast("trunc", value, "i8")
        # LLVM's own conversions crash without F16C, and to bfloat16 crash or flush subnormals.
        if dtype.size > 2:
            return self._convert(value, STORED[dtype])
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

    def _round(self, bits: Vector, dropped: int) -> Vector:
        """Add what makes dropping the low bits round to nearest, ties to even."""
        odd = self._binary("and", self._binary("lshr", bits, dropped), 1)
        return self._binary("add", self._binary("add", bits, (1 << dropped - 1) - 1), odd)

    def _half_to_float(self, stored: Vector) -> Vector:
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

    def _float_to_half(self, value: Vector) -> Vector:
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

    def _to_bfloat16(self, value: Vector) -> Vector:
        """For a value that was computed from bfloat16 alone. As in ``_pair``, NaN needs no care."""
        rounded = self._round(self._cast("bitcast", value, "i32"), 16)
        return self._cast("trunc", self._binary("lshr", rounded, 16), "i16")

    def _pair(self, even: Vector, odd: Vector) -> Vector:
        """NaN needs no care here: whether read or made, its low half is 0, so nothing carries."""
        low, high = (self._round(self._cast("bitcast", half, "i32"), 16) for half in (even, odd))
        return self._binary(
            "or", self._binary("lshr", low, 16), self._binary("and", high, -1 << 16)
        )
