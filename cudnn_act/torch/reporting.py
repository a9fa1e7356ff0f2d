"""``report``: what training steps hold for their backward passes, and what the backend did."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import os
import re
import sys
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cudnn_act.arrays import torch_internals
from cudnn_act.torch.compiler import notes
from cudnn_act.torch.compiler.emit.recomputing import Pack, Packed, usual_pack
from cudnn_act.torch.compiler.notes import Note, shown

#: The most rows in each of a printed report's lists, and the most characters in a row.
_ROWS, _WIDTH = 6, 160


class _Block:
    """A piece of memory that is held or dropped. It counts for as long as this object lives."""


class _Saved(NamedTuple):
    packed: Packed
    block: _Block | None

    def __call__(self) -> Tensor:
        return self.packed()


class Report:
    """What ``report`` has measured. Print it to see all of that."""

    def __init__(self) -> None:
        #: The most bytes that autograd held at any time, parameters aside.
        self.held = 0
        #: The bytes that it would have held too at that time, but which were recomputed.
        self.dropped = 0
        #: How often each region ran, and each op that was left to torch.
        self.notes = collections.Counter[Note]()
        #: The bytes that are now held for each module and kind of tensor. None is for the dropped.
        self._now = collections.Counter[tuple[str, str] | None]()
        self._at_peak = self._now.copy()
        self._held_now, self._is_at_peak = 0, False
        self._blocks = weakref.WeakValueDictionary[int, _Block]()
        #: For each outermost module, its submodules' names and its parameters' storages.
        self._models = weakref.WeakKeyDictionary[nn.Module, tuple[dict[int, str], set[int]]]()

    def drop(self, recomputation: object, size: int) -> None:
        """Count a dropped tensor, for as long as its recomputation lives."""
        self._count(None, size)
        weakref.finalize(recomputation, self._count, None, -size)

    def _pack(self, usual: Pack, tensor: Tensor) -> _Saved:
        return _Saved(usual(tensor), self._hold(tensor))

    def _hold(self, tensor: Tensor) -> _Block | None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
        memory = tensor.untyped_storage() if is_plain else tensor
        module, parameters = self._caller()
        if id(memory) in parameters or isinstance(torch_internals.base_of(tensor), nn.Parameter):
            return None
        if (block := self._blocks.get(id(memory))) is None:
            block = self._blocks[id(memory)] = _Block()
            weakref.finalize(memory, self._blocks.pop, id(memory), None)  # the id may be used again
            shape = "nested" if tensor.is_nested else list(tensor.shape)
            key = module, f"{str(tensor.dtype).removeprefix('torch.')} {shape}"
            size = (
                tensor.untyped_storage().nbytes() if is_plain else tensor.numel() * tensor.itemsize
            )
            self._count(key, size)
            weakref.finalize(block, self._count, key, -size)
        return block

    def _count(self, key: tuple[str, str] | None, size: int) -> None:
        if size < 0:
            self._note_the_peak()
        self._now[key] += size
        self._held_now += size if key else 0
        if size > 0 and self._held_now >= self.held:
            self.held, self.dropped, self._is_at_peak = self._held_now, self._now[None], True

    def _note_the_peak(self) -> None:
        if self._is_at_peak:
            self._at_peak, self._is_at_peak = self._now.copy(), False

    def _caller(self) -> tuple[str, set[int]]:
        """The name of the module that is running, and the storages of its model's parameters."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        modules = [f.f_locals["self"] for f in frames if f.f_code is nn.Module.__call__.__code__]
        if not modules:
            return "(outside any module)", set()
        if (model := modules[-1]) not in self._models:
            names = {
                id(each): re.sub(r"\b\d+\b", "*", name) for name, each in model.named_modules()
            }
            plain = (each for each in model.parameters() if type(each) is nn.Parameter)
            dense = (each for each in plain if each.layout is torch.strided)
            self._models[model] = names, {id(each.untyped_storage()) for each in dense}
        names, parameters = self._models[model]
        return names.get(id(modules[0])) or type(modules[0]).__name__, parameters

    def __str__(self) -> str:
        self._note_the_peak()
        held = [(size, "", key[0], key[1]) for key, size in self._at_peak.items() if key and size]
        lines = [
            f"Held for backward: {shown(self.held)}. Dropped and recomputed: {shown(self.dropped)}."
        ]
        lines += _listing("Largest held tensors, by module", held)
        for title, is_fused in ("Fused regions", True), ("Left to torch", False):
            sizes, counts = collections.Counter[Any](), collections.Counter[Any]()
            for note, count in self.notes.items():
                if note.is_fused is is_fused:
                    key = f"{_short(note.ops)} {os.path.basename(note.place)}".strip(), note.reason
                    sizes[key] += note.size * count
                    counts[key] += count
            lines += _listing(title, [(sizes[k], f"{n} x ", k[0], k[1]) for k, n in counts.items()])
        return "\n".join(lines + ["No compiled code ran."] * (not self.notes))


def _short(ops: str) -> str:
    """A long list of ops without its middle."""
    names = ops.split(", ")
    return ", ".join([*names[:3], "...", *names[-3:]] if len(names) > 7 else names)


def _listing(title: str, rows: Sequence[tuple[int, str, str, str]]) -> list[str]:
    """Each row has its bytes, its count, what it is and a remark. One without bytes comes first."""
    rows = sorted(rows, key=lambda row: -(row[0] or sys.maxsize))
    lines = [
        f"{shown(size) if size else '':>10}  {count}{what}{f': {remark}' * bool(remark)}"[:_WIDTH]
        for size, count, what, remark in rows[:_ROWS]
    ]
    if rest := rows[_ROWS:]:
        lines.append(f"{shown(sum(row[0] for row in rest)):>10}  in {len(rest)} more")
    return [f"{title}:", *lines] if rows else []


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Measure the training steps inside this context. The model need not be compiled.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    >>> with report() as found:
    ...     model(torch.ones(4, 8)).sum().backward()
    >>> found.held, found.dropped
    (256, 0)
    """
    found = Report()
    pack = functools.partial(found._pack, usual_pack(torch_internals.saved_hooks()))
    notes.REPORTS.append(found)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, operator.call):
            yield found
    finally:
        notes.REPORTS.remove(found)


torch_internals.never_compile(
    each.__code__ for each in (Report._pack, Report._count, _Saved.__call__)
)
