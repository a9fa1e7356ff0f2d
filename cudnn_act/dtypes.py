"""The element types that arrays may have."""

from __future__ import annotations

import enum
import functools
from typing import Any

import numpy as np


class DType(enum.StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BOOL = "bool"

    @functools.cached_property
    def size(self) -> int:
        """Bytes per element."""
        return 1 if self is DType.BOOL else int(self.value[-2:]) // 8

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is DType.BFLOAT16:
            import ml_dtypes  # noqa: F401  # teaches NumPy the name
        return np.dtype(self.value)


def refusal(name: str, remedy: str = "x.astype('float32')") -> TypeError:
    return TypeError(
        f"arrays of dtype {name} are not supported, only float16, bfloat16, float32 and float64; "
        f"pass {'x.real or x.imag' if name.startswith('complex') else remedy}"
    )


def named(name: str) -> DType:
    try:
        return DType(name)
    except ValueError:
        raise refusal(name) from None


@functools.lru_cache(maxsize=64)
def from_numpy(dtype: np.dtype[Any]) -> DType:
    return named(dtype.name)
