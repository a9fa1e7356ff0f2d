"""The ctypes binding to libcudnn 9. A test compares it with the library's own headers."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from typing import Any

from cudnn_act.backends import libraries
from cudnn_act.errors import BackendUnavailableError, CudnnError
from cudnn_act.support.caches import built_once

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}
NOT_PROPAGATE_NAN, PROPAGATE_NAN = 0, 1
TENSOR_NCHW = 0

#: Argument types of the functions that return a status. Handles and descriptors are ``void *``.
CHECKED = {
    "cudnnCreate": [POINTER(c_void_p)],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnCreateTensorDescriptor": [POINTER(c_void_p)],
    "cudnnSetTensor4dDescriptor": [c_void_p, *[c_int] * 6],
    "cudnnDestroyTensorDescriptor": [c_void_p],
    "cudnnCreateActivationDescriptor": [POINTER(c_void_p)],
    "cudnnSetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "cudnnDestroyActivationDescriptor": [c_void_p],
    "cudnnActivationForward": [c_void_p] * 8,
    "cudnnActivationBackward": [c_void_p] * 12,
}
#: Result and argument types of the others.
UNCHECKED = {
    "cudnnGetVersion": (c_size_t, []),
    "cudnnGetCudartVersion": (c_size_t, []),
    "cudnnGetErrorString": (c_char_p, [c_int]),
    "cudnnGetLastErrorString": (None, [c_char_p, c_size_t]),
}

#: The main library's file, and the folder of NVIDIA's wheel that holds it.
FILE, _FOLDER = ("cudnn64_9.dll", "bin") if sys.platform == "win32" else ("libcudnn.so.9", "lib")
_INSTALL = (
    "install the project's [cu12] or [cu13] extra, or reinstall nvidia-cudnn-cu12 or "
    "nvidia-cudnn-cu13 (only one of the two)"
)


class Library:
    """A libcudnn that is known to be whole."""

    def __init__(self, path: str) -> None:
        try:
            self.dll = ctypes.CDLL(path)
            statuses = {name: (c_int, arguments) for name, arguments in CHECKED.items()}
            for name, (result, arguments) in {**statuses, **UNCHECKED}.items():
                function = getattr(self.dll, name)
                function.restype, function.argtypes = result, arguments
        except (OSError, AttributeError) as error:
            raise BackendUnavailableError(f"{FILE} cannot be used ({error}); {_INSTALL}") from error
        # libcudnn opens its sub-libraries lazily, and most calls abort the process if one is
        # missing, cudnnGetErrorString among them. This call alone returns a status.
        probe = c_void_p()
        if status := self.dll.cudnnCreateActivationDescriptor(byref(probe)):
            raise BackendUnavailableError(
                f"{path} cannot load its sub-libraries (status {status}); {_INSTALL}"
            )
        self.call("cudnnDestroyActivationDescriptor", probe)

    def call(self, function: str, *args: Any) -> None:
        if status := getattr(self.dll, function)(*args):
            detail = ctypes.create_string_buffer(1024)
            self.dll.cudnnGetLastErrorString(detail, len(detail))
            name = self.dll.cudnnGetErrorString(status).decode()
            raise CudnnError(function, status, name, detail.value.decode(errors="replace").strip())

    def create(self, function: str) -> int:
        made = c_void_p()
        self.call(function, byref(made))
        return made.value or 0

    @property
    def version(self) -> str:
        major, rest = divmod(self.dll.cudnnGetVersion(), 10_000)
        return f"{major}.{rest // 100}.{rest % 100}"


def _locate() -> str:
    # A second copy would use the first one's sub-libraries, so share the one that torch loaded.
    if libraries.loaded(FILE):
        return FILE
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("cudnn").abs_path)
    except (ImportError, RuntimeError, OSError):
        pass
    # Pathfinder only knows cuDNN from version 1.7 on, and CuPy is content with an older one.
    wheels = (os.path.join(folder, "nvidia", "cudnn", _FOLDER, FILE) for folder in sys.path)
    path = next(filter(os.path.exists, wheels), FILE)
    if sys.platform == "win32" and path != FILE:  # there cuDNN looks for its parts on PATH
        os.environ["PATH"] = os.path.dirname(path) + os.pathsep + os.environ.get("PATH", "")
    return path


@built_once(None)
def _load() -> Library | str:
    try:
        return Library(_locate())
    except BackendUnavailableError as error:
        return str(error)


def library() -> Library:
    """The process's libcudnn. A failure is remembered too, because the search is slow."""
    loaded = _load()
    if isinstance(loaded, str):
        raise BackendUnavailableError(loaded)
    return loaded
