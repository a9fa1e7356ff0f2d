"""Show versions, devices, and whether each backend works."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform

import cudnn_act
from cudnn_act.calls import dispatch
from cudnn_act.devices import cuda
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.support import disk_cache

_PACKAGES = (
    *("numpy", "ml_dtypes", "llvmlite", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings"),
    *("nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "torch", "jax", "pyopencl", "onnx", "dask"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def versions() -> dict[str, str]:
    found = {"cudnn_act": cudnn_act.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def devices() -> dict[str, str]:
    found = {"host": f"{platform.system()} {platform.machine()}"}
    try:
        count = cuda.count()
    except BackendUnavailableError:
        return found
    for index in range(count):
        card = cuda.runtime().getDeviceProperties(index)
        found[f"GPU {index}"] = (
            f"{card['name'].decode()}, compute capability {card['major']}.{card['minor']}, "
            f"{card['totalGlobalMem'] / 2**30:.0f} GiB"
        )
    return found


def backends() -> dict[str, str]:
    found = {}
    for name in dispatch.NAMES:
        try:
            found[name] = f"works: {dispatch.backend(name).check()}"
        except BackendUnavailableError as error:
            found[name] = f"unavailable: {error}"
    return found


def run(arguments: argparse.Namespace) -> int:
    installed = versions()
    for title, rows in (("Versions", installed), ("Devices", devices()), ("Backends", backends())):
        print(title)
        for name, text in rows.items():
            print(f"  {name:<18} {text}")
    print(f"Kernel cache\n  {disk_cache.location()}")
    if {"nvidia-cudnn-cu12", "nvidia-cudnn-cu13"} <= installed.keys():
        print("Warning: the two cuDNN wheels overwrite each other; remove both and install one.")
    return 0
