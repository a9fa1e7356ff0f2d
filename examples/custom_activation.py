"""An activation of your own: one kernel, run-time parameters, and a derived gradient."""

import numpy as np

import cudnn_act as ca


@ca.fuse
def star_relu(x, scale=0.8944, bias=-0.4472):
    return scale * ca.relu(x) ** 2 + bias


x = np.linspace(-2, 2, 5, dtype=np.float32)
print("value   ", star_relu(x))
print("gradient", star_relu.backward(np.ones_like(x), x))

# A number is a kernel argument, so this compiles nothing.
assert star_relu(x, scale=1, bias=0).tolist() == [0, 0, 0, 1, 4]

# Pass an array instead and it can be learned: its gradient is summed over what it is broadcast to.
assert star_relu.backward(np.ones_like(x), x, np.ones(1, np.float32), wrt="scale") == 5
