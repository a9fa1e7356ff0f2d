"""Arrays that offer nothing but DLPack or the CUDA Array Interface."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


class DLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(DLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class DLPackOnStream(DLPack):
    """A producer that works on a stream of its own, and notes the streams that ask for it."""

    def __init__(self, array, stream):
        self.array, self.stream, self.asked = array, stream, []

    def __dlpack__(self, **options):
        self.asked.append(options["stream"])
        with self.stream:
            return self.array.__dlpack__(**options)


class Interface:
    def __init__(self, array, stream=None, read_only=False, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {
            "stream": stream and stream.ptr,
            "data": (array.data.ptr, read_only),
            **changes,
        }


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed with gaps": lambda x: x[::-1, 1::2],
    "no axes": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("producer", [DLPack, OldDLPack])
@pytest.mark.parametrize("cut", LAYOUTS.values(), ids=LAYOUTS)
def test_a_host_producer_gives_a_numpy_array(producer, cut):
    x = cut(normal((3, 4)))
    y = ca.silu(producer(x))
    assert type(y) is np.ndarray
    assert_same_bits(y, ca.silu(x))


def test_bfloat16_is_read_through_dlpack_though_numpy_refuses_it(torch):
    x = normal(9, ml_dtypes.bfloat16)
    tensor = torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    assert_same_bits(ca.silu(DLPack(tensor)), ca.silu(x))


def test_a_bool_producer_is_a_condition():
    x = normal(9)
    assert_same_bits(ca.where(DLPack(x > 0), x, 0.0), ca.relu(x))


def test_a_writable_producer_can_be_out_and_is_returned():
    x = normal(9)
    want, out = ca.silu(x), DLPack(x)
    assert ca.silu(out, out=out) is out
    assert_same_bits(x, want)


def test_a_producer_that_is_or_may_be_read_only_is_read_but_not_written():
    x, frozen = np.full(3, -1.0), np.full(3, -1.0)
    frozen.flags.writeable = False
    assert ca.relu(DLPack(frozen)).tolist() == [0.0] * 3
    with pytest.raises(ValueError, match="out is read-only"):
        ca.relu(x, out=DLPack(frozen))
    with pytest.raises(ValueError, match=r"may be read-only.*older than 1\.0"):
        ca.relu(x, out=OldDLPack(x))
    assert x.tolist() == frozen.tolist() == [-1.0] * 3


@pytest.mark.parametrize("producer", [DLPack, OldDLPack])
def test_an_export_is_held_by_a_plan_and_released_with_it(producer):
    source = producer(np.full(3, 2.0))
    alive, plan = weakref.ref(source.array), ca.relu.bind(source)
    del source.array
    assert alive() is not None
    assert plan().tolist() == [2.0] * 3
    del plan
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("dtype", ["int32", "uint8", "complex64"])
def test_a_producer_of_another_dtype_is_refused(dtype):
    with pytest.raises(TypeError, match=f"dtype {dtype} are not supported"):
        ca.relu(DLPack(np.ones(3, dtype)))


def test_a_producer_on_another_kind_of_device_is_refused():
    source = DLPack(np.ones(3))
    source.__dlpack_device__ = lambda: (10, 0)  # ROCm
    with pytest.raises(TypeError, match="device type 10 is not supported; move"):
        ca.relu(source)


def test_a_layer_copies_a_host_producers_weights_and_takes_its_arrays():
    x, slope = normal((2, 3)), normal(6, seed=1)[::-2]
    want, layer = ca.prelu(x, slope), ca.Layer("PReLU", slope=DLPack(slope))
    slope[:] = 0
    assert_same_bits(layer(DLPack(x)), want)


ON_DEVICE = pytest.mark.parametrize("producer", [DLPack, Interface])


@ON_DEVICE
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_device_producer_gives_a_cupy_array(cuda, producer, dtype):
    x = normal((3, 4), dtype)
    assert_same_bits(cuda.get(ca.silu(producer(cuda.put(x)))), ca.silu(x))


@ON_DEVICE
@pytest.mark.parametrize("layout", ["transposed", "no axes", "empty"])
def test_a_device_producers_layout_is_followed(cuda, producer, layout):
    x = LAYOUTS[layout](normal((3, 4)))
    assert_same_bits(cuda.get(ca.silu(producer(cuda.put(x)))), ca.silu(x))


@ON_DEVICE
def test_a_device_producer_can_be_out(cuda, producer):
    x = normal(9)
    out = producer(cuda.put(x))
    assert ca.silu(out, out=out) is out
    assert_same_bits(cuda.get(out.array), ca.silu(x))


@ON_DEVICE
def test_a_layer_takes_a_device_producers_weights_and_arrays(cuda, producer):
    x, slope = normal((2, 3)), normal(3, seed=1)
    layer = ca.Layer("PReLU", slope=producer(cuda.put(slope)))
    assert_same_bits(cuda.get(layer(producer(cuda.put(x)))), ca.prelu(x, slope))


@pytest.mark.parametrize(
    "producer", [lambda x: Interface(x, read_only=True), OldDLPack], ids=["flag", "old DLPack"]
)
def test_a_read_only_device_array_is_read_but_not_written(cuda, producer):
    x = normal(9)
    frozen = producer(cuda.put(x))
    with pytest.raises(ValueError, match="read-only"):
        ca.silu(frozen, out=frozen)
    with pytest.raises(ValueError, match="read-only"):
        ca.silu.backward(frozen, frozen, out=frozen)
    assert_same_bits(cuda.get(ca.silu(frozen)), ca.silu(x))


@pytest.fixture
def streams(cuda):
    return [cuda.cupy.cuda.Stream(non_blocking=True) for _ in range(2)]


@pytest.fixture
def occupy(cuda, request):
    """Keep a stream busy, so that what follows on it comes late. A simulated one always is."""
    size, rounds = (1 << 27, 200) if request.node.get_closest_marker("gpu") else (1, 1)
    ballast = cuda.cupy.empty(size, np.float32)
    plan = ca.mish.bind(ballast, out=ballast)
    yield lambda stream: [plan(stream) for _ in range(rounds)]
    cuda.cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("producer", [DLPackOnStream, Interface])
@pytest.mark.parametrize("consumer", ["default", "current", "named"])
def test_a_call_waits_for_the_producers_stream(cuda, streams, occupy, producer, consumer):
    theirs, ours = streams
    x = normal(64)
    source, data, y = (cuda.put(array) for array in (x, np.zeros_like(x), np.zeros_like(x)))
    ca.silu(producer(data, theirs), out=y)  # loading a kernel could wait for the whole device
    write = ca.identity.bind(source, out=data)
    cuda.cupy.cuda.Device().synchronize()

    occupy(theirs)
    write(theirs)
    used = cuda.cupy.cuda.Stream.null if consumer == "default" else ours
    if consumer == "named":
        ca.silu(producer(data, theirs), out=y, stream=ours)
    else:
        with used:
            ca.silu(producer(data, theirs), out=y)
    assert not theirs.done
    with used:
        assert_same_bits(cuda.get(y), ca.silu(x))


def test_dlpack_is_told_1_for_the_default_stream_and_never_0(cuda, streams):
    theirs, ours = streams
    source = DLPackOnStream(cuda.put(normal(4)), theirs)
    ca.silu(source)
    with ours:
        ca.silu(source)
    assert source.asked == [1, ours.ptr]


@ON_DEVICE
def test_a_dropped_producer_lives_until_its_kernel_ends(cuda, streams, occupy, producer):
    stream, x = streams[0], normal(64)
    source, y = producer(cuda.put(x)), cuda.put(x)
    alive = weakref.ref(source)
    ca.silu(producer(y), out=y)
    cuda.cupy.cuda.Device().synchronize()
    occupy(stream)
    with stream:
        ca.silu(source, out=y)
        del source
        assert alive() is not None
        assert_same_bits(cuda.get(y), ca.silu(x))
        ca.silu(y, out=y)
    assert alive() is None


@pytest.mark.parametrize("producer", [DLPackOnStream, Interface])
def test_a_call_on_a_producer_can_be_captured(cuda, streams, producer):
    theirs, ours = streams
    x = normal(64)
    source, y = producer(cuda.put(x), theirs), cuda.put(x)
    ca.silu(source, out=y)
    ca.identity(source, out=y)
    cuda.cupy.cuda.Device().synchronize()
    with ours:
        ours.begin_capture()
        try:
            ca.silu(source, out=y)
        finally:
            graph = ours.end_capture()
        assert_same_bits(cuda.get(y), x)
        graph.launch(ours)
        assert_same_bits(cuda.get(y), ca.silu(x))


@ON_DEVICE
def test_a_producer_on_the_second_gpu_runs_there(two_gpus, producer):
    x = normal(9)
    with two_gpus.cupy.cuda.Device(1):
        source = producer(two_gpus.put(x))
    y = ca.silu(source)
    assert (y.device.id, two_gpus.cupy.cuda.Device().id) == (1, 0)
    assert_same_bits(two_gpus.get(y), ca.silu(x))


HOST_MEMORY = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"mask": object()}, TypeError, "fill the masked"),
        ({"typestr": ">f4"}, TypeError, "native byte order"),
        ({"typestr": "<i4"}, TypeError, "int32"),
        ({"data": (HOST_MEMORY.ctypes.data, False)}, ValueError, "on no GPU"),
        ({"data": (0, False)}, ValueError, "0x0, which is on no GPU"),
    ],
)
def test_an_interface_that_cannot_be_read_is_refused(cuda, changes, error, complaint):
    with pytest.raises(error, match=complaint):
        ca.relu(Interface(cuda.put(normal(4)), **changes))
