"""The stages, in the order in which they run: what the others rest on comes first."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.gpu import programs, timings
from tools.gpu_report import probes, sections, smoke, suites
from tools.gpu_report.process import Setting
from tools.gpu_report.record import Result


class Stage(NamedTuple):
    #: The seconds after which it is cut short.
    limit: int
    run: Callable[[Setting], Result]


def _of(*groups: Sequence[sections.Section]) -> Callable[[Setting], Result]:
    return functools.partial(sections.run, groups)


_SMOKE = ([smoke.cudnn], [smoke.cuda, smoke.cpu, smoke.opencl], [smoke.torch], [smoke.jax])
_PROBES = (
    *(probes.largest_errors, probes.special_values, probes.backward_inputs, probes.coefficients),
    *(probes.blending, probes.capture, probes.other_modes, probes.bfloat16, probes.ranks),
)
_TIMINGS = (
    *(timings.compile_ahead, timings.bandwidth, timings.activations, timings.gradients),
    *(timings.call_cost, timings.channels, timings.sizes),
)

STAGES = {
    "smoke": Stage(50, _of(*_SMOKE)),
    "cudnn": Stage(60, _of(_PROBES)),
    "tests": Stage(300, suites.tests),
    "timings": Stage(240, _of(_TIMINGS)),
    "tuning": Stage(60, _of([timings.tuning])),
    "sanitizer": Stage(150, suites.sanitizer),
    "programs": Stage(240, _of([programs.programs])),
    "training": Stage(120, _of([programs.footprints])),
    "fused": Stage(400, _of([timings.fused])),
    "gradients": Stage(400, _of([timings.fused_gradients])),
    "compiled": Stage(240, _of([timings.against_torch_compile])),
    "exhaustive": Stage(400, suites.exhaustive),
}
