"""A ResNet-sized tensor through native and fallback modes on a stream, on a GPU if there is one."""

import time

import numpy as np

import cudnn_act as ca

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
MODES = {
    ("relu",): lambda x: np.maximum(x, 0),
    ("clipped_relu", 6.0): lambda x: np.clip(x, 0, 6),
    ("tanh",): np.tanh,
    ("sigmoid",): lambda x: 1 / (1 + np.exp(-x)),
    ("elu",): lambda x: np.where(x > 0, x, np.expm1(x)),
    ("celu", 2.0): lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)),
    ("selu",): lambda x: SELU_GAMMA * np.where(x > 0, x, SELU_ALPHA * np.expm1(x)),
    ("hardsigmoid",): lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    ("thresholded_relu",): lambda x: np.where(x > 1, x, 0),
}
REPEATS = 10

if "cuda" in ca.available_backends():
    import cupy

    to_device, to_host = cupy.asarray, cupy.asnumpy
else:
    to_device, to_host = np.array, np.asarray

host = 2 * np.random.default_rng(0).standard_normal((32, 256, 56, 56), dtype=np.float32)
x, y = to_device(host), to_device(host)
print(f"float32 {host.shape}, {host.nbytes / 2**20:.0f} MiB; errors are over the first image\n")
print(f"{'mode':<18}{'kind':<10}{'backend':<9}{'error vs float64':>17}{'GB/s':>9}")

for (mode, *parameters), reference in MODES.items():
    with ca.Stream() as stream, ca.ActivationDescriptor(mode, *parameters) as act:
        act.forward(x, out=y, stream=stream)  # the first call compiles
        stream.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            act.forward(x, out=y, stream=stream)
        stream.synchronize()
        seconds = (time.perf_counter() - start) / REPEATS

    report = getattr(ca, mode).explain(x, *parameters)
    error = np.abs(to_host(y[0]) - reference(host[0].astype(np.float64))).max()
    assert error < 1e-5
    kind = "native" if act.is_native else "fallback"
    print(
        f"{mode:<18}{kind:<10}{report.backend:<9}{error:>17.1e}{report.bytes / seconds / 1e9:>9.1f}"
    )
