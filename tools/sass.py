"""Compile a call's CUDA source with the real NVRTC and read its machine code. Needs no GPU."""

import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fusions import Case
from cudnn_act.backends.base import Task
from cudnn_act.backends.cuda import nvrtc, rows
from cudnn_act.backends.cuda.backend import BACKEND, geometry_of, source_of
from cudnn_act.backends.interleaving import paired_up
from testkit.helpers import ROOT, backward_recipe

_BRANCH = re.compile(r"(@!?U?P\d )?BRA(?:\.\w+)? (!?U?P\d, )?`\((\S+)\)")


class Kernel(NamedTuple):
    instructions: list[str]
    lanes: int
    #: The vectors of a thread. In a row kernel it is their mean, as some threads may have none.
    in_flight: float
    #: The position of the instruction after each label.
    labels: dict[str, int]
    #: Whether a thread goes round its loop many times, as in the kernels that sum.
    loops: bool

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, line)) for line in self.instructions)

    @property
    def registers(self) -> int:
        """Those of a thread. Two more than the code names are reserved."""
        return max(map(int, re.findall(r"\bR(\d+)", " ".join(self.instructions)))) + 3

    @property
    def hot_path(self) -> "Kernel":
        """What a thread runs for one turn of the first loop that moves data.

        Unless it loops, a thread usually takes one turn, so the set-up before the loop counts too.
        Every conditional block counts, but for those that only call a slow path.
        """
        path: list[int] = []
        position = 0
        while True:
            path.append(position)
            if self.instructions[position] == "EXIT":  # a row kernel without sums has no loop
                target = 0
                break
            branch, position = _BRANCH.match(self.instructions[position]), position + 1
            if branch:
                target = self.labels[branch[3]]
                skipped = "\n".join(self.instructions[position:target])
                if target in path:
                    break
                if not (branch[1] or branch[2]) or ("CALL" in skipped and "LDG" not in skipped):
                    position = target
        start = path.index(target) if self.loops else 0
        return self._replace(instructions=[self.instructions[n] for n in path[start:]])

    @property
    def per_element(self) -> float:
        return len(self.hot_path.instructions) / (self.lanes * self.in_flight)


def find_tool(name: str) -> str | None:
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    return find_nvidia_binary_utility(name) or shutil.which(name)


def _listing(source: str, target: str) -> str:
    """Kept in build/, because most kernels are the same from one run of the tests to the next."""
    key = "\n".join([nvrtc.version(), *nvrtc.OPTIONS, target, source])
    path = ROOT / "build" / "sass" / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            image, text = Path(folder, "cubin"), Path(folder, "text")
            image.write_bytes(nvrtc.compile_source(source, target))
            command = [find_tool("nvdisasm"), "-c", image]
            text.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
            text.replace(path)
    return path.read_text()


def disassemble(source: str, target: str = "sm_90") -> dict[str, Kernel]:
    """The module's kernels, by name."""
    text = _listing(source, target)
    entries = re.findall(r"(\w+)\(const [^\n]*\n  kernel<(\d+), (\d+)", source)
    shapes = {name: (int(lanes), int(in_flight)) for name, lanes, in_flight in entries}
    sections = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)[1:]
    loops, kernels = bool(re.search(r"\bSUMS = [1-9]", source)), {}
    for name, body in zip(sections[::2], sections[1::2], strict=True):
        instructions: list[str] = []
        labels = {}
        for label, line in re.findall(
            r"^(\S+):$|/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", body, re.MULTILINE
        ):
            labels[label] = len(instructions)
            instructions += [line] * bool(line)
        kernels[name] = Kernel(instructions, *shapes.get(name, (1, 1)), labels, loops)
    return kernels


def chosen(task: Task) -> Kernel:
    """The kernel that a task runs on aligned arrays, compiled without the module's others."""
    signature = BACKEND.signature(task := paired_up(task))
    offsets = [operand.offset for operand in task.layout.operands]
    entry = geometry_of(signature, task, offsets).entry
    alone = signature._replace(form=signature.form._replace(entries=(entry,)))
    kernel = disassemble(source_of(alone))[entry.name]
    if isinstance(signature, rows.RowSignature):
        vectors = task.layout.shape[-1] / (signature.team * entry.lanes)
        return kernel._replace(lanes=entry.lanes, in_flight=vectors)
    return kernel


def fusion(case: Case, dtype: np.dtype, backward: bool) -> tuple[Kernel, float]:
    """A case's main kernel, and the bytes that it moves per element."""
    arrays = [each.made(64, lambda shape: np.empty(shape, dtype)) for each in case.arrays]
    values = case.op._definition.arguments(tuple(arrays), {})
    recipe = case.op._operation.recipe(values, None, "cuda")
    if backward:
        result = recipe.specs[recipe.results[0]]
        dy = arrays[0] if result.shape == arrays[0].shape else np.empty(result.shape, dtype)
        recipe = backward_recipe(case.op, dy, values, case.wrt, "cuda")
    task = max((step.task for step in recipe.commands), key=lambda task: task.layout.size)
    layout = task.layout
    return chosen(task), sum(o.size for o in layout.operands if layout.elements(o) == layout.size)
