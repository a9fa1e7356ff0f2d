"""Inference batch norm, SiLU and a residual add in one pass over memory."""

import numpy as np

import cudnn_act as ca


@ca.fuse
def block(x, scale, shift, skip):
    return ca.silu(ca.scale_shift(x, scale, shift, axis=1)) + skip


rng = np.random.default_rng(0)
x, skip = rng.standard_normal((2, 8, 64, 28, 28), dtype=np.float32)
mean, variance, gamma, beta = rng.uniform(0.5, 1.5, (4, 64)).astype(np.float32)

# The statistics are fixed, so fold them once and not per element.
scale = gamma / np.sqrt(variance + 1e-5)
shift = beta - mean * scale

plan = block.bind(x, scale, shift, skip)
y = plan()

m, v, g, b = (array.astype(np.float64)[:, None, None] for array in (mean, variance, gamma, beta))
normalised = (x - m) / np.sqrt(v + 1e-5) * g + b
np.testing.assert_allclose(y, normalised / (1 + np.exp(-normalised)) + skip, atol=1e-5)

report = block.explain(x, scale, shift, skip)
print(f"{report.backend}: {report.bytes / x.nbytes:.2f} array sizes of traffic for four operations")
