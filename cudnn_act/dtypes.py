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

    def __init__(self, name: str) -> None:
        #: Bytes per element.
        self.size = 1 if name == "bool" else int(name[-2:]) // 8

    @property
    def numpy(self) -> np.dtype[Any]:
        if self not in _NUMPY:
            import ml_dtypes  # which can take a second, so not before bfloat16 is needed

            _NUMPY[self] = np.dtype(ml_dtypes.bfloat16)
        return _NUMPY[self]


_NUMPY: dict[DType, np.dtype[Any]] = {t: np.dtype(t.value) for t in DType if t != "bfloat16"}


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
