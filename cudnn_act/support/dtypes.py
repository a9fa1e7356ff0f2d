"""The element types that arrays may have, as a table."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np


class DType(enum.StrEnum):
    """Each row has the name, the size in bytes, the bits after the point, and the largest value."""

    FLOAT16 = "float16", 2, 10, 65504
    BFLOAT16 = "bfloat16", 2, 7, 2.0**128 - 2.0**120
    FLOAT32 = "float32", 4, 23, 2.0**128 - 2.0**104
    FLOAT64 = "float64", 8, 52, 1.7976931348623157e308
    FLOAT8_E4M3FN = "float8_e4m3fn", 1, 3, 448
    FLOAT8_E5M2 = "float8_e5m2", 1, 2, 57344
    INT8 = "int8", 1, 0, 127
    UINT8 = "uint8", 1, 0, 255
    BOOL = "bool", 1, 0, 1
    INT16 = "int16", 2, 0, 2**15 - 1
    UINT16 = "uint16", 2, 0, 2**16 - 1
    INT32 = "int32", 4, 0, 2**31 - 1
    UINT32 = "uint32", 4, 0, 2**32 - 1
    INT64 = "int64", 8, 0, 2**63 - 1
    UINT64 = "uint64", 8, 0, 2**64 - 1

    def __new__(cls, name: str, *columns: float) -> DType:
        member = str.__new__(cls, name)
        member._value_ = name
        return member

    def __init__(self, name: str, size: int = 0, mantissa: int = 0, largest: float = 0) -> None:
        self.size = size
        self.mantissa = mantissa
        self.largest = float(largest)
        #: One of the four types that ops compute on.
        self.is_float = size > 1 and mantissa > 0
        #: One of the wider integers, which can only be labels. A kernel loads them as floats.
        self.is_index = size > 1 and not mantissa
        #: One of the four that only ``quantize`` writes and only ``dequantize`` reads.
        self.is_quantized = size == 1 and name != "bool"

    @property
    def bias(self) -> int:
        """What a floating-point type adds to its exponents."""
        return (1 << 8 * self.size - self.mantissa - 2) - 1

    @functools.cached_property
    def numpy(self) -> np.dtype[np.generic]:
        if hasattr(np, self.value):
            return np.dtype(self.value)
        import ml_dtypes  # which can take a second, so not before one of its types is needed

        kind: type[np.generic] = getattr(ml_dtypes, self.value)
        return np.dtype(kind)


BY_NAME = {dtype.value: dtype for dtype in DType}


class UnsupportedDTypeError(TypeError):
    """Its message is the problem, a semicolon, and advice for an array that is an input."""

    def as_out(self) -> TypeError:
        """The same for ``out``, where a converted copy would not help."""
        problem = str(self).partition(";")[0]
        return TypeError(f"{problem}; pass an out that has the result's dtype, or omit it")


def refusal(name: str, remedy: str) -> TypeError:
    return UnsupportedDTypeError(
        f"arrays of dtype {name} are not supported, only float16, bfloat16, float32 and float64; "
        + remedy
    )


class IntegerArrayError(TypeError):
    """A formula has used the integer array with this number as anything but labels.

    ``Call`` knows the array's library, and turns this into a ``refusal`` with that one's advice.
    """

    def __init__(self, array: int) -> None:
        super().__init__("an integer array can only hold labels")
        self.array = array


def advice(name: str, array: str | None, to_float: str = "astype('float32')") -> str:
    """What to pass in place of an input of this dtype.

    ``array`` is an expression for it that has NumPy's operators and the method ``to_float``. It
    is None if nothing is known about its library.
    """
    if not name.startswith(("int", "uint", "float", "complex")):
        return "pass an array of real numbers"
    if array is None:
        return "convert it in its own library, to float32 or for a condition to bool"
    if name.startswith("complex"):
        return f"pass {array}.real or {array}.imag"
    return f"pass {array}.{to_float}, or for a condition {array} != 0"


def named(name: str, array: str | None = "x") -> DType:
    """``array`` is for the ``advice`` of a refusal."""
    try:
        return DType(name)
    except ValueError:
        raise refusal(name, advice(name, array)) from None


@functools.lru_cache(maxsize=64)
def from_numpy(dtype: np.dtype[np.generic]) -> DType:
    return named(dtype.name)


def is_dtype(value: object) -> bool:
    """Whether it is one of NumPy's or torch's dtype objects."""
    return isinstance(value, np.dtype) or repr(type(value)) == "<class 'torch.dtype'>"


def name_of(dtype: Any) -> str:
    """The name of whatever a caller gives as a dtype, or else its text."""
    text = str(dtype).removeprefix("torch.")
    try:
        return text if dtype is None or text in BY_NAME else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        return text
