"""Running generated CUDA source on the host: every thread of the real grid, built by g++."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import types
from pathlib import Path

from testkit.simulator.device import MACHINE, Violation

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "simulator"
HEADER = (HERE / "cuda_on_host.h").read_text()
FLAGS = "-std=c++17 -O1 -march=native -ffp-contract=off -fno-strict-aliasing -w -shared -fPIC"
#: Reading libstdc++, which no kernel uses, would take a fifth of the time.
LINKING = "-pipe -fno-exceptions -fcf-protection=none -nodefaultlibs -lm"

_TARGET_MARK = b"// compiled for "
_ASM = re.compile(r'asm\("(\S+) ([^"]*);" : (.*?)\);$', re.MULTILINE)


def _as_call(match):
    """Turn inline PTX into a call named after the instruction, with operands in PTX's order."""
    mnemonic, order, constraints = match.groups()
    operands = re.split(r'(?:[,:] )?"=?\w"', constraints)[1:]
    arguments = [operands[int(number)] for number in re.findall(r"%(\d)", order)]
    return f"ptx::{mnemonic.replace('.', '_')}({', '.join(arguments)});"


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:32]


def build(source, name, arch):
    """The library that runs one of a module's kernels. The others are checked, but not emitted."""
    source = source.replace('extern "C" __global__', "static inline")
    text = "\n".join(
        [
            f"#define __CUDA_ARCH__ {arch}",
            HEADER,
            # Without this the loader would merge the shared memory of different modules.
            f"namespace {{\n{_ASM.sub(_as_call, source)}\n}}",
            f"SIMULATE({name}, {str('__syncthreads' in source).lower()})",
            'extern "C" { int operands = OPERANDS, argument_bytes = sizeof(Arguments<Geometry>); }',
        ]
    )
    library = BUILD / f"{_digest((FLAGS + text).encode())}.so"
    if not library.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        temporary = library.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "g++"), *FLAGS.split(), "-xc++", "-", "-o", temporary]
        command += LINKING.split()
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Violation(done.stderr[:4000])
        temporary.replace(library)
    return ctypes.CDLL(str(library))


class Module:
    #: Tests lower this to run the code for GPUs before Ampere.
    arch = 900

    def __init__(self, image, capability):
        if not image.startswith(_TARGET_MARK):
            image = (BUILD / f"{_digest(image)}.cu").read_bytes()
        target, _, source = image.removeprefix(_TARGET_MARK).decode().partition("\n")
        if target.startswith("sm_") and target != f"sm_{capability}":
            raise Violation(f"code for {target} was loaded on a GPU that is sm_{capability}")
        self.library = functools.cache(functools.partial(build, source, arch=self.arch))

    def prepare(self, name, grid, block, parameters):
        """Copy the arguments now, as a launch does. Gives their addresses and the work."""
        library = self.library(name)
        operands, size = (
            ctypes.c_int.in_dll(library, each).value for each in ("operands", "argument_bytes")
        )
        arguments = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, size)
        function = getattr(library, f"simulate_{name}")
        function.restype = ctypes.c_char_p

        def action():
            first = max(grid[0] - MACHINE.last_blocks, 0)
            if complaint := function(arguments, *grid, block, MACHINE.descending, first):
                MACHINE.violations.append(Violation(f"{name}: {complaint.decode()}"))
            stores = ctypes.c_long.in_dll(library, "vector_stores")
            MACHINE.calls["vector stores"] += stores.value
            stores.value = 0

        return list((ctypes.c_size_t * operands).from_buffer_copy(arguments)), action


def install(real_nvrtc):
    """Remember which source each image came from.

    NVRTC takes twice as long as g++, and has tests of its own. So unless it is asked for, the
    source stands in for its own image.
    """
    from cudnn_act.backends.cuda import backend, nvrtc

    def compile_source(source, target):
        MACHINE.calls["compile"] += 1
        marked = _TARGET_MARK + f"{target}\n{source}".encode()
        if not backend.nvrtc.real:
            return marked
        image = nvrtc.compile_source(source, target)
        BUILD.mkdir(parents=True, exist_ok=True)
        (BUILD / f"{_digest(image)}.cu").write_bytes(marked)
        return image

    backend.nvrtc = types.SimpleNamespace(**{**vars(nvrtc), "compile_source": compile_source})
    backend.nvrtc.real = real_nvrtc
