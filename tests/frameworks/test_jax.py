"""JAX arrays."""

import weakref

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.arrays import dlpack
from testkit.helpers import assert_same_bits, block, normal
from testkit.rigs import CudaRig
from tests.arrays.test_producers import DLPack

pytestmark = pytest.mark.assumption


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request, jax):
    """Puts a NumPy array on each of JAX's devices."""
    on_host = request.param == "cpu"
    device = jax.devices("cpu")[0] if on_host else request.getfixturevalue("jax_gpu")
    return lambda array: jax.device_put(array, device)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_jax_array_gives_one_on_its_device_with_numpys_bits(jax, put, dtype):
    arrays = [normal(shape, dtype, n) for n, shape in enumerate([(2, 3, 5), 3, 3, (2, 3, 5)])]
    with jax.enable_x64(dtype is np.float64):
        given = list(map(put, arrays))
        y = block(*given)
    assert isinstance(y, jax.Array)
    assert y.devices() == given[0].devices()
    assert_same_bits(np.asarray(y), block(*arrays))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1, 4, 1)])
def test_empty_arrays_and_those_without_axes_work(put, shape):
    x = normal(shape)
    assert_same_bits(np.asarray(ca.silu(put(x))), ca.silu(x))


def test_a_bool_array_is_a_condition(put):
    x = normal(9)
    assert_same_bits(np.asarray(ca.where(put(x > 0), put(x), 0.0)), ca.relu(x))


def test_gradients_are_jax_arrays_that_agree_with_jaxs_own(jax, put):
    dy, x, slope = (put(normal(shape, seed=n)) for n, shape in enumerate([(4, 3), (4, 3), 3]))
    found = ca.prelu.backward(dy, x, slope, wrt=("x", "slope"))
    want = jax.jit(lambda *a: jax.vjp(jax.nn.leaky_relu, *a)[1](dy))(x, slope)
    for ours, theirs in zip(found, want, strict=True):
        assert isinstance(ours, jax.Array)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_call_follows_jaxs_pending_work_and_precedes_its_next(jax, put):
    @jax.jit
    def slowly(x):
        return jax.lax.fori_loop(0, 300, lambda _, x: x[::-1] + 1, x)

    x = put(np.zeros(1 << 16, np.float32))
    for _ in range(2):  # the first round compiles, which hides a race
        y = slowly(ca.clip(slowly(x), max=1000.0))
        assert set(np.asarray(y).tolist()) == {600.0}


def test_a_host_result_is_handed_to_jax_without_a_copy(jax, monkeypatch):
    x, handed, device_put = jax.device_put(normal(1000), jax.devices("cpu")[0]), [], jax.device_put
    monkeypatch.setattr(
        jax, "device_put", lambda a, *rest, **kw: handed.append(a) or device_put(a, *rest, **kw)
    )
    assert ca.silu(x).unsafe_buffer_pointer() == handed[0].ctypes.data


def test_a_jax_array_is_never_written(put):
    x = put(np.full(3, -1.0, np.float32))
    with pytest.raises(ValueError, match="read-only; omit out"):
        ca.relu(x, out=x)
    with pytest.raises(ValueError, match="read-only; omit out"):
        ca.relu.backward(x, x, out=x)
    with pytest.raises(TypeError, match="as out="):
        ca.relu.bind(x)
    assert np.asarray(x).tolist() == [-1.0] * 3


def test_a_callback_of_the_users_own_still_works(jax):
    x = jax.device_put(normal(5), jax.devices("cpu")[0])
    y = jax.jit(lambda x: jax.pure_callback(ca.silu, x, x))(x)
    assert_same_bits(np.asarray(y), ca.silu(normal(5)))


@pytest.mark.parametrize("dtype", [np.int32, np.complex64, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_other_dtypes_are_refused(put, dtype):
    with pytest.raises(TypeError, match=f"dtype {np.dtype(dtype).name} are not supported"):
        ca.relu(put(np.ones(4, dtype)))


def test_a_layer_takes_jax_weights_and_inputs(jax, put):
    x, slope = normal((2, 3)), normal(3, seed=1)
    layer = ca.Layer("PReLU", slope=put(slope))
    assert_same_bits(np.asarray(layer(put(x))), ca.prelu(x, slope))
    assert_same_bits(layer(x), ca.prelu(x, slope))
    assert isinstance(layer.backward(put(x), put(x), wrt="slope"), jax.Array)


def test_a_layers_first_call_may_be_on_a_constant_of_a_jitted_function(jax, put):
    host, slope = normal((2, 3)), normal(3, seed=1)
    x, layer = put(host), ca.Layer("PReLU", slope=slope)
    for y in jax.jit(lambda: layer(x))(), layer(x):
        assert_same_bits(np.asarray(y), ca.prelu(host, slope))


def test_a_layers_weights_are_not_left_narrowed_for_64_bit_mode(jax, put):
    layer = ca.Layer("Scale", weights=[0.1])
    layer(put(np.ones(1, np.float32)))
    with jax.enable_x64(True):
        assert np.asarray(layer(put(np.ones(1)))).tolist() == [0.1]


def test_a_result_stays_on_its_host_device(jax):
    device = jax.devices("cpu")[1]
    y = ca.relu(jax.device_put(normal(4), device))
    assert (y.devices(), y.committed) == ({device}, True)


@pytest.mark.gpu
def test_a_call_on_a_named_stream_is_ordered_on_both_sides(jax, jax_gpu):
    x = jax.device_put(np.zeros(1 << 24, np.float32), jax_gpu)
    stream = ca.Stream()
    for _ in range(20):
        x = ca.scale_shift(x + 1, bias=1.0, stream=stream)
    assert np.all(np.asarray(x) == 40)


@pytest.mark.gpu
def test_a_dropped_result_is_not_reused_while_jax_still_reads_it(jax, jax_gpu):
    @jax.jit
    def slow_sum(y):
        return jax.lax.fori_loop(0, 200, lambda _, total: total[::-1] + y, y)

    ones = jax.device_put(np.ones(1 << 24, np.float32), jax_gpu)
    for _ in range(2):  # the first round compiles, which hides a race
        total = slow_sum(ca.clip(ones))
        successors = [ca.clip(ones, max=0.0) for _ in range(4)]
        assert np.all(np.asarray(total) == 201)
        assert not np.asarray(successors[-1]).any()


@pytest.mark.gpu
def test_an_input_can_be_donated_straight_after_a_call(jax, jax_gpu):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = jax.device_put(np.zeros(1 << 24, np.float32), jax_gpu)
    for n in range(3):
        y, x = ca.clip(x), step(x)
        assert np.all(np.asarray(y) == n)


@pytest.fixture
def played(jax, machine, monkeypatch):
    """JAX has no simulated GPU, so CuPy plays its arrays and its allocator, by XLA's rules."""
    from cudnn_act.arrays import jax_arrays
    from cudnn_act.calls import arguments

    cuda, (device,) = CudaRig(), jax.devices("cpu")[:1]

    class Array(DLPack):
        dtype = property(lambda self: self.array.dtype)
        sharding, committed = jax.sharding.SingleDeviceSharding(device), True
        made = []  # noqa: RUF012

        def devices(self):
            return {device}

        def __dlpack__(self, **options):
            self.exported = weakref.ref(view := self.array.view())  # the capsule keeps it alive
            return view.__dlpack__(**options)

        def donate(self):
            """Let a computation on XLA's own stream overwrite it."""
            assert self.exported() is None, "Donation requested for buffer with external reference"
            with cuda.cupy.cuda.Stream(non_blocking=True) as stream:
                self.array.data.memset_async(0, self.array.nbytes, stream)
                stream.synchronize()

    def empty(size, dtype):
        assert jax.config.jax_default_device == device, "it would allocate elsewhere, and copy"
        buffer = Array(cuda.cupy.empty(size, dtype))
        Array.made.append(weakref.ref(buffer))
        return buffer

    monkeypatch.setitem(arguments._BY_TYPE, Array, jax_arrays.LIBRARY)
    monkeypatch.setattr(jax.numpy, "empty", empty)
    monkeypatch.setattr(jax.dlpack, "from_dlpack", cuda.cupy.from_dlpack)
    return cuda, Array


@pytest.mark.simulated
def test_gpu_results_and_scratch_are_jaxs_memory(played):
    cuda, array = played
    x, slope = np.full((1 << 14, 2), -1, np.float32), np.ones(2, np.float32)
    total = ca.prelu.backward(*(array(cuda.put(a)) for a in (x, x, slope)), wrt="slope")
    assert [buffer() is not None for buffer in array.made] == [True, False]
    assert cuda.get(total).tolist() == [1 << 14] * 2


@pytest.mark.simulated
def test_a_donated_input_is_neither_held_nor_overwritten_too_early(played):
    cuda, array = played
    x, out = array(cuda.put(normal(64))), cuda.put(normal(64))
    ca.gelu(x, out=out)
    x.donate()
    assert_same_bits(cuda.get(out), ca.gelu(normal(64)))


@pytest.mark.simulated
@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float8_e4m3fn", "float8_e5m2"])
def test_a_gpu_result_reaches_jax_with_its_dtype(jax, played, monkeypatch, dtype):
    cuda, array = played

    def from_dlpack(result):
        """JAX believes the capsule's label, whatever the array's own dtype."""
        return jax.numpy.array(cuda.get(result).view(dlpack.export(result).dtype.numpy))

    monkeypatch.setattr(jax.dlpack, "from_dlpack", from_dlpack)
    x = array(cuda.put(np.float32([1, -3])))
    y = ca.cast(x, dtype) if dtype == "bfloat16" else ca.quantize(x, 0.5, dtype=dtype)
    assert (y.dtype, y.tolist()) == (dtype, [1, -3] if dtype == "bfloat16" else [2, -6])


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float8_e5m2"])
def test_8_bit_arrays_and_tuples(jax, put, dtype, jitted):
    wrap = jax.jit if jitted else lambda function: function
    both = ca.fuse(lambda x: (ca.quantize(x, 0.5, dtype=dtype), ca.cast(x, "bfloat16")))
    q, narrow = wrap(both)(put(np.float32([1, -3])))
    assert (q.dtype, narrow.dtype) == (dtype, "bfloat16")
    assert q.tolist() == [2, -6]
    assert wrap(lambda q: ca.dequantize(q, 0.5))(q).tolist() == narrow.tolist() == [1, -3]
