"""Compiling LLVM IR for a CPU, and loading the result into this process."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from typing import Any, NamedTuple

from cudnn_act.errors import BackendUnavailableError


@functools.cache
def llvm() -> Any:
    if os.name != "posix":
        raise BackendUnavailableError("the CPU backend needs POSIX threads; use Linux or WSL")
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
def host() -> Target:
    binding = llvm()
    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@functools.cache
def _machine(target: Target) -> Any:
    architecture = llvm().Target.from_triple(target.triple)
    return architecture.create_target_machine(target.cpu, target.features, 2, "pic", "small")


def compile_object(source: str, target: Target, *, optimise: bool = False) -> bytes:
    """Kernels come out of the printer in final form, so only the runtime asks to be optimised."""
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


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's code and constants together, as the small code model needs, and
    # reports a missing symbol where the older linker would end the process.
    return llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


_serial = itertools.count()
#: Code that is no longer used. Collection can happen anywhere, also while another thread forks,
#: so LLVM is only told under the build lock, when the next object is linked.
_unused: list[Any] = []


class Code:
    """An object file, linked into this process. It stays there as long as this object."""

    def __init__(self, image: bytes, entry: str) -> None:
        _unused.clear()
        builder = llvm().JITLibraryBuilder().add_object_img(image).add_current_process()
        library = builder.export_symbol(entry).link(_linker(), f"{entry}{next(_serial)}")
        self.address: int = library[entry]
        weakref.finalize(self, _unused.append, library)
