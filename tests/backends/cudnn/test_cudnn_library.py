"""The binding and descriptor ownership, against the real libcudnn. None of this needs a GPU."""

import collections
import copy
import ctypes
import gc
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import compat
from cudnn_act.backends.base import CUDNN_MODES
from cudnn_act.backends.cudnn import library as binding
from cudnn_act.backends.cudnn import resources
from cudnn_act.support.dtypes import DType
from testkit.helpers import python

#: A library of the wheel, given the suffix of its part.
FILE = "bin/cudnn{}64_9.dll" if sys.platform == "win32" else "lib/libcudnn{}.so.9"
#: On Windows, loading cuDNN adds its folder to this, where a child would then find it.
PATH = os.environ["PATH"]


@pytest.fixture(scope="module")
def wheel(need):
    return Path(next(iter(need("nvidia.cudnn").__path__)))


@pytest.fixture(scope="module")
def headers(wheel):
    text = "".join(path.read_text() for path in sorted((wheel / "include").glob("cudnn*.h")))
    return re.sub(r"/\*.*?\*/|//[^\n]*", " ", text, flags=re.DOTALL)


def ctype_of(declaration):
    if re.search(r"(Handle|Descriptor)_t \*", declaration):
        return ctypes.POINTER(ctypes.c_void_p)
    for pattern, ctype in (
        (r"char \*", ctypes.c_char_p),
        (r"void \*|(Handle|Descriptor|cudaStream)_t", ctypes.c_void_p),
        (r"size_t", ctypes.c_size_t),
        (r"double", ctypes.c_double),
        (r"\bint\b|cudnn\w+_t", ctypes.c_int),
    ):
        if re.search(pattern, declaration):
            return ctype
    assert declaration.strip() == "void", declaration
    return None


@pytest.mark.parametrize("name", [*binding.CHECKED, *binding.UNCHECKED])
def test_a_signature_is_the_headers(headers, name):
    result, parameters = re.search(rf"(\w+ \*?) ?CUDNNWINAPI\s+{name}\(([^)]*)\)", headers).groups()
    declared = ctype_of(result), list(filter(None, map(ctype_of, parameters.split(","))))
    assert declared == binding.UNCHECKED.get(name, (ctypes.c_int, binding.CHECKED.get(name)))


def test_the_enum_values_are_the_headers(headers):
    values = {name: int(n) for name, n in re.findall(r"(CUDNN_\w+)\b[^,={};]*=\s*(\d+)", headers)}
    types = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF"}
    ours = {
        **{f"CUDNN_ACTIVATION_{mode.upper()}": n for mode, n in CUDNN_MODES.items()},
        **{f"CUDNN_DATA_{types[dtype]}": n for dtype, n in binding.DATA_TYPES.items()},
        **{f"CUDNN_{n}": getattr(binding, n) for n in ("PROPAGATE_NAN", "NOT_PROPAGATE_NAN")},
        "CUDNN_TENSOR_NCHW": binding.TENSOR_NCHW,
    }
    theirs = {name: getattr(compat, name) for name in compat.__all__ if name.isupper()}
    assert ours.items() <= values.items()
    assert theirs.items() <= values.items()


def read_back(libcudnn, handle):
    fields = ctypes.c_int(), ctypes.c_int(), ctypes.c_double()
    libcudnn.call(
        "cudnnGetActivationDescriptor", ctypes.c_void_p(handle), *map(ctypes.byref, fields)
    )
    return tuple(field.value for field in fields)


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("sigmoid", {}, (0, 1, 0)),
        ("relu", {"propagate_nan": False}, (1, 0, 0)),
        ("tanh", {}, (2, 1, 0)),
        ("clipped_relu", {}, (3, 1, 6)),
        ("clipped_relu", {"ceiling": 2.5}, (3, 1, 2.5)),
        ("elu", {"alpha": -0.25}, (4, 1, -0.25)),
        ("identity", {}, (5, 1, 0)),
    ],
)
def test_a_native_mode_owns_a_real_descriptor(libcudnn, mode, options, expected):
    with ca.ActivationDescriptor(mode, **options) as act:
        assert act.is_native
        assert read_back(libcudnn, act.handle) == expected


def test_a_tensor_descriptor_spans_the_array(libcudnn):
    size = ctypes.c_size_t()
    with resources.flat_tensor(DType.FLOAT16, 2**31 - 1) as tensor:
        libcudnn.call("cudnnGetTensorSizeInBytes", ctypes.c_void_p(tensor), ctypes.byref(size))
    assert size.value == 2 * (2**31 - 1)


@pytest.fixture
def calls(libcudnn, monkeypatch):
    """How often each activation-descriptor function of the real library is called."""
    gc.collect()
    counts = collections.Counter()
    for verb in ("Create", "Destroy"):
        name = f"cudnn{verb}ActivationDescriptor"
        real = getattr(libcudnn.dll, name)
        monkeypatch.setattr(
            libcudnn.dll, name, lambda at, verb=verb, real=real: counts.update([verb]) or real(at)
        )
    return counts


def test_the_handle_is_destroyed_once_on_close(calls):
    with ca.ActivationDescriptor("relu") as act:
        assert (act.closed, calls) == (False, {"Create": 1})
    assert (act.closed, calls) == (True, {"Create": 1, "Destroy": 1})
    act.close()
    del act
    gc.collect()
    assert calls == {"Create": 1, "Destroy": 1}


def test_the_handle_is_destroyed_on_collection(calls):
    ca.ActivationDescriptor("elu")
    assert calls == {"Create": 1, "Destroy": 1}


def test_the_handle_is_destroyed_when_construction_fails_half_way(calls, monkeypatch):
    monkeypatch.setitem(CUDNN_MODES, "relu", 99)
    with pytest.raises(ca.CudnnError, match="CUDNN_STATUS_BAD_PARAM") as caught:
        ca.ActivationDescriptor("relu")
    assert calls == {"Create": 1, "Destroy": 1}
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.function) == (2000, "cudnnSetActivationDescriptor")


def test_a_bad_parameter_never_reaches_cudnn(calls):
    with pytest.raises(ValueError, match="ceiling"):
        ca.ActivationDescriptor("clipped_relu", np.nan)
    assert not calls


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_descriptor_cannot_be_duplicated(duplicate):
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        duplicate(ca.ActivationDescriptor("relu"))


@pytest.mark.parametrize("present", [[], ["graph"], ["ops"], None], ids=str)
def test_a_broken_install_gives_an_exception_and_no_abort(wheel, tmp_path, present):
    broken, main = tmp_path / "nvidia" / "cudnn", FILE.format("")
    (broken / main).parent.mkdir(parents=True)
    (broken / main).write_bytes(b"junk" if present is None else (wheel / main).read_bytes())
    link = shutil.copy if sys.platform == "win32" else os.symlink
    for part in present or ():
        link(wheel / FILE.format(f"_{part}"), broken / FILE.format(f"_{part}"))
    if present == ["ops"]:  # it would find the whole install's graph library beside its target
        (broken / FILE.format("_graph")).write_bytes(b"truncated")
    python(
        f"""
        import sys, numpy as np, pytest, cudnn_act as ca
        sys.path.insert(0, {str(tmp_path)!r})
        sys.modules["cuda.pathfinder"] = None
        act = ca.ActivationDescriptor("relu")
        assert act.is_native and act.handle is None and act(np.array([-1.0])) == 0
        with pytest.raises(ca.BackendUnavailableError, match="reinstall nvidia-cudnn") as caught:
            act(np.ones(1), backend="cudnn")
        assert {Path(main).name!r} in str(caught.value)
    """,
        PATH=PATH,
    )


def test_the_wheel_is_found_without_pathfinder(wheel):
    python(
        """
        import sys, cudnn_act as ca
        sys.modules["cuda.pathfinder"] = None
        assert ca.ActivationDescriptor("relu").handle
    """,
        PATH=PATH,
    )


def test_a_copy_that_the_program_has_loaded_is_shared(wheel, tmp_path):
    other = shutil.copy(wheel / FILE.format(""), tmp_path)
    python(f"""
        import ctypes
        from cudnn_act.backends.cudnn import library
        theirs = ctypes.CDLL({other!r})
        assert ctypes.CDLL(library._locate())._handle == theirs._handle
    """)
