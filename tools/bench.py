"""Run the benchmarks, and rewrite docs/benchmarks.json and the page made from it: `make bench`."""

import argparse
import importlib
import importlib.metadata
import json

import cudnn_act as ca
from benchmarks import (
    calls,
    cpu,
    finetuning,
    formulas,
    fusions,
    host,
    programs,
    regions,
    rows,
    threads,
    workloads,
)
from cudnn_act.cli import info
from tools import bench_page, bench_plots
from tools.documents import DOCS

RECORD = DOCS / "benchmarks.json"


def machine():
    with open("/proc/cpuinfo") as file:
        model = next((line.split(":")[1].strip() for line in file if "model name" in line), "")
    versions = info.versions()
    for peer in ("onnxruntime", "openvino", "jax", "transformers", "peft"):
        versions[peer] = importlib.metadata.version(peer)
    yield {"processor": model, "cpu": info.backends()["cpu"], "versions": versions}


def machine_code():
    """Instructions per byte of each fused CUDA kernel and its gradient, compiled for sm_90.

    The instructions are counted in the disassembly, along the path that a thread takes for one turn
    of the main loop. The count is divided by the bytes that the thread reads and writes, and the
    larger of float16 and bfloat16 is kept. Counts guard against regressions, and are not timings.
    """
    from testkit import oracle
    from tools import sass

    def per_byte(case, backward):
        counts = (sass.fusion(case, dtype, backward) for dtype in oracle.HALVES)
        return max(kernel.per_element / moved for kernel, moved in counts)

    for case in fusions.every_case(workloads.COMMON):
        gradient = per_byte(case, True) if case.wrt else None
        yield {"case": case.name, "forward": per_byte(case, False), "gradient": gradient}


def gpu_call_path():
    yield importlib.import_module("benchmarks.gpu_call_path").run()


def onnx_graph():
    yield from importlib.import_module("benchmarks.onnx_graph").run()


def opencl():
    if "opencl" in ca.available_backends():
        yield from importlib.import_module("benchmarks.opencl").run(rounds=3)


def main():
    modules = (finetuning, programs, host, calls, cpu, formulas, rows, regions, threads)
    listed = [machine, *(section for module in modules for section in module.SECTIONS)]
    listed += [machine_code, gpu_call_path, onnx_graph, opencl]
    sections = {section.__name__: section for section in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SECTION", help=", ".join(sections))
    names = parser.parse_args().names or sections
    if unknown := set(names) - set(sections):
        parser.error(f"no section is named {', '.join(unknown)}")
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    for name in names:
        print(name, end=" ", flush=True)
        ca.set_num_threads(cpu.CORES)
        record[name] = [print(".", end="", flush=True) or row for row in sections[name]()]
        print()
        lines = (
            f'"{key}": [\n' + ",\n".join(map(json.dumps, found)) + "\n]"
            for key, found in record.items()
        )
        RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if record.keys() >= sections.keys():
        bench_page.write(record)
        bench_plots.write(record)
    if "cuda" in ca.available_backends():
        print("For the GPU timings, run `make gpu-report OUT=folder`.")


if __name__ == "__main__":
    main()
