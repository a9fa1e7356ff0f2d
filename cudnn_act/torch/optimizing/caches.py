"""Letting all blocks share a graph, though each has its own entry in transformers' key-value cache.

A block finds its entry by its attribute ``layer_idx``. Dynamo would fix that number, both as an
attribute of a module and as an index, and so make a graph for each block. So the attribute is
declared dynamic, and the cache's lists give the block's entry after a mere comparison.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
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
        return iter(self.entries)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entries, name)


@contextlib.contextmanager
def focused(block: nn.Module, arguments: Iterable[object]) -> Iterator[None]:
    """In this context, the caches among a block's arguments have stand-ins for their lists."""
    places = [place for argument in arguments for place in _lists_in(argument)]
    indices = (vars(each).get("layer_idx") for each in block.modules()) if places else ()
    index = next((each for each in indices if type(each) is int), None)
    swapped = []
    for fields, name in places:
        entries = fields[name]
        if index in (entries if type(entries) is dict else range(len(entries))):
            fields[name] = _Entries(entries, index)
            swapped.append((fields, name, fields[name]))
    try:
        yield
    finally:
        for fields, name, stand_in in reversed(swapped):
            stand_in.entries[index] = stand_in.own
            if fields[name] is stand_in:
                fields[name] = stand_in.entries


def _lists_in(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Each list and dict of a cache and of the caches in it, as the owner's ``vars`` and a name."""
    if hasattr(type(value), "get_seq_length"):
        for name, field in vars(value).items():
            if name in ("layers", "is_updated") and type(field) in (list, dict):
                yield vars(value), name
            yield from _lists_in(field)
