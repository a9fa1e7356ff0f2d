"""Fill the development environment: `make test` runs this with the new environment's Python.

cuDNN's cu12 and cu13 wheels install to the same paths, and a CUDA build of torch brings one of
them. So torch goes in first, and the project's CUDA extra follows whichever it brought.
"""

import importlib.metadata
import subprocess
import sys
import tomllib
from pathlib import Path

TORCH = "torch==2.13.0"
#: The simulated device leans on private parts of CuPy, which are known for these versions.
CUPY = "cupy-cuda{}x>=14.2,<14.4"


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    subprocess.run(command, check=True)


def cudnn_flavours():
    names = {distribution.name for distribution in importlib.metadata.distributions()}
    return [major for major in (12, 13) if f"nvidia-cudnn-cu{major}" in names]


def main():
    pip(TORCH)
    importlib.invalidate_caches()
    major = max(cudnn_flavours(), default=12)
    tools = tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["dev"]
    pip(TORCH, CUPY.format(major), *tools, "--editable", f".[cu{major},opencl,onnx]")
    importlib.invalidate_caches()
    if cudnn_flavours() != [major]:
        sys.exit("both cuDNN wheels are installed, and they overwrite each other: run `make clean`")


if __name__ == "__main__":
    main()
