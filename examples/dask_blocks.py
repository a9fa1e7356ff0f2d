"""A fused function and its gradients over a 128 MiB Dask array, on two worker processes.

Each worker holds a few 2 MiB blocks at a time. For a real cluster, give `Client` its address.
"""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import cudnn_act as ca


@ca.fuse
def norm_act(x, weights, bias):
    return ca.silu(ca.scale_shift(x, weights, bias, axis=1))


def main():
    # The blocks cut the channel axis in four, and the channel arrays are cut to match.
    shape, chunks = (512, 64, 32, 32), (32, 16, 32, 32)
    x = da.random.default_rng(0).standard_normal(shape, dtype=np.float32, chunks=chunks)
    weights = np.linspace(0.5, 2, 64, dtype=np.float32)
    bias = np.zeros(64, np.float32)

    # Nothing is computed yet, but a wrong shape or parameter would have raised here.
    y = norm_act(x, weights, bias)
    dy = y * (2 / y.size)  # of the mean square
    d_weights, d_bias = norm_act.backward(dy, x, weights, bias, wrt=("weights", "bias"))
    print(y)

    local = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(**local, dashboard_address=None) as cluster, Client(cluster):
        loss, d_weights, d_bias = dask.compute((y * y).mean(), d_weights, d_bias)
    print(f"mean square {loss:.4f}")
    print("gradient of every 16th weight", d_weights[::16].round(4))
    print("gradient of every 16th bias  ", d_bias[::16].round(4))


if __name__ == "__main__":
    main()
