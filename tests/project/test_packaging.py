"""What a user gets from the wheel, the sdist and a git URL, in clean environments elsewhere.

These install from the package index, so they run with `make packaging`, and in CI.
"""

import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

import cudnn_act as ca
from testkit.helpers import ROOT
from tools.install import newest_python

pytestmark = pytest.mark.packaging

MAIN_JOB = """
import sys, ml_dtypes, numpy as np, cudnn_act as ca
assert ca.__file__.startswith(sys.prefix)
x = np.linspace(-3, 3, 1001, dtype=np.float32)
with ca.Stream() as s, ca.ActivationDescriptor("celu", alpha=2.0) as act:
    y = act.forward(x, stream=s)
for _ in range(3):  # a replay depends on the ABI of this Python and this NumPy
    assert (ca.celu(x, 2.0) == y).all()
assert ca.celu._operation.replays._recordings
np.testing.assert_allclose(y, np.where(x > 0, x, 2 * np.expm1(x / 2)), rtol=1e-6)
assert "__global__" in ca.celu.explain(x, backend="cuda").source
assert "kernel" in ca.celu.explain(x, backend="opencl").source
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def install(folder, *requirements, interpreter=sys.executable):
    run(interpreter, "-m", "venv", "--without-pip", "env", cwd=folder)
    python = folder / "env" / "bin" / "python"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", *requirements, cwd=folder)
    run(python, "-c", MAIN_JOB, cwd=folder)
    assert re.search(r"cpu +ok", run(python.with_name("cudnn-act"), "check", cwd=folder))
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which is thereby tested too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, cwd=ROOT)
    assert list(folder.glob("*.tar.gz"))
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_package_whole_and_nothing_else(wheel):
    shipped = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    files = (path for path in (ROOT / "cudnn_act").rglob("*") if path.is_file())
    assert shipped == {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    assert {"cudnn_act/py.typed", "cudnn_act/backends/cuda/elementwise.cu"} <= shipped


def test_the_wheel_runs_on_the_newest_python_and_mypy_sees_its_signatures(wheel, tmp_path):
    check_types(install(tmp_path, wheel, interpreter=newest_python()), tmp_path)


def test_a_git_url_installs_with_the_lowest_supported_dependencies(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [requirement.replace(">=", "==") for requirement in declared]
    install(tmp_path, f"git+{ROOT.as_uri()}", *lowest)


def check_types(interpreter, folder):
    """A user's program: each right call passes and each line marked `wrong` is reported."""
    lines = ["import numpy as np", "import cudnn_act as ca", "x = np.ones(3)"]
    for name in ca.ops.__all__:
        own = getattr(ca, name)._definition.signature.parameters.values()
        call = ", ".join(
            f"{p.name}={'x' if p.default is p.empty else repr(p.default)}" for p in own
        )
        call = call.replace("inf", "np.inf")
        lines += [f"ca.{name}({call}, out=x)", f"ca.{name}.backward(x, {call}, wrt='x')"]
        lines += [f"ca.{name}({call}, alpah=1)  # wrong", f"ca.{name}.bind()  # wrong"]
    lines += ["ca.gelu(x, 'fast')  # wrong", "ca.celu(x, 'one')  # wrong", "op: ca.Op = ca.celu"]
    lines += ["ca.celu(x, np.float32(2))", "n: str = ca.relu.explain(x).bytes  # wrong"]
    for method in ("celu(", "celu.backward(x, ", "celu.bind(", "celu.explain("):
        lines += [f"ca.{method}x, 2.0, out=x, stream=None, backend='cpu')"]
        lines += [f"ca.{method}x, backend=0)  # wrong", f"ca.{method}x, stream='one')  # wrong"]
    lines += ["ca.celu(x, wrt='x')  # wrong", "ca.celu.backward(x, x, wrt=0)  # wrong"]
    (folder / "user.py").write_text("\n".join(lines))
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        f"--python-executable={interpreter}",
        "user.py",
    ]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    reported = {int(n) for n in re.findall(r"^user\.py:(\d+): error", report.stdout, re.MULTILINE)}
    assert reported == {n for n, line in enumerate(lines, 1) if "wrong" in line}, report.stdout
