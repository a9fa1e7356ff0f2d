"""The one place that chooses a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cudnn_act.backends.base import Backend
from cudnn_act.devices.base import Device
from cudnn_act.errors import BackendUnavailableError, shown

if TYPE_CHECKING:
    from cudnn_act.backends.cudnn.backend import Cudnn

#: In order of preference where a device has several.
NAMES = ("cudnn", "cuda", "opencl", "cpu")


class Choice(NamedTuple):
    name: str
    reason: str


@functools.cache
def backend(name: str) -> Backend:
    """Each is imported on first use, which keeps ``import cudnn_act`` quick."""
    if name == "cpu":
        from cudnn_act.backends.cpu import backend as cpu

        return cpu.BACKEND
    if name == "cuda":
        from cudnn_act.backends.cuda import backend as cuda

        return cuda.BACKEND
    if name == "opencl":
        from cudnn_act.backends.opencl import backend as opencl

        return opencl.BACKEND
    return cudnn()


def cudnn() -> Cudnn:
    from cudnn_act.backends.cudnn.backend import BACKEND

    return BACKEND


def available_backends() -> list[str]:
    """The backends that work here, among ``"cudnn"``, ``"cuda"``, ``"opencl"`` and ``"cpu"``.

    ``cudnn-act info`` says why one is missing and what to install.

    >>> "cpu" in ca.available_backends()
    True
    """
    return [name for name in NAMES if _problem(name) is None]


def _problem(name: str) -> str | None:
    try:
        backend(name).check()
    except BackendUnavailableError as error:
        return str(error)
    return None


def choose(
    device: Device, named: object, against_cudnn: Callable[[], str | None], *, dry: bool
) -> Choice:
    """Pick the backend for arrays on ``device``.

    ``against_cudnn`` gives the reason why cuDNN cannot take the call, if there is one. A ``dry``
    choice runs nothing, so it may name a backend that is absent or belongs to another device.
    """
    if named is None:
        if "cudnn" not in device.backends:
            return Choice(device.backends[0], f"the arrays are on {device}")
        if reason := against_cudnn() or _problem("cudnn"):
            return Choice("cuda", reason)
        return Choice("cudnn", "cuDNN has this mode and can take these arrays")
    if not isinstance(named, str) or named not in NAMES:
        raise ValueError(f"backend must be None or one of {NAMES}, got {shown(named)}")
    if not dry:
        backend(named).check()
        if named not in device.backends:
            raise ValueError(
                f"backend {named!r} cannot reach arrays on {device}; move them yourself, or use "
                f"backend={device.backends[-1]!r}"
            )
    if named == "cudnn" and (reason := against_cudnn()):
        raise ValueError(f"backend 'cudnn' cannot run this call: {reason}; use backend='cuda'")
    return Choice(named, "it was named in the call")
