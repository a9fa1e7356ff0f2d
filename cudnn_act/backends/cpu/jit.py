"""Compiling LLVM IR for a CPU, and loading the result into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudnn_act.backends.cpu.builder import permanent
from cudnn_act.backends.cpu.compile_thread import on_compile_thread
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.formula.primitives import LIBRARY_CALLS

#: A linker keeps about 10 KiB for each object that it has ever linked, and takes 160 KiB itself.
#: So each is given this many objects, and goes when the last of them does.
_OBJECTS_PER_LINKER = 32


@functools.cache
@on_compile_thread
def llvm() -> Any:
    """llvmlite's binding. It may only be called on the compile thread."""
    try:
        from llvmlite import binding
    except (ImportError, OSError) as error:
        raise BackendUnavailableError(
            f"LLVM cannot be loaded ({error}); install llvmlite"
        ) from error
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


class Target(NamedTuple):
    """An instruction set, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "-windows-" in self.triple

    @property
    def vector_bits(self) -> int:
        return 512 if self.has("avx512bw") else 256 if self.has("avx") else 128

    @property
    def attributes(self) -> str:
        """The line that defines ``#0``, which every function has."""
        # Without the widths LLVM splits 512-bit vectors in two on most processors that have them.
        # Without the alignment, spills cross cache lines in one process and not in the next.
        widths = (f'"{key}-vector-width"="{self.vector_bits}"' for key in ("min-legal", "prefer"))
        return f'attributes #0 = {{ nounwind alignstack=64 "stackrealign" {" ".join(widths)} }}'


@functools.cache
@on_compile_thread
def host() -> Target:
    binding = llvm()
    # The linker handles ELF objects best, also when the code in them follows Windows' conventions.
    triple = binding.get_process_triple() + ("-elf" if sys.platform == "win32" else "")
    return Target(triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


@functools.cache
def _machine(target: Target) -> Any:
    # JITLink keeps an object's code and constants together, as the small code model needs.
    # llvmlite does not have it on Windows, and the older linker may put them far apart.
    model = ("static", "large") if target.is_windows else ("pic", "small")
    architecture = llvm().Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, 2, *model)


@on_compile_thread
def compile_object(source: str, target: Target, *, optimise: bool = False) -> bytes:
    """To ``optimise`` is to turn the variables of ``builder.py`` into registers, and no more."""
    binding, machine = llvm(), _machine(target)
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        if optimise:
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            options = binding.create_pipeline_tuning_options(0)
            passes.run(module, binding.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


@on_compile_thread
def check_execution() -> None:
    """LLVM ends the process if it cannot make memory executable, and that can change any time."""
    try:
        llvm().check_jit_execution()
    except OSError as error:
        windows = sys.platform == "win32"
        example = "Arbitrary Code Guard" if windows else "systemd's MemoryDenyWriteExecute"
        raise BackendUnavailableError(
            "this process may not make memory executable, which the CPU backend needs for the code "
            f"that it generates; lift the restriction, such as {example}"
        ) from error


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    return llvm().create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


def _maths_library() -> Iterator[tuple[str, int | None]]:
    """On Windows, where LLVM would find an old C runtime whose ``fma`` rounds twice, Python's."""
    if sys.platform == "win32":
        library = ctypes.CDLL("ucrtbase")
        for name in (*LIBRARY_CALLS, "fma", "floor", "ceil", "rint"):
            for each in (name, f"{name}f"):
                yield each, ctypes.cast(library[each], ctypes.c_void_p).value
    yield from ()


_serial = itertools.count()
#: Each loaded object with its linker, by a weak reference to its ``Code``.
_loaded: dict[weakref.ref[Code], tuple[Any, Any]] = permanent({})
#: The references that have died. That can happen on any thread, so LLVM is only told when the next
#: object is linked.
_unused: list[weakref.ref[Code]] = []


class Code:
    """An object file, linked into this process. It stays there as long as this object."""

    @on_compile_thread
    def __init__(self, image: bytes, entry: str, *others: str) -> None:
        while _unused:
            library, linker = _loaded.pop(_unused.pop())
            library.close()
        check_execution()
        builder = llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in _maths_library():
            builder.import_symbol(name, address)
        for name in (entry, *others):
            builder.export_symbol(name)
        serial = next(_serial)
        linker = _linker(serial // _OBJECTS_PER_LINKER)
        library = builder.link(linker, f"{entry}{serial}")
        _loaded[weakref.ref(self, _unused.append)] = library, linker
        self.addresses: dict[str, int] = {name: library[name] for name in (entry, *others)}
        #: The address of ``entry``.
        self.address = self.addresses[entry]
