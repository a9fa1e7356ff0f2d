"""How the rewriter's time grows with a model: `python -m benchmarks.onnx_rewriter`."""

import time

from cudnn_act.onnx import fuse
from testkit.onnx_models import chain_of_gelus


def main():
    for opset in (20, 17):
        for gelus in (2_000, 20_000):
            model, start = chain_of_gelus(gelus, opset), time.perf_counter()
            fused = fuse(model, opset=20)
            seconds = time.perf_counter() - start
            assert len(fused.graph.node) == gelus
            print(f"{len(model.graph.node):>7,} nodes, opset {opset} to 20: {seconds:.1f} s")


if __name__ == "__main__":
    main()
