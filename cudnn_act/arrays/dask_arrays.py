"""Dask arrays, which have no memory yet. Only their blocks do."""

from __future__ import annotations

from typing import Any

import numpy as np

from cudnn_act.arrays import library_of
from cudnn_act.arrays.base import ArrayLibrary, HostArray, NeedsFrontend, View


class Dask(ArrayLibrary):
    def view(self, array: object, write: bool) -> View:
        raise NeedsFrontend("dask")

    def locate(self, array: object) -> object:
        return _library_of_blocks(array).locate(empty_block(array))

    def upload(self, data: HostArray, beside: object) -> object:
        return _library_of_blocks(beside).upload(data, empty_block(beside))

    def download(self, array: Any) -> HostArray:
        return _library_of_blocks(array).download(as_array(array.compute()))


def empty_block(array: object) -> object:
    """An array of its blocks' kind and dtype, of one axis and no elements."""
    import dask.array

    return dask.array.utils.meta_from_array(array, 1)  # type: ignore[no-untyped-call]


def as_array(block: object) -> object:
    """A block without axes may be a NumPy scalar, which an op would take for a number."""
    return np.asarray(block) if isinstance(block, np.generic) else block


def _library_of_blocks(array: object) -> ArrayLibrary:
    if (library := library_of(block := empty_block(array))) is None:
        raise TypeError(
            f"Dask blocks of type {type(block).__name__} are not supported; "
            "convert them to NumPy or CuPy arrays with map_blocks"
        )
    return library


LIBRARY = Dask()
