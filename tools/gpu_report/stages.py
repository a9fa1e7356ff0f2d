"""The stages, and the three commands that run them. What the others rest on comes first."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.gpu import overview, programs, timings, tuning
from benchmarks.gpu.bench import Section
from tools.gpu_report import probes, sections, smoke, suites
from tools.gpu_report.process import Setting
from tools.gpu_report.record import Result


class Stage(NamedTuple):
    #: The seconds after which it is cut short. It also gets what the stages before it left over.
    limit: int
    run: Callable[[Setting], Result]


def _of(*groups: Sequence[Section]) -> Callable[[Setting], Result]:
    return functools.partial(sections.run, groups)


_SMOKE = ([smoke.cudnn], [smoke.cuda, smoke.cpu, smoke.opencl], [smoke.torch], [smoke.jax])
_OVERVIEW = (overview.descriptors, overview.fallback_kernels, overview.norm, overview.training_step)
_PROBES = (
    *(probes.largest_errors, probes.special_values, probes.backward_inputs, probes.coefficients),
    *(probes.blending, probes.capture, probes.other_modes, probes.bfloat16, probes.ranks),
)
_TIMINGS = (
    *(timings.compile_activations, timings.bandwidth, timings.activations, timings.gradients),
    *(timings.call_cost, timings.channels, timings.sizes),
)

STAGES = {
    "smoke": Stage(80, _of(*_SMOKE)),
    "overview": Stage(130, _of(_OVERVIEW)),
    "cudnn": Stage(30, _of(_PROBES)),
    "assumptions": Stage(100, suites.assumptions),
    "compiler": Stage(100, suites.compiler),
    "tests": Stage(120, suites.tests),
    "timings": Stage(160, _of(_TIMINGS)),
    "fused": Stage(280, _of([timings.compile_fusions, timings.fused_gradients, timings.fused])),
    "tuning": Stage(100, _of([tuning.row_tuning, tuning.elementwise_tuning])),
    "programs": Stage(150, _of([programs.programs])),
    "training": Stage(90, _of([programs.footprints])),
    "sanitizer": Stage(90, suites.sanitizer),
    "exhaustive": Stage(400, suites.exhaustive),
}

#: Each command ends within 10 minutes, and all three within 25. `exhaustive` only runs by name.
COMMANDS = {
    "first": ("smoke", "overview", "cudnn", "assumptions", "compiler", "tests"),
    "second": ("timings", "fused"),
    "third": ("tuning", "programs", "training", "sanitizer"),
}
