"""What ``op.bind`` and ``op.explain`` return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cudnn_act.arrays import library_of
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.operation import Blend, Operation, Values, as_given
from cudnn_act.calls.runner import Recipe
from cudnn_act.devices.base import StreamLike
from cudnn_act.support.owner import Unique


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
        fixed, arrays = runner.invariants, arguments.arrays
        for name, value in zip(operation.names, values, strict=True):
            if (library := library_of(value)) and library.is_copied(value):
                raise ValueError(
                    f"{name} has to be converted, so a plan would not see later changes to it; "
                    "bind a plain copy of it"
                )
        if not all(fixed.libraries[slot].mutable for slot in fixed.results):
            raise TypeError(
                "a plan rewrites its result, which a JAX array forbids; "
                "pass a NumPy or CuPy array as out="
            )
        self._run = runner.bind(arguments, stream)
        names = [*fixed.names, *["the result"] * len(runner.missing)]
        owned = list(zip(fixed.libraries, arrays, names, strict=True))
        # The runner owns the compiled code.
        self._keep = runner, [library.memory(array) for library, array, _ in owned]
        self._movable = [
            (library.storage_state, array, place, name)
            for library, array, name in owned
            if (place := library.storage_state(array)) is not None
        ]
        results = tuple(arrays[slot] for slot in fixed.results)
        result = results if fixed.is_tuple else results[0]
        self._out = result if out is None else as_given(out, result)

    @untraced
    def __call__(self, stream: StreamLike | None = None) -> Any:
        """Run on ``stream``, else on the one given to ``bind``, else on the current one."""
        for storage_state, array, place, name in self._movable:
            if storage_state(array) != place:
                raise ValueError(
                    f"{name} has been given other memory or another shape since this plan was "
                    "made, as by resize_, share_memory_, .data = or module.to; bind it again"
                )
        self._run(stream)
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
    source = "\n".join(command.backend.source(command.task) for command in recipe.commands)
    moved = sum(command.task.layout.bytes for command in recipe.commands)
    return Explanation(*recipe.choice, source, moved, flops(recipe))


def flops(recipe: Recipe) -> int:
    tasks = [command.task for command in recipe.commands]
    return sum(t.layout.size * (t.program.flops + len(t.layout.sums)) for t in tasks)
