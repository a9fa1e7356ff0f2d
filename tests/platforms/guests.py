"""A Python of another platform, run on this machine, with the project's wheel installed in it.

Each comes from conda-forge and lives in one folder, beside a copy of the tests. The package's
source is not copied, so the tests can only import what the wheel installed.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys

from testkit.helpers import ROOT

#: Wine 8 lacks a function that Python calls from 3.12 on.
PYTHON = "3.11"
TEST_TOOLS = ("pytest", "hypothesis", "mpmath", "psutil", "scipy")


class Guest:
    #: The programs of this machine that it needs, and its names in conda and in wheels' tags.
    programs: tuple[str, ...]
    subdir: str
    tags: tuple[str, ...]

    def __init__(self, folder):
        self.folder, self.prefix, self.work = folder, folder / "python", folder / "work"
        own = ("PYTHON", "PYTEST", "PIP_", "OPENBLAS_", "CUDNN_ACT_")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(own)}
        self.environment.pop("CI", None)  # a guest lacks torch, CuPy and OpenCL on purpose

    def python(self, *arguments, **options):
        return self.run(self.interpreter, *arguments, **options)

    def run(self, *command, status=0):
        """What a program of the guest prints."""
        return run(*command, cwd=self.work, env=self.environment, status=status)

    def copy_tests(self):
        skipped = shutil.ignore_patterns("__pycache__")
        for name in ("tests", "testkit", "docs"):  # the docs hold the error bounds
            shutil.copytree(ROOT / name, self.work / name, ignore=skipped, dirs_exist_ok=True)
        for name in ("conftest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, self.work)

    def _create(self, *packages):
        run(
            *("micromamba", "create", "--yes", "--prefix", self.prefix, "--platform", self.subdir),
            *("--root-prefix", self.folder / "conda", "--override-channels", "-c", "conda-forge"),
            *(f"python={PYTHON}", *packages),
            env={**os.environ, "CONDA_OVERRIDE_GLIBC": "2.28"},
        )

    def pip(self, *arguments):
        """This machine's pip, choosing the guest's wheels."""
        return run(
            *(sys.executable, "-m", "pip", *arguments, "--only-binary=:all:"),
            *(f"--python-version={PYTHON}", *(f"--platform={tag}" for tag in self.tags)),
        )


class Windows(Guest):
    programs, subdir, tags = ("micromamba", "wine", "wineserver"), "win-64", ("win_amd64",)

    def __init__(self, folder):
        super().__init__(folder)
        self.interpreter = self.prefix / "python.exe"
        self.command = (self.prefix / "Scripts" / "cudnn-act.exe",)
        self.environment.update(
            WINEPREFIX=str(folder / "wine"),
            WINEDEBUG="-all",
            WINEPATH=str(self.prefix / "Library" / "bin"),
            # No installers for .NET and a browser, and Microsoft's runtimes in place of Wine's.
            WINEDLLOVERRIDES="mscoree,mshtml=d;ucrtbase,vcomp140=n,b",
        )

    def create(self, wheel):
        self.copy_tests()
        self._create()
        self.run("winecfg", "-v", "win10")
        self.install(wheel, *TEST_TOOLS, "colorama")  # which pytest wants on Windows alone

    def install(self, *requirements):
        """Windows' own pip decides what each marker means, and makes ``cudnn-act.exe``."""
        self.pip("download", "--dest", self.work / "wheels", "pip", *requirements)
        (pip,) = (self.work / "wheels").glob("pip-*.whl")
        offline = ("--no-index", "--find-links=wheels", "--disable-pip-version-check")
        self.python(f"wheels/{pip.name}/pip", "install", "--no-compile", *offline, *requirements)

    def run(self, *command, **options):
        return super().run("wine", *command, **options)

    def close(self):
        run("wineserver", "--kill", env=self.environment, status=None)


class AArch64(Guest):
    programs, subdir = ("micromamba", "qemu-aarch64"), "linux-aarch64"
    tags = ("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64")

    def __init__(self, folder):
        super().__init__(folder)
        self.sysroot = self.prefix / "aarch64-conda-linux-gnu" / "sysroot"
        self.environment["QEMU_CPU"] = "neoverse-n1"
        self.interpreter = self.prefix / "bin" / "emulated"
        self.command = (
            self.interpreter,
            self.prefix / "lib/python3.11/site-packages/bin/cudnn-act",
        )

    def create(self, wheel):
        self.copy_tests()
        self._create("sysroot_linux-aarch64=2.28", "libstdcxx", "libgomp")
        packages = self.prefix / "lib" / f"python{PYTHON}" / "site-packages"
        self.pip("install", "--target", packages, wheel, *TEST_TOOLS)
        # Python takes this script for `sys.executable`, so its children are emulated too.
        emulator = (
            *("qemu-aarch64", "-L", self.sysroot, "-0", self.interpreter),
            self.prefix / "bin" / f"python{PYTHON}",
        )
        self.interpreter.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, emulator))} "$@"\n')
        self.interpreter.chmod(0o755)

    @contextlib.contextmanager
    def as_neoverse_v2(self):
        """Grace's core. Without `/proc/cpuinfo`, LLVM sees a generic one."""
        description, usual = self.sysroot / "proc" / "cpuinfo", self.environment
        description.parent.mkdir(exist_ok=True)
        features = "fp asimd fphp asimdhp atomics sve sve2 bf16"
        description.write_text(f"Features: {features}\nCPU implementer: 0x41\nCPU part: 0xd4f\n")
        self.environment = usual | {"QEMU_CPU": "max,sve128=on,pauth-impdef=on"}
        try:
            yield
        finally:
            self.environment = usual
            description.unlink()

    def close(self):
        """Nothing outlives an emulated process."""


def run(*command, status=0, **options):
    """What a program prints. It must exit with ``status``, unless that is None."""
    done = subprocess.run(
        command,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=1200,
        check=False,
        **options,
    )
    assert status in (None, done.returncode), f"status {done.returncode}:\n{done.stdout[-20_000:]}"
    return done.stdout
