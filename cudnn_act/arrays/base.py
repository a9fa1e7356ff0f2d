"""Foreign arrays as a pointer and a description, and the interface of an array library."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from cudnn_act.devices.base import Device, Reuse
from cudnn_act.support.dtypes import DType, advice, refusal
from cudnn_act.support.sizes import Shape

HostArray: TypeAlias = npt.NDArray[np.generic]


class Spec(NamedTuple):
    """All that matters about an array but its address. Strides count bytes."""

    library: ArrayLibrary
    device: Device
    dtype: DType
    shape: Shape
    strides: Shape


#: An array's first element, its description, and the object that keeps the memory alive.
View: TypeAlias = tuple[int, Spec, object]

#: Makes a ``Spec`` from a tuple, in a third of the time that calling the class takes.
make = tuple.__new__


class Exchange(NamedTuple):
    """Exact types of array that compiled code can read through DLPack's C exchange table."""

    types: tuple[type, type]
    #: True only if ``view`` would describe the array as DLPack does, and allow any use of it.
    is_plain: Callable[[Any], bool]
    #: Whether its values are the negatives of those in its memory, which DLPack does not tell.
    is_negated: Callable[[Any], bool]
    #: Asked of an array that DLPack calls 8 bits wide: whether ``view`` takes its dtype. DLPack
    #: describes narrower integers that are padded to a byte just as it does int8 and uint8.
    has_known_dtype: Callable[[Any], bool]


class Attributes(NamedTuple):
    """An exact type of array that compiled code can read through its attributes."""

    type: type
    #: Gives an array's address, the index of its device, its NumPy dtype, its shape and strides.
    read: Callable[[Any], tuple[object, ...]]


class ArrayLibrary:
    """The adapter for one kind of array. Each takes arrays and queues of its own types."""

    reuse = Reuse.IN_STREAM_ORDER
    #: A result can be written to again later, as a plan does.
    mutable = True
    #: Its comparisons give int8 arrays, so those may be conditions.
    int8_conditions = False
    #: How many threads this library has been told to use on the host, if it can be told.
    threads: Callable[[], int] | None = None
    #: Tells the library that an ``out`` array is written to, if it has to know.
    written: Callable[[Any], object] | None = None
    #: Turns an array from ``empty`` into a result once its work is queued, if it is not one yet.
    hand_over: Callable[[Any, Any], object] | None = None
    #: Gives a function that makes a dense host array, for compiled code to call.
    constructor: Callable[[Spec], Callable[[], object]] | None = None
    #: How compiled code reads its arrays. It knows NumPy's by itself.
    reader: Exchange | Attributes | None = None

    def view(self, array: Any, write: bool) -> View:
        """Describe ``array``, refuse it, or raise ``NeedsFrontend``. This makes every check."""
        raise NotImplementedError

    def refusal(self, dtype: DType) -> TypeError:
        """The error for one of its integer arrays, where floats are needed."""
        return refusal(dtype, advice(dtype, "x"))

    def empty(self, spec: Spec, queue: Any) -> tuple[int, object]:
        """Allocate a dense array for work on ``queue``, and give its address too."""
        raise NotImplementedError

    def untracked(self, array: Any) -> object:
        """The array without what its framework records about it, over the same memory."""
        return array

    def is_copied(self, array: Any) -> bool:
        """Whether ``view`` describes a converted copy, which later writes to ``array`` miss."""
        return False

    def memory(self, array: Any) -> object:
        """What keeps the memory that ``array`` has now alive."""
        return array

    def storage_state(self, array: Any) -> object:
        """For an array that can be given other memory, something that changes when it is."""
        return None

    def locate(self, array: Any) -> object:
        """Something hashable that is equal for arrays to which ``upload`` gives the same."""
        return self.view(array, False)[1].device

    def upload(self, data: HostArray, beside: Any) -> object:
        """A NumPy array's contents on the device of ``beside``, ready for use on any stream."""
        return data

    def download(self, array: Any) -> HostArray:
        """An array's contents as a NumPy array, which may share its memory."""
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        """The CUDA stream on which this library would now queue work for that GPU."""
        raise NotImplementedError


class NeedsFrontend(Exception):  # noqa: N818  # a signal to the caller, never seen by users
    """Raised for an array that is more than memory, whose call its framework has to run."""

    @property
    def framework(self) -> str:
        return str(self.args[0])


def read_only() -> ValueError:
    return ValueError("out is read-only; pass a writable array, or omit out to get a new one")


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
