"""A fused block and its gradients on pyopencl arrays, across two queues.

It runs on any OpenCL device. ``PYOPENCL_CTX`` picks one.
"""

import numpy as np
import pyopencl as cl
import pyopencl.array

import cudnn_act as ca


@ca.fuse
def block(x, w, b):
    return ca.silu(ca.scale_shift(x, w, b, axis=1))


def main():
    context = cl.create_some_context(interactive=False)
    queue, side = cl.CommandQueue(context), cl.CommandQueue(context)
    print("device:", queue.device.name)

    rng = np.random.default_rng(0)
    host = [rng.standard_normal(shape, np.float32) for shape in ((8, 16, 28, 28), 16, 16)]
    x, w, b = (cl.array.to_device(queue, array) for array in host)

    # Neither call waits. The second runs on another queue, after the first one's event on y.
    y = block(x, w, b)
    dw = block.backward(y, x, w, b, wrt="w", stream=side)  # the gradient of sum(y**2) / 2

    expected = block(*host)
    print("same bits as the CPU backend:", np.array_equal(y.get(), expected))
    np.testing.assert_allclose(dw.get(), block.backward(expected, *host, wrt="w"), rtol=1e-5)
    print("gradient for the first weights:", dw.get()[:4])


if __name__ == "__main__":
    main()
