"""What ``op.bind`` and ``op.explain`` return."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from cudnn_act.arrays import library_of
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.operation import Blend, Operation, Values, as_given
from cudnn_act.calls.recipe import Recipe
from cudnn_act.devices.base import StreamLike
from cudnn_act.owner import Unique


class Plan(Unique):
    """A call that is checked, compiled and configured, so that running it only launches.

    Made by ``op.bind``. It keeps its arrays alive and reads their current contents at each call.
    It is safe inside CUDA graph capture. Ordering against other streams is the caller's.

    >>> x = np.array([-1.0, 2.0])
    >>> plan = ca.relu.bind(x)
    >>> x[0] = 3.0
    >>> plan()
    array([3., 2.])
    """

    def __init__(
        self,
        operation: Operation,
        values: Values,
        out: object,
        stream: StreamLike | None,
        backend: str | None,
        blend: Blend = None,
    ) -> None:
        runner, arguments = operation.prepare(values, out, backend, blend)
        outline, arrays = runner.outline, arguments.arrays
        for name, value in zip(operation.names, values, strict=True):
            if (library := library_of(value)) and library.is_copied(value):
                raise ValueError(
                    f"{name} has to be converted, so a plan would not see later changes to it; "
                    "bind a plain copy of it"
                )
        if not all(outline.libraries[slot].mutable for slot in outline.results):
            raise TypeError(
                "a plan rewrites its result, which a JAX array forbids; "
                "pass a NumPy or CuPy array as out="
            )
        scalars = runner.check(arguments)
        self._borrow = functools.partial(outline.device.borrow, outline.clients, tuple(arrays))
        with self._borrow(stream) as queue:
            runner.allocate(arguments.pointers, arrays, queue)
            self._launches = [
                launch.bind(arguments.pointers, values, queue)
                for launch, values in zip(runner.launches, scalars, strict=False)
            ]
        names = [*outline.names, *["the result"] * len(runner.missing)]
        owned = list(zip(outline.libraries, arrays, names, strict=True))
        # The runner owns the compiled code.
        self._keep = runner, [library.memory(array) for library, array, _ in owned]
        self._movable = [
            (library.whereabouts, array, place, name)
            for library, array, name in owned
            if (place := library.whereabouts(array)) is not None
        ]
        self._stream = stream
        self._written = [
            functools.partial(written, arrays[slot])
            for slot in outline.results
            if (written := outline.libraries[slot].written)
        ]
        results = [arrays[slot] for slot in outline.results]
        self._out = (
            as_given(out, results) if outline.is_tuple else results[0] if out is None else out
        )

    @untraced
    def __call__(self, stream: StreamLike | None = None) -> Any:
        """Run on ``stream``, else on the one given to ``bind``, else on the current one."""
        for whereabouts, array, place, name in self._movable:
            if whereabouts(array) != place:
                raise ValueError(
                    f"{name} has been given other memory or another shape since this plan was "
                    "made, as by resize_, share_memory_, .data = or module.to; bind it again"
                )
        queue = self._borrow(self._stream if stream is None else stream)
        try:
            for written in self._written:
                written()
            for launch in self._launches:
                launch(queue)
        finally:
            queue.close()
        return self._out


@dataclass(frozen=True)
class Explanation:
    """How a call would run. Made by ``op.explain``."""

    backend: str
    #: Why that backend was chosen.
    reason: str
    #: The generated code, or the cuDNN call.
    source: str = field(repr=False)
    #: The memory traffic: every element read or written, once.
    bytes: int
    #: An estimate of the floating-point operations, an fma counting as two.
    flops: int

    def __str__(self) -> str:
        return (
            f"backend: {self.backend} ({self.reason})\n"
            f"bytes:   {self.bytes:,}\n"
            f"flops:   {self.flops:,}\n\n{self.source}"
        )


def explain(recipe: Recipe) -> Explanation:
    """Work that is done ahead on broadcast operands counts too, and its source comes first."""
    source = "\n".join(step.backend.source(step.task) for step in recipe.steps)
    moved = sum(step.task.layout.bytes for step in recipe.steps)
    return Explanation(*recipe.choice, source, moved, flops(recipe))


def flops(recipe: Recipe) -> int:
    return sum(task.layout.size * task.program.flops for _, task, _ in recipe.steps)
