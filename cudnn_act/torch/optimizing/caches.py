"""Letting all blocks share a graph, though each has its own entry in transformers' key-value cache.

A block finds its entry by its attribute ``layer_idx``. Dynamo would fix that number, both as an
attribute of a module and as an index, and so make a graph for each block. So the attribute is
declared dynamic, and the cache's lists give the block's entry after a mere comparison.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import nn

#: Matches Dynamo's names for the attributes that must not be fixed.
DYNAMIC = r".*\.layer_idx$"


class _Entries:
    """Stands in for a list or a dict that has an entry for each layer."""

    def __init__(self, entries: Any, layer_idx: int) -> None:
        self.entries, self.layer_idx, self.own = entries, layer_idx, entries[layer_idx]

    def __getitem__(self, index: int) -> Any:
        return self.own if index == self.layer_idx else self.entries[index]

    def __setitem__(self, index: int, value: object) -> None:
        if index == self.layer_idx:
            self.own = value
        else:
            self.entries[index] = value

    def get(self, index: int, default: object = None) -> Any:
        return self.own if index == self.layer_idx else self.entries.get(index, default)

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Any]:
        yield from self.entries

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entries, name)


@contextlib.contextmanager
def focused(block: nn.Module, arguments: Iterable[object]) -> Iterator[bool]:
    """In this context, the caches among a block's arguments have stand-ins for their lists.

    It gives False if the block has yet to add its entry, for which it needs a graph of its own.
    """
    lists = [each for argument in arguments for each in _lists_in(argument)]
    indices = (vars(each).get("layer_idx") for each in block.modules()) if lists else ()
    index = next((each for each in indices if type(each) is int), None)
    if index is None or not all(index in _indices(fields[name]) for fields, name in lists):
        yield index is None
        return
    stand_ins = [_Entries(fields[name], index) for fields, name in lists]
    for (fields, name), stand_in in zip(lists, stand_ins, strict=True):
        fields[name] = stand_in
    try:
        yield True
    finally:
        for (fields, name), stand_in in zip(lists, stand_ins, strict=True):
            stand_in.entries[index] = stand_in.own
            fields[name] = stand_in.entries


def _indices(entries: list[object] | dict[int, object]) -> Container[int]:
    return entries if isinstance(entries, dict) else range(len(entries))


def _lists_in(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Each list of a cache and of the caches in it, as its owner's ``vars`` and its name."""
    if hasattr(type(value), "get_seq_length"):
        for name, field in vars(value).items():
            # The second is a dict, in the cache of an encoder and a decoder.
            if name in ("layers", "is_updated") and type(field) in (list, dict):
                yield vars(value), name
            yield from _lists_in(field)
