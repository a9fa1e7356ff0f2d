"""Calls like an earlier one are replayed, which must refuse and compute what the first did."""

import pickle
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.calls.runner import Runner
from testkit.helpers import python


def thrice(call):
    """The first call is planned, the second is written down, and the third is a replay."""
    return [call() for _ in range(3)][-1]


def test_a_repeated_call_is_checked_like_the_first(rig):
    fused, data = ca.fuse(lambda x, k: x / k), np.float32([1, 2, 3, 4, 5, 6])
    a = rig.put(data)
    for _ in range(4):
        assert rig.get(fused(a[:2], 2.0, out=a[4:])).tolist() == [0.5, 1]
        assert [rig.get(fused(a[:1], k))[0] for k in (0.0, -0.0)] == [np.inf, -np.inf]
    with pytest.raises(ValueError, match="overlaps"):
        fused(a[:2], 2.0, out=a[1:3])
    with pytest.raises(TypeError, match="stream must be"):
        fused(a[:2], 2.0, out=a[4:], stream="default")
    assert rig.get(a).tolist() == [1, 2, 3, 4, 0.5, 1]


def test_a_repeated_call_notices_what_changed_about_an_array():
    x, out = np.float32([-1, 2]), np.zeros(2, "f4")
    for _ in range(4):
        assert ca.relu(x, out=out).tolist() == ca.relu(x.astype(">f4")).tolist() == [0, 2]
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ca.relu(x, out=out)
    with pytest.raises(TypeError, match="masked"):
        ca.relu(np.ma.array(x))


def test_a_replay_runs_no_interpreted_check(monkeypatch):
    x, w, out = np.float32([[-1, 2]]), np.float32([2, 3]), np.zeros((1, 2), "f4")
    act = ca.ActivationDescriptor("relu")
    calls = [
        (lambda: ca.leaky_relu(x, alpha=0.5), [-0.5, 2]),
        (lambda: ca.scale_shift(x, w, axis=-1, out=out), [-2, 6]),
        (lambda: ca.relu(pickle.loads(pickle.dumps(x))), [0, 2]),  # a dtype object of its own
        (lambda: ca.relu(copy := x.copy(), out=copy), [0, 2]),
        (lambda: ca.reglu.backward(x, x, 5 * x, wrt="up", backend="cpu"), [0, 4]),
        (lambda: ca.prelu.backward(x, x, w, wrt=("slope", "x"))[1], [-2, 2]),  # with a sum
        (lambda: act(x, out=np.ones_like(x), blend=(2, 3)), [3, 7]),
    ]
    for call, _ in calls:
        thrice(call)
    monkeypatch.setattr(Runner, "launch", None)
    for call, want in calls:
        assert call().tolist() == [want]


def test_a_replay_on_a_gpu_only_leaves_the_launch_to_python(cuda, monkeypatch):
    op, data = ca.fuse(lambda x, y, k: x * y * k), np.float32([1, 2, 3, 4])
    x = cuda.put(data)
    thrice(lambda: (op(x[:2], x[2:], 2.0), op.backward(x, x, x, 2.0, wrt=("x", "y"))))
    others = cuda.put(2 * data), cuda.put(data.astype("f2"))
    with monkeypatch.context() as patched:
        patched.setattr(Runner, "check", None)
        assert cuda.get(op(others[0][:2], x[1:3], 2.0)).tolist() == [8, 24]
        gradients = op.backward(x, x, others[0], 2.0, wrt=("x", "y"))
        assert [cuda.get(each)[-1] for each in gradients] == [64, 32]
        count = sys.getrefcount(x)
        op.backward(x, x, x, 2.0, wrt=("x", "y"))
        assert sys.getrefcount(x) == count
    assert cuda.get(op(others[1][:2], x[2:], 2.0)).dtype == "f2"
    assert cuda.get(op(x[::2], x[2:], 2.0)).tolist() == [6, 24]


def test_a_replay_on_tensors_is_checked_like_the_first_call(need, monkeypatch):
    torch = need("torch")
    x, out = torch.tensor([-1.0, 2.0]), torch.zeros(2)
    thrice(lambda: (ca.relu(x), ca.relu(x, out=out)))
    with monkeypatch.context() as patched:
        patched.setattr(Runner, "launch", None)
        version = out._version
        assert ca.relu(x).tolist() == ca.relu(x, out=out).tolist() == [0, 2]
        assert out._version > version
    assert ca.relu(torch._neg_view(x)).tolist() == [1, 0]
    assert ca.relu(x.clone().requires_grad_()).requires_grad
    assert ca.relu(x.double()).dtype == torch.float64
    with torch.inference_mode():
        frozen = torch.zeros(2)
        thrice(lambda: ca.relu(x, out=frozen))
    with pytest.raises(ValueError, match="inference tensor"):
        ca.relu(x, out=frozen)
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        ca.relu(x)


def outcome(op, *args):
    try:
        return op(*args).tolist()
    except TypeError as error:
        return str(error)


def assert_replays_change_nothing(arrays):
    """Arrays of one shape and many dtypes, as data and as a condition, on cold and warm ops."""
    for formula in lambda q: ca.dequantize(q, 1.0), lambda q: ca.where(q, 1.0, 2.0):
        cold = [outcome(ca.fuse(formula), array) for array in arrays]
        assert {type(each) for each in cold} == {list, str}
        warm = ca.fuse(formula)
        for _ in range(4):
            assert [outcome(warm, array) for array in arrays] == cold


@pytest.mark.filterwarnings("ignore:.*(quantize|ComplexHalf)")
def test_a_replay_tells_apart_all_of_torchs_dtypes(need, monkeypatch):
    """DLPack describes uint1 to uint7 as uint8, and int1 to int7 as int8."""
    torch = need("torch")
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    tensors = [
        torch.quantize_per_tensor(torch.ones(4), 1.0, 0, dtype)
        if str(dtype).startswith("torch.q")
        else torch.ones(4 * dtype.itemsize, dtype=torch.uint8).view(dtype)
        for dtype in dtypes
    ]
    tensors += [torch._neg_view(torch.ones(4)), torch.ones(4, dtype=torch.complex64).conj()]
    assert_replays_change_nothing(tensors)
    x, out = torch.ones(4), torch.zeros(4, dtype=torch.int8)
    thrice(lambda: ca.quantize(x, 1.0, out=out))
    with pytest.raises(TypeError, match="int4 are not supported"):
        ca.quantize(x, 1.0, out=out.view(torch.int4))
    monkeypatch.setattr(Runner, "launch", None)
    assert ca.quantize(x, 1.0, out=out).tolist() == [1] * 4


def test_a_replay_tells_apart_all_of_numpys_dtypes():
    kinds = [v for v in vars(ml_dtypes).values() if isinstance(v, type) and np.generic in v.mro()]
    dtypes = map(np.dtype, [*"?bBhHiIlLefdgFD", ">f2", ">f4", "S1", "V1", "V2", "M8[s]", *kinds])
    assert_replays_change_nothing([np.ones(4 * t.itemsize, "u1").view(t) for t in dtypes])


def test_a_replay_tells_apart_cupys_dtypes(cuda):
    op = ca.fuse(lambda q: ca.dequantize(q, 1.0))
    for kind in "u1", "i1", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2:
        data = np.array([1, 200]).astype(kind)
        array = cuda.put(data)
        assert cuda.get(thrice(lambda array=array: op(array))).tolist() == data.tolist()
    for kind in "i2", "u2", "?", ml_dtypes.int4, ml_dtypes.float8_e5m2fnuz:
        with pytest.raises(TypeError, match=r"not supported|bool array"):
            op(cuda.put(np.ones(2, kind)))


@pytest.mark.filterwarnings("ignore:a tuple of arrays")
def test_a_tuple_of_numbers_is_an_array_and_is_never_replayed_as_another():
    x = np.ones(2)
    for _ in range(3):
        for dy in (1.0, 2.0), (3.0, 4.0):
            assert ca.relu.backward(dy, x).tolist() == list(dy)
            assert ca.relu(dy).tolist() == list(dy)
    thrice(lambda: ca.relu.backward(x, x))
    with pytest.raises(ValueError, match="dy has shape"):
        ca.relu.backward((x,), x)


def test_a_replay_tells_apart_whatever_decides_a_call():
    op, data = ca.fuse(lambda x, k, flip: (-x if flip else x) / k), np.arange(1.0, 13)
    square = data[:9].reshape(3, 3)
    arrays = [data[:3], data[:4], data[:6:2], data[2::-1], square, square.T, data[:1].reshape(())]
    arrays += [data[:3].astype(t) for t in ("f4", ">f4", "f2", ml_dtypes.bfloat16)]
    for _ in range(4):
        for x in arrays:
            for k, flip in ((2.0, False), (2.0, True), (4.0, True), (4, True), (8, True)):
                y = op(x, k, flip)
                assert y.dtype == x.dtype.newbyteorder("=")
                np.testing.assert_array_equal(y.astype("f8"), x.astype("f8") / (-k if flip else k))
    with pytest.raises(TypeError, match="int64"):
        op(np.arange(3), 2.0, False)


def test_a_replay_refuses_every_overlap_but_the_exact_one():
    a = np.arange(16.0)
    thrice(lambda: ca.relu(a[:4], out=a[8:12]))
    for start in range(9):
        if 0 < abs(start - 4) < 4:
            with pytest.raises(ValueError, match="overlaps"):
                ca.relu(a[4:8], out=a[start : start + 4])
        else:
            assert ca.relu(a[4:8], out=a[start : start + 4]).tolist() == [4, 5, 6, 7]
    square = a.reshape(4, 4)
    thrice(lambda: ca.relu(square.T, out=np.empty((4, 4))))
    with pytest.raises(ValueError, match="overlaps"):
        ca.relu(square.T, out=square)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="None is immortal, and has no count")
def test_a_replay_that_gives_up_returns_a_new_reference_to_none():
    pairs = np.ones(8)
    thrice(lambda: ca.relu(pairs[::2], out=pairs[1::2]))
    before = sys.getrefcount(None)
    for _ in range(5000):
        ca.relu(pairs[::2], out=pairs[1::2])
    assert abs(sys.getrefcount(None) - before) < 1000


def test_a_replay_neither_leaks_nor_steals_a_reference():
    x, pairs = np.ones(4), np.ones(8)
    even, odd = pairs[::2], pairs[1::2]
    calls = (lambda: ca.relu(x, out=x), lambda: ca.relu(even, out=odd))
    for call in calls:
        thrice(call)
    before = list(map(sys.getrefcount, (x, even, odd, x.dtype)))
    for call in calls * 5000:
        call()
    assert list(map(sys.getrefcount, (x, even, odd, x.dtype))) == before
    replayed, ordinary = thrice(lambda: ca.relu(x)), x.copy()
    assert sys.getrefcount(replayed) == sys.getrefcount(ordinary)


def test_a_replay_lets_other_threads_run():
    x, calls = np.ones(1 << 22), []
    thrice(lambda: ca.celu(x, out=x))
    go, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and calls.append("other"))
    other.start()
    sys.setswitchinterval(1000)  # so that only a call can give the other thread its turn
    try:
        go.set()
        for _ in range(1000):
            if not calls:
                ca.celu(x, out=x)
        assert calls == ["other"]
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_replay_that_cannot_allocate_raises_and_the_process_ends_cleanly():
    script = """
import resource, numpy as np, cudnn_act as ca
x = np.broadcast_to(np.float32(1), 1 << 25)
for _ in range(3):
    ca.relu(x)
resource.setrlimit(resource.RLIMIT_AS, (1 << 26, -1))
try:
    ca.relu(x)
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    print(ca.relu(x)[-1])
"""
    finished = python(script, OMP_NUM_THREADS="1")
    assert (finished.returncode, finished.stdout) == (0, "1.0\n")
