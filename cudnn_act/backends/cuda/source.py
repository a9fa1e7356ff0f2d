"""Assembling a module's CUDA source from a program, its operands and a skeleton."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from cudnn_act.backends.c_printer import print_statements, storage, template
from cudnn_act.backends.cuda.form import EntryPoint, Form, Tuning
from cudnn_act.formula.program import Program

#: From this many operations per element on, unrolled copies cost more in code than they gain.
_HEAVY_FLOPS, _HUGE_FLOPS = 120, 600


class Signature(NamedTuple):
    """All that a module's source depends on. Sizes, addresses and numbers are not among it."""

    program: Program
    form: Form
    tuning: Tuning

    @property
    def block(self) -> int:
        return self.tuning.block

    def in_flight(self, entry: EntryPoint) -> int:
        """Vectors per thread: enough bytes on their way to cover the memory's latency."""
        if self.form.tile:
            return max(self.form.tile**2 // entry.lanes // self.tuning.block, 1)
        # Shifted vectors that also straddle rows leave no registers for a second.
        if self.program.flops >= _HEAVY_FLOPS or (self.form.shifts and entry.straddle):
            return 1
        narrow = 2 if entry.lanes < self.form.lanes else 1
        return max(self.tuning.vectors * narrow // self.form.streams, 1)


def _print_entry(signature: Signature, entry: EntryPoint) -> str:
    # Left alone, ptxas aims for full occupancy and gets there by sinking each load to its first
    # use. Asking for fewer resident threads gives it the registers to keep the loads together.
    program, form, tuning = signature
    in_flight = signature.in_flight(entry)
    modest = in_flight > 1 and not form.sums and program.precision.width == 32
    resident = tuning.resident * 3 // 4 if form.shifts else tuning.resident  # see `load_shifted`
    blocks = max(resident // tuning.block, 1) if modest else 1
    return (
        f'extern "C" __global__ void __launch_bounds__(BLOCK, {blocks})\n'
        f"{entry.name}(const Arguments<Geometry> a) {{\n"
        f"  kernel<{entry.lanes}, {in_flight}, {str(entry.straddle).lower()}>(a);\n}}\n"
    )


def print_module(signature: Signature) -> str:
    program, form, tuning = signature
    calls = any(step.op.startswith("library") for step in program.instructions)
    skeleton = "summing.cu" if form.sums else "tiled.cu" if form.tile else "elementwise.cu"
    return f"""\
{print_prelude(program, form)}
struct Formula : Library {{
{print_operator(program)}
}};

{print_operands(program, form, tuning.block, tuning.streaming)}\
constexpr int TILE = {form.tile};
constexpr bool SKINNY = {str(form.is_skinny).lower()};
constexpr bool SHIFTS = {str(form.shifts).lower()};
constexpr bool CALLS_LIBRARY = {str(calls).lower()};
constexpr bool INNER_SUMMED = {str(form.inner_summed).lower()};
constexpr bool COMPENSATED = {str(form.compensated).lower()};

{template("cuda/operands.cuh")}
{template("cuda/process.cuh")}
{template("cuda/" + skeleton)}
{"".join(_print_entry(signature, entry) for entry in form.entries)}"""


def print_prelude(program: Program, form: Form) -> str:
    single = program.precision.width == 32
    return f"""\
using real = {"float" if single else "double"};
using bits = unsigned {"int" if single else "long long"};
using Index = {"long long" if form.is_large else "unsigned int"};

{template("cuda/prelude.cuh")}
// This kernel's formula and operands.
"""


def print_operator(program: Program) -> str:
    """A program as a member of a struct."""
    inline = "INLINE" if program.flops < _HUGE_FLOPS else "__device__ __noinline__"
    return f"""\
  {inline} void operator()(const real* in, const real* uniforms, real* out) {{
{textwrap.indent(print_statements(program), "  ")}
  }}"""


def print_operands(program: Program, form: Form, block: int, streaming: bool) -> str:
    """The constants that operands.cuh needs."""
    inputs, outputs = form.widths
    seconds = [
        len(group) + group[:n].count(2) if width == 2 else 0
        for group in form.widths
        for n, width in enumerate(group)
    ]
    return f"""\
constexpr int INPUTS = {len(inputs)}, OUTPUTS = {len(outputs)}, SUMS = {form.sums};
constexpr int UNIFORMS = {program.uniforms}, RANK = {form.rank}, BLOCK = {block};
constexpr bool STREAMING = {str(streaming).lower()};
constexpr Type TYPES[] = {{{", ".join(map(storage, form.dtypes))}}};
constexpr int WIDEST = {1 + any(seconds)};
constexpr int SECONDS[] = {{{", ".join(map(str, seconds + [0] * form.sums))}}};
constexpr Access ACCESSES[] = {{{", ".join(access.name for access in form.accesses)}}};
"""
