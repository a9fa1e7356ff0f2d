"""Sorting a call's arguments into arrays, numbers and constants. This runs on every call."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from cudnn_act.arrays import library_of, numpy_arrays
from cudnn_act.arrays.base import ArrayLibrary, NeedsFrontend, Spec, View, c_strides
from cudnn_act.calls.trace import NUMBER, Constant
from cudnn_act.devices.base import HOST
from cudnn_act.formula.graph import Value, is_numpy_float
from cudnn_act.formula.reductions import MOST_AXES, Axes, AxisTuple
from cudnn_act.support.caches import Memo
from cudnn_act.support.dtypes import BY_NAME, DType, UnsupportedDTypeError, is_dtype, name_of
from cudnn_act.support.sizes import Shape

#: All that planning may know of an argument. None stands for a number, or for an absent array.
Description: TypeAlias = Spec | Constant | None

#: Describes a dy that is a number. The value follows the formula's own in ``Arguments.numbers``.
NUMBER_AS_DY = Constant("dy", None)
#: Stands in for the rank of a list, which is not known until NumPy has read it.
_ANY_RANK = 32
#: torch's symbolic numbers, which belong to its library but are no arrays.
_SYMBOLIC = {"SymInt": int, "SymFloat": float}


class Abstract(NamedTuple):
    """An array without memory, for a call that is only asked about."""

    shape: Shape
    dtype: DType
    #: The library of the array that it stands for, whose advice an error then gives.
    library: ArrayLibrary = numpy_arrays.LIBRARY


class _Abstracts(ArrayLibrary):
    def view(self, array: Abstract, write: bool) -> View:
        strides = c_strides(array.shape, array.dtype.size)
        return 0, Spec(array.library, HOST, array.dtype, array.shape, strides), array


class _Traced(ArrayLibrary):
    def view(self, array: Value, write: bool) -> View:
        raise NeedsFrontend("fuse")


# Numbers and constants get a library too, so that one look-up by type sorts any argument.
_NUMBERS, _CONSTANTS = ArrayLibrary(), ArrayLibrary()
_BY_TYPE: Memo[type, ArrayLibrary] = Memo(256)


def _classify(value: object) -> ArrayLibrary | None:
    found: ArrayLibrary | None
    if isinstance(value, Value | Abstract):
        found = _Traced() if isinstance(value, Value) else _Abstracts()
    elif isinstance(value, str | bool | np.bool_ | enum.Enum | AxisTuple | None) or is_dtype(value):
        found = _CONSTANTS
    elif isinstance(value, numbers.Real) or is_numpy_float(value):
        found = _NUMBERS
    else:
        found = library_of(value) or (_CONSTANTS if callable(value) else None)
    return found and _BY_TYPE.remember(type(value), found)


class Arguments:
    """A call's arguments: their descriptions, the arrays with their addresses, and the numbers."""

    __slots__ = ("arrays", "described", "numbers", "pointers")

    def __init__(
        self,
        op: str,
        names: Sequence[str],
        values: Sequence[object],
        added: Sequence[tuple[str, object]] = (),
    ) -> None:
        """``added`` has the name and the value of each ``dy``, ``y`` and ``out``."""
        described: list[Description] = []
        pointers: list[int] = []
        arrays: list[object] = []
        numbers: list[object] = []
        for value in values:
            library = _BY_TYPE.get(type(value)) or _classify(value)
            if library is _NUMBERS:
                numbers.append(value)
                described.append(NUMBER)
            elif library is _CONSTANTS:
                described.append(tuple.__new__(Constant, (type(value), value)))
            elif library is None:
                raise TypeError(
                    f"{op}: {names[len(described)]} must be an array or a real number, "
                    f"got {type(value).__name__}"
                )
            else:
                pointer, spec, array = library.view(value, False)
                described.append(spec)
                pointers.append(pointer)
                arrays.append(array)
        for name, value in added:
            if value is None and name != "dy":
                described.append(None)
            elif (library := library_for(value, name)) is _NUMBERS:
                numbers.append(value)
                described.append(NUMBER_AS_DY)
            else:
                try:
                    pointer, spec, array = library.view(value, name == "out")
                    if spec.dtype.is_index:
                        raise spec.library.refusal(spec.dtype)
                except UnsupportedDTypeError as error:
                    raise (error.as_out() if name == "out" else error) from None
                described.append(spec)
                pointers.append(pointer)
                arrays.append(array)
        self.described, self.pointers = described, pointers
        self.arrays, self.numbers = arrays, numbers


def is_number(value: object) -> bool:
    return _classify(value) is _NUMBERS


def is_integers(value: object) -> TypeGuard[Sequence[int]]:
    """Whether it is a tuple, a list or a range that could be an array, or else several axes."""
    return isinstance(value, tuple | list | range) and all(
        isinstance(each, numbers.Integral) and not isinstance(each, bool) for each in as_axes(value)
    )


def as_axes(integers: Sequence[int]) -> Axes:
    """Of a sequence that is too long to be axes, this keeps just enough for it to be refused."""
    return tuple(integers[: MOST_AXES + 1])


def as_labels(value: object) -> object:
    """A list or one integer as an array of integers. Any other argument would become floats."""
    if isinstance(value, np.ndarray):
        return value
    library = _BY_TYPE.get(type(value)) or _classify(value)
    if library is not numpy_arrays.LIBRARY and not isinstance(value, numbers.Integral):
        return value
    labels = np.asarray(value)
    return labels if labels.size else labels.astype(np.int64)


def stand_in(value: Any) -> object:
    """For an array of any library, an ``Abstract`` one that gives the same trace if it can."""
    library = _BY_TYPE.get(type(value)) or _classify(value)
    if library in (None, _NUMBERS, _CONSTANTS) or isinstance(value, Abstract | Value):
        return value
    if type(value).__name__ in _SYMBOLIC:
        return _SYMBOLIC[type(value).__name__](value)
    rank = len(value.shape) if hasattr(value, "shape") else _ANY_RANK
    return Abstract((1,) * rank, BY_NAME.get(name_of(getattr(value, "dtype", None)), DType.FLOAT64))


def library_for(value: object, name: str) -> ArrayLibrary:
    """The library of an argument that must be an array. Only a dy may be a number instead."""
    library = _BY_TYPE.get(type(value)) or _classify(value)
    if library is None or library is _CONSTANTS or (library is _NUMBERS and "dy" not in name):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    return library
