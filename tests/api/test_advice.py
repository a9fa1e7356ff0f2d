"""What an error or a warning advises works, for that array's library and for that use."""

import array
import collections
import re
import warnings

import numpy as np
import pytest

import cudnn_act as ca
from testkit.rigs import OpenClRig

STEP = ca.fuse(lambda p, g: p - 0.1 * g)
MASKED = ca.fuse(lambda x, mask: ca.where(mask, x, 0.0))


@pytest.fixture(params=["numpy", "torch", "jax.numpy", "dask.array"])
def convert(request, need):
    """Makes an array of one library from a NumPy array."""
    return need(request.param).asarray


def advised(pattern, call, **names):
    """Evaluate the expression that the error of `call` advises."""
    with pytest.raises(TypeError) as caught:
        call()
    found = re.search(pattern, str(caught.value))
    assert found, caught.value
    return eval(found[1], {"np": np, "ca": ca, **names})


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "u2", "f4"])
def test_the_advice_for_a_condition(convert, dtype):
    x, mask = convert(np.float32([5, 6, 7])), convert(np.array([0, 1, 2], dtype))
    for call in lambda m: MASKED(x, m), lambda m: ca.where(m, x, 0.0):
        names = dict.fromkeys(("x", "mask", "condition"), mask)
        mended = advised(r"(\w+ != 0)", lambda call=call: call(mask), **names)
        assert np.asarray(call(mended)).tolist() == [0, 6, 7]


@pytest.mark.parametrize("dtype", ["u1", "i1", "i4", "c8"])
def test_the_advice_for_an_input(convert, dtype):
    x = convert(np.array([0, 1, 2], dtype))
    mended = advised(r"(?:pass|write) (\w+\.\w+(\(.*?\))?)", lambda: ca.relu(x), x=x)
    assert np.asarray(ca.relu(mended)).tolist() == [0, 1, 2]


@pytest.mark.opencl
@pytest.mark.parametrize("dtype", ["u1", "i4"])
def test_the_advice_for_pyopencl_arrays(dtype):
    rig = OpenClRig()
    x, codes = rig.put(np.float32([5, 6])), rig.put(np.array([0, 2], dtype))
    mask = advised(r"(\w+ != 0)", lambda: MASKED(x, codes), x=codes, mask=codes)
    assert rig.get(MASKED(x, mask)).tolist() == [0, 6]
    mended = advised(r"(?:pass|write) (\w+\.\w+\(.*?\))", lambda: ca.relu(codes), x=codes)
    assert rig.get(ca.relu(mended)).tolist() == [0, 2]


def test_the_advice_for_an_8_bit_array_works_inside_the_function():
    x, codes = np.float32([5, 6]), np.uint8([0, 2])
    with pytest.raises(TypeError, match=r"write ca.dequantize\(mask, 1.0\)"):
        ca.fuse(lambda x, mask: ca.where(mask != 0, x, 0.0))(x, codes)
    mended = ca.fuse(lambda x, mask: ca.where(ca.dequantize(mask, 1.0) != 0, x, 0.0))
    assert mended(x, codes).tolist() == [0, 6]


@pytest.mark.parametrize("x", [array.array("i", [1, 2]), memoryview(np.int16([1, 2])), [1 + 1j, 2]])
def test_the_advice_for_what_numpy_only_reads(x):
    assert ca.relu(advised(r"pass (\S+?),? ", lambda: ca.relu(x), x=x)).tolist() == [1, 2]


@pytest.mark.parametrize("name", ["uint4", "int2", "bits8", "bits16", "float4_e2m1fn_x2"])
def test_the_advice_for_a_dtype_that_torch_cannot_convert(need, name):
    torch = need("torch")
    x = torch.ones(2, dtype=torch.uint8).view(getattr(torch, name))
    mended = advised(r"with (\S+),", lambda: ca.relu(x), x=x, torch=torch)
    assert ca.dequantize(mended, 1.0).tolist() == [1, 1]


def test_no_method_is_advised_where_none_is_known_to_work():
    class Exporter:
        __dlpack__ = staticmethod(np.arange(3).__dlpack__)
        __dlpack_device__ = staticmethod(np.arange(3).__dlpack_device__)

    with pytest.raises(TypeError, match=r"int64 .*; convert it in its own library"):
        ca.relu(Exporter())
    for x in [None], np.array(["a"]):
        with pytest.raises(TypeError, match=r"; pass an array of real numbers$"):
            ca.relu(x)
    with pytest.raises(TypeError, match=r"int64 .*; pass an out that has the result's dtype"):
        ca.relu(np.ones(3), out=np.arange(3))


@pytest.mark.parametrize(
    "pack",
    [
        lambda t: [t, t],
        lambda t: (t, t),
        lambda t: [(t,), [t]],
        lambda t: [[1.0, 2.0], t],
        lambda t: [t[0], 2.0],
        lambda t: [collections.deque([t, t])],
    ],
)
def test_a_list_of_arrays_is_one_numpy_array_and_warns_at_the_callers_line(convert, pack):
    plain = np.array(pack(np.float32([1, 2])), "f8")
    packed = pack(convert(np.float32([1, 2])))
    if isinstance(packed[0], np.generic):  # NumPy's element is a number, so make it an array
        packed[0] = np.array(packed[0])
    calls = [
        (lambda: STEP(packed, packed), plain - 0.1 * plain),
        (lambda: STEP.backward(packed, plain, plain), plain),
        (lambda: ca.ActivationDescriptor("relu")(packed), plain),
        (lambda: ca.relu.bind(packed)(), plain),
    ]
    for call, want in calls * 3:
        with pytest.warns(UserWarning, match="one float64 NumPy array.*for each tensor") as caught:
            np.testing.assert_array_equal(call(), want, strict=True)
        places = {(each.filename, each.lineno) for each in caught}
        assert places == {(__file__, call.__code__.co_firstlineno)}


@pytest.mark.parametrize(
    "numbers", [[1, 2.0], ((1.0,), (2.0,)), [np.float32(1), np.int8(2)], [range(2)], [], [[]]]
)
def test_a_list_of_numbers_is_silent(numbers):
    with warnings.catch_warnings(action="error"):
        assert ca.relu(numbers).tolist() == np.array(numbers).tolist()


def test_arrays_of_different_shapes_get_the_same_advice(convert):
    with pytest.raises(ValueError, match="call the op on each"):
        ca.relu([convert(np.ones(2)), convert(np.ones(3))])


def test_a_list_of_a_devices_arrays_is_refused(accelerator):
    x = accelerator.put(np.ones(2, "f4"))
    with pytest.raises(TypeError, match="call the op on each"):
        ca.relu([x, x])
