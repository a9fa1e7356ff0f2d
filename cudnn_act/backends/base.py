"""The interface between a call and a backend."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudnn_act.backends.layout import Layout
from cudnn_act.formula.phases import ROW_BLOCK
from cudnn_act.formula.program import Program
from cudnn_act.support.sizes import ceil_div

#: The values of ``cudnnActivationMode_t`` that this library uses.
CUDNN_MODES = {"sigmoid": 0, "relu": 1, "tanh": 2, "clipped_relu": 3, "elu": 4, "identity": 5}
#: A part adds up its rows one after another. With no more than these, little accuracy is lost.
MOST_ROWS_IN_A_PART = 256


def consecutive_parts(rows: int, wanted: int) -> int:
    """About ``wanted`` parts, of which all but the last have equally many rows. None is empty."""
    return ceil_div(rows, min(ceil_div(rows, max(wanted, 1)), MOST_ROWS_IN_A_PART))


class Native(NamedTuple):
    """An op's counterpart among cuDNN's activation modes."""

    mode: str
    propagate_nan: bool = True
    #: Its input is the mode's result, which cuDNN's gradient is then given in place of x too.
    from_result: bool = False


class Task(NamedTuple):
    """One pass over memory: ``program``'s inputs and outputs are ``layout``'s operands, in order.

    The summed axes are dealt out to ``parts`` independent partial totals. Part ``p`` of a sum goes
    ``p * layout.kept`` elements after part 0.

    A backend that ``finishes_sums`` also takes outputs with one value for each total. Sum ``k`` is
    then that of input ``k``, and those outputs are computed with the totals in place of the inputs.

    A program that ``is_rowwise`` reduces or rotates the layout's last axis. Along that axis each
    operand is contiguous, or has one value per row. Its sums keep that axis, and the axes that they
    sum come just before it.
    """

    program: Program
    layout: Layout
    parts: int = 1
    #: The thread count of the library that owns the arrays, if it has such a setting.
    threads: Callable[[], int] | None = None
    #: The mode, if cuDNN runs it.
    native: Native | None = None
    #: Whether its sums are results that must stay accurate for any number of terms.
    compensated: bool = False

    @property
    def per_row(self) -> tuple[bool, ...]:
        """Of each operand, whether it has one value along the last axis."""
        return tuple(not operand.strides[-1] for operand in self.layout.operands)

    @property
    def rows(self) -> tuple[int, int]:
        """How many groups of rows have sums of their own, and how many rows are in each."""
        *outer, width = self.layout.shape
        groups = self.layout.kept // width if self.layout.sums else 1
        return groups, math.prod(outer) // groups


class Launch:
    """A task that is compiled and configured. It can be run by several threads at once."""

    def __call__(self, pointers: Sequence[int], scalars: Any, queue: Any) -> None:
        """Run on the arrays at ``pointers``, by slot. Scalars and queues are the backend's own."""
        raise NotImplementedError

    def bind(self, pointers: Sequence[int], scalars: Any, queue: Any) -> Callable[[Any], object]:
        """Do all that can be done ahead, writing to no array. The result takes a queue."""
        return functools.partial(self, pointers, scalars)


class Backend:
    """Runs tasks on one kind of device."""

    #: The most elements in a row that one kernel reduces. It is ``ROW_BLOCK`` or a small multiple.
    longest_row = ROW_BLOCK
    #: Whether the kernel that takes sums can go on to compute from them; see ``Task``.
    finishes_sums = False

    def check(self) -> str:
        """Describe what runs here, or raise ``BackendUnavailableError``."""
        raise NotImplementedError

    def source(self, task: Task) -> str:
        """The code that ``prepare`` would compile. Needs no device."""
        raise NotImplementedError

    def wants_one_order(self, layout: Layout) -> bool:
        """Whether a pass that sums is faster if its crossing inputs are first copied in tiles."""
        return False

    def group(self, layout: Layout) -> int:
        """0, or how many steps along the first axis to take together in a first pass of sums.

        That pass then sums over the groups alone, and so has longer rows to work with.
        """
        return 0

    def parts(self, layout: Layout) -> int:
        """How many partial totals to make. Depends on the layout alone, so that sums repeat."""
        raise NotImplementedError

    def row_parts(self, groups: int, rows: int, width: int, /) -> int:
        """``parts`` for a rowwise task, which has this many ``rows`` in each of its ``groups``."""
        raise NotImplementedError

    def prepare(self, task: Task, device: Any) -> Launch:
        """Compile a task. Its sizes may be symbolic, so the launch is made by ``sizes.later``."""
        raise NotImplementedError
