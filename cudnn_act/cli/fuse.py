"""Replace the decomposed activations of an ONNX model by standard ops."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN.onnx", help="the model to read")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT.onnx", help="may be the input"
    )
    parser.add_argument("--opset", type=int, metavar="N", help="upgrade the model to this first")


def run(arguments: argparse.Namespace) -> int:
    try:
        from cudnn_act.onnx.files import ModelFile
        from cudnn_act.onnx.rewriter import rewrite
    except ImportError as error:
        return _fail(str(error))
    try:
        file = ModelFile(arguments.input)
        report = rewrite(file.model, arguments.opset, file.load)
        file.save(arguments.output)
    except OSError as error:
        return _fail(f"{error.filename or arguments.input}: {error.strerror}")
    except ValueError as error:
        return _fail(f"{arguments.input}: {error}")
    for op_type, count in sorted(report.fused.items()):
        print(f"Fused {count} {op_type}")
    if not report.fused:
        print("Fused nothing")
    for (opset, op_type), count in sorted(report.waiting.items()):
        print(f"Could fuse {count} {op_type} with --opset {opset}")
    print(f"Wrote {arguments.output}")
    return 0


def _fail(cause: str) -> int:
    print("cudnn-act fuse:", *cause.split(), file=sys.stderr)
    return 1
