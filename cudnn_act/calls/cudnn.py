"""Planning a call through cuDNN. Whether it may take one is decided here alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from cudnn_act.backends.base import Native, Task
from cudnn_act.backends.layout import Layout, collapse
from cudnn_act.calls import dispatch
from cudnn_act.calls.call import Call
from cudnn_act.calls.runner import Command
from cudnn_act.support.dtypes import DType

_X = 0  # the slot of an activation's input


def plan(call: Call, target: int, dy: int | None = None, y: int | None = None) -> list[Command]:
    """Choose the call's backend, for a result or a gradient. If it is cuDNN, give its commands."""
    native, named = call.definition.native, call.request.backend
    if native and native.from_result:
        y = _X

    def layout(*inputs: int, output: int = target) -> Layout:
        return collapse(Layout(call.shape, tuple(map(call.whole, inputs)), (call.whole(output),)))

    def refusal() -> str | None:
        if native is None or not call.arrays:
            return f"this library does not run {call.definition.name} through cuDNN"
        if call.number_dys:
            return "cuDNN takes dy only as an array"
        if dy is not None and y is None and named is None:
            return "cuDNN's gradient needs the forward result, which was not given"
        arrays = layout(_X) if dy is None else layout(y or _X, dy, _X)
        if reason := dispatch.cudnn().refusal(arrays, call.device):
            return reason
        alpha = call.request.alpha
        return None if alpha is None else _against_elu(alpha, call.arrays[_X].dtype, bool(named))

    call.choice = dispatch.choose(call.device, named, refusal, dry=call.request.dry)
    if call.choice.name != "cudnn":
        return []
    blends = call.request.blend is not None
    if dy is None:
        return [_command(call, layout(_X), blends)]
    if 0 in call.shape:
        return []
    first = []
    if y is None:
        y = call.allocate(call.results[0])
        first = [_command(call, layout(_X, output=y), blends=False)]
    return [*first, _command(call, layout(y, dy, _X), blends)]


def deciding_alpha(
    native: Native | None, numbers: Sequence[object], backend: object, has_y: bool
) -> float | None:
    """ELU's alpha, if cuDNN might take this gradient. Else None, so that all share one plan."""
    if native and native.mode == "elu" and numbers:
        offered = backend is None and (has_y or native.from_result)
        if offered or backend == "cudnn":
            return cast("float", numbers[0])
    return None


def _against_elu(alpha: float, dtype: DType, is_named: bool) -> str | None:
    """cuDNN's slope is 1 where ``y >= 0``, and otherwise ``y + alpha``. It never looks at ``x``.

    That needs a negative, finite ``y`` for a negative ``x``. At and just below 0, ``y`` is 0 for
    any alpha, so the slope there is right for an alpha of 1 alone. A caller who names cuDNN
    accepts its slope at the kink.
    """
    least = 2.0 ** (1 - dtype.bias)
    if not least <= alpha <= dtype.largest:
        return (
            "cuDNN takes ELU's slope from the sign of the result, which in "
            f"{dtype} needs an alpha from {least:.2g} to {dtype.largest:.5g}, got {alpha}"
        )
    if alpha != 1 and not is_named:
        return "cuDNN gives ELU the slope 1 at and just below 0, where it is alpha"
    return None


def _command(call: Call, layout: Layout, blends: bool) -> Command:
    cudnn, native, forward = dispatch.cudnn(), call.definition.native, call.trace.forward
    precision, factors = call.precision, 2 * (call.request.blend is not None)
    assert native is not None

    def scalars(numbers: Sequence[float]) -> object:
        forward.scalars.pack(numbers)  # for its checks: cuDNN accepts any coefficient
        rounded = list(map(precision.round, numbers))
        own, blend = rounded[: len(rounded) - factors], rounded[-2:] if blends else (1.0, 0.0)
        return cudnn.scalars(native, own, blend, precision)

    return Command(cudnn, Task(forward.program, layout, native=native), scalars)
