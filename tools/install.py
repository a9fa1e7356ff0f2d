"""Make a development environment: `.venv`, or `.venv-oldest` or `.venv-newest` for `make versions`.

cuDNN's cu12 and cu13 wheels install to the same paths, and a CUDA build of torch brings one of
them. So torch goes in first, and the project's CUDA extra follows whichever it brought.
"""

import argparse
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

#: Each environment's folder and the versions that it is held to, torch first.
PINS = {
    ".venv": ["torch==2.13.0"],
    ".venv-oldest": ["torch==2.11.0", "jax==0.10.0", "numpy==2.1.2", "llvmlite==0.45.*"],
    ".venv-newest": ["torch==2.16.*", "jax==0.12.*"],
}
#: The simulated device leans on private parts of CuPy, which are known for these versions.
CUPY = "cupy-cuda{}x>=14.2,<14.4"


def newest_python() -> str:
    names = [f"python3.{minor}" for minor in range(20, 10, -1)]
    folders = sorted(Path(sys.base_prefix).parent.glob("3.*/bin"))  # pyenv's other versions
    found = (shutil.which(name, path=path) for name in names for path in (*folders, None))
    return next(
        path
        for path in (*filter(None, found), sys.executable)
        if not subprocess.run([path, "-V"], capture_output=True, check=False).returncode
    )


def cudnn_flavours(folder: str) -> list[int]:
    wheels = "lib/*/site-packages/nvidia_cudnn_cu{}-*.dist-info"
    return [major for major in (12, 13) if any(Path(folder).glob(wheels.format(major)))]


def install(folder: str) -> None:
    python = newest_python() if folder == ".venv-newest" else sys.executable
    subprocess.run([python, "-m", "venv", folder], check=True)
    pip = [f"{folder}/bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, PINS[folder][0]], check=True)
    major = max(cudnn_flavours(folder), default=12)
    tools = tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]["dev"]
    project = ["--editable", f".[cu{major},opencl,onnx]"]
    subprocess.run([*pip, *PINS[folder], CUPY.format(major), *tools, *project], check=True)
    if cudnn_flavours(folder) != [major]:
        sys.exit("both cuDNN wheels are installed, and they overwrite each other: run `make clean`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", choices=PINS)
    install(parser.parse_args().folder)
