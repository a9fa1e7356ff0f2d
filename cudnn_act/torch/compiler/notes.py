"""What the backend has decided about some ops, and who hears of that.

The logger ``cudnn_act`` gets a note once, when it is made. An open ``report`` gets the note each
time that its ops run.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

_LOG = logging.getLogger("cudnn_act")
_SAID = set[object]()
#: The reports that are open.
REPORTS: list[Any] = []


class Note(NamedTuple):
    is_fused: bool
    #: The names of the ops, and the file and line of the last one.
    ops: str
    place: str
    #: Why they were left to torch, or what is special about their kernel.
    reason: str
    #: The bytes of their largest result, at the sizes for which they were compiled.
    size: int = 0

    def __str__(self) -> str:
        start = f"{'fused' if self.is_fused else 'left'} {self.ops}"
        end = f" ({self.reason})" if self.is_fused else f": {self.reason}"
        return start + f" at {self.place}" * bool(self.place) + end * bool(self.reason)


def shown(size: float) -> str:
    """A number of bytes."""
    for unit, step in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if size >= step:
            return f"{size / step:.1f} {unit}"
    return f"{size:.0f} B"


def say(notes: Iterable[Note]) -> None:
    """Log those that are new. The same note at another size is not."""
    if _LOG.isEnabledFor(logging.INFO):
        alike = collections.defaultdict[Note, list[Note]](list)
        for note in notes:
            alike[note._replace(size=0)].append(note)
        for key, found in alike.items():
            if key not in _SAID:
                _SAID.add(key)
                count, size = f"{len(found)} x " * (len(found) > 1), max(found).size
                _LOG.info("%s%s", key, f" [{count}{shown(size)}]" * bool(size))


def forget() -> None:
    """Have the log say everything anew."""
    _SAID.clear()


def tell(notes: Sequence[Note]) -> None:
    """Call this when the ops of these notes run."""
    for report in REPORTS:
        report.notes.update(notes)
