"""SwiGLU on the two halves of one projection, forward and backward, without a copy."""

import numpy as np

import cudnn_act as ca

width = 3420
h = np.random.default_rng(0).standard_normal((64, 2 * width)).astype(np.float16)
gate, up = h[:, :width], h[:, width:]

y = ca.swiglu(gate, up)

# Both gradients come from one kernel, straight into the halves of the projection's gradient.
dh = np.empty_like(h)
ca.swiglu.backward(
    np.ones_like(y), gate, up, wrt=("gate", "up"), out=(dh[:, :width], dh[:, width:])
)

silu = gate / (1 + np.exp(-gate.astype(np.float64)))
np.testing.assert_allclose(y, silu * up, rtol=1e-3, atol=1e-7)
np.testing.assert_allclose(dh[:, width:], silu, rtol=1e-3, atol=1e-7)
print(f"y {y.shape} and dh {dh.shape}, both {y.dtype}")
