"""Compile a call's CUDA source with the real NVRTC and read its machine code. Needs no GPU."""

import re
import shutil
import subprocess
import tempfile
from typing import NamedTuple

from cudnn_act.backends.cuda import nvrtc


class Kernel(NamedTuple):
    instructions: list[str]
    lanes: int
    in_flight: int

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.instructions)

    @property
    def hot_path(self):
        """From the entry to the branch that closes the loop over whole tiles.

        A thread usually takes one tile, so the set-up before the loop counts too.
        """
        stores = [n for n, line in enumerate(self.instructions) if "STG" in line]
        last = stores[self.in_flight - 1]
        end = next(n for n, line in enumerate(self.instructions) if n > last and "BRA" in line)
        return self._replace(instructions=self.instructions[: end + 1])

    @property
    def per_element(self):
        return len(self.hot_path.instructions) / (self.lanes * self.in_flight)


def find_tool(name):
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError:
        return shutil.which(name)
    return find_nvidia_binary_utility(name) or shutil.which(name)


def disassemble(source, target="sm_90"):
    """The module's kernels, by name."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(nvrtc.compile_source(source, target))
        file.flush()
        command = [find_tool("nvdisasm"), "-c", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    shapes = {
        name: (int(lanes), int(in_flight))
        for name, lanes, in_flight in re.findall(
            r"(\w+)\(const [^\n]*\n  kernel<(\d+), (\d+)", source
        )
    }
    sections = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)[1:]
    return {
        name: Kernel(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", body), *shapes.get(name, (1, 1)))
        for name, body in zip(sections[::2], sections[1::2], strict=True)
    }
