"""A short cut for repeated calls: compiled code that does what the runner did, without Python.

A kernel that sweeps the L2 cache evicts the interpreter, whose checks then take several times as
long as in a tight loop: a quarter of a ``relu`` on 1 MiB. So once a call has been made twice, the
runner's work is recorded under a fingerprint of the arguments. Compiled code follows the recording
from then on. It decides nothing and refuses nothing, so all errors come from the runner, or from
the runner's own check of a loss's labels, which it calls.

On a GPU the launch needs Python. There the compiled code only finds the runner and checks for
overlaps, which spares describing the arguments, and then calls ``Runner.launch``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cudnn_act.calls.arguments import Arguments
from cudnn_act.calls.planning import CAPACITY
from cudnn_act.calls.runner import Runner
from cudnn_act.support.caches import Memo


class Replays:
    """The recorded calls of one operation."""

    def __init__(self) -> None:
        self._seen: Memo[tuple[object, ...], bool] = Memo(CAPACITY)
        self._recordings: Memo[bytes, object] = Memo(CAPACITY)
        #: ``run(stream, descriptor, *call)`` gives a recorded call's result. For any other call it
        #: gives None, and has done nothing.
        self.run: Callable[..., Any] = _nothing_recorded
        #: The same, but it takes tensors for plain memory. The caller sees to autograd and tracers.
        self.run_plain: Callable[..., Any] = _nothing_recorded

    def note(self, call: tuple[object, ...], runner: Runner, arguments: Arguments) -> None:
        """``call`` has passed the runner's checks. Record it, if it has been seen before."""
        if not runner.invariants.is_replayable:
            return
        sign = (id(runner), *arguments.numbers)
        if sign not in self._seen:
            self._seen.remember(sign, True)
            return
        from cudnn_act.calls.replay import fingerprint, recording  # these load LLVM

        if (compiled := recording.compiled()) is None:
            return
        for library in runner.invariants.clients:
            if library.reader:
                fingerprint.admit(library.reader)
        key = compiled.key(None, None, *call)
        if key is not None and key not in self._recordings:
            self._recordings.remember(key, recording.record(call, runner, arguments))
            if self.run is _nothing_recorded:
                self.run = compiled.player(self._recordings)
                self.run_plain = compiled.plain_player(self._recordings)

    def clear(self) -> None:
        self._recordings.clear()


def _nothing_recorded(*call: object) -> None:
    return None
