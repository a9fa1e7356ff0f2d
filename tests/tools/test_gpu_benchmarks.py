"""As much of the GPU benchmarks as runs without a GPU. Nothing here is timed."""

import ctypes
import functools
import math
import os
import shutil
import subprocess
import types

import numpy as np
import pytest

import cudnn_act as ca
from benchmarks import fusions, workloads
from benchmarks.gpu import contenders, timings, tuning
from benchmarks.gpu.bench import Bench, sample
from benchmarks.peers import as_tensor
from benchmarks.timing import agrees
from cudnn_act.backends.cuda.backend import BACKEND, geometry_of
from cudnn_act.backends.cuda.form import RowTuning
from testkit.helpers import backward_recipe, python

pytestmark = pytest.mark.report

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def bench(machine):
    from benchmarks.gpu.rehearsal import Rehearsal

    with Rehearsal() as bench:
        yield bench


@pytest.fixture
def on_cpu(need):
    """What the contenders ask of a bench, for host arrays."""
    need("torch")
    return types.SimpleNamespace(
        peers={"torch", "torch.compile"}, tensor=as_tensor, torch_compiler="aot_eager"
    )


def assert_agrees_to_the_end(tensor, want):
    assert agrees(tensor.detach().float().numpy(), want.astype(np.float32)).all()


@pytest.mark.simulated
def test_a_contender_that_leaves_any_result_unwritten_is_not_timed(bench):
    def skips_the_last_element(x, y):
        plan = ca.relu.bind(x[:-1], out=y[:-1], backend="cuda")
        return lambda: (plan(), y)[1]

    sets = bench.sets(2, (1024,), FLOAT32)
    makers = {
        "ours": contenders.plan("relu"),
        "idle": lambda x, y: lambda: y,
        "short": skips_the_last_element,
        "idle later": lambda x, y: ca.relu.bind(x, out=y) if y is sets[0][1] else lambda: y,
        "another function": contenders.plan("gelu"),
        "right": contenders.plan("relu"),
    }
    row = bench.race(makers, sets, 8192)
    assert row["seconds"].keys() == {"ours", "right", "copy"}
    assert "1 of 1024 results are unwritten" in row["errors"]["short"]
    assert all(error.startswith("WrongResultError") for error in row["errors"].values())
    assert "ours" in bench.race({"ours": makers["idle"]}, sets, 8192)["errors"]


@pytest.mark.simulated
def test_the_contenders_and_the_copy_rotate_over_four_times_the_l2_cache(bench, machine):
    sets = bench.sets(2, (100,), FLOAT32)
    assert len({array.data.ptr for arrays in sets for array in arrays}) * 400 >= 4 * bench.l2_bytes
    assert len({copy().data.ptr for copy in bench.copies(800)}) == len(sets)
    calls = [contenders.plan("relu")(*arrays) for arrays in sets]
    replay = bench.capture(calls)
    machine.launches.clear()
    bench.seconds(replay)
    assert replay.launches == len(sets)
    assert not machine.launches, "the host launched something between the events"


@pytest.mark.simulated
def test_nvrtc_compiles_every_cupy_peer_and_the_comparison(tmp_path):
    code = """
        from testkit import simulator
        simulator.install()
        from benchmarks.gpu import contenders
        from benchmarks.gpu.bench import Bench
        from benchmarks.timing import agrees

        class Module:  # takes the machine code, which the simulated device cannot run
            def __init__(self, image, capability):
                print(image[1:4].decode())
            def prepare(self, *launch):
                return [], lambda: None

        simulator.kernels.Module = Module
        with Bench() as bench:
            for dtype in bench.dtypes:
                x, y = (bench.array((64,), dtype) for _ in range(2))
                for name in bench.names:
                    assert contenders.cupy_kernel(name)(x, y) is y
                ~agrees(bench.floats(x), bench.floats(y))
    """
    images = python(code, CUPY_CACHE_DIR=str(tmp_path)).stdout.split()
    assert set(images) == {"ELF"}
    assert len(images) > len(Bench.names) * len(Bench.dtypes)


def test_each_cupy_peers_formula_is_its_activation(tmp_path):
    if not (compiler := shutil.which(os.environ.get("CXX", "g++"))):
        pytest.skip("needs g++")
    source = "#include <math.h>\nfloat normcdff(float v) { return erfcf(-v / sqrtf(2)) / 2; }\n"
    for name, formula in contenders.ELEMENTWISE.items():
        source += f'extern "C" float peer_{name}(float v) {{ return {formula}; }}\n'
    command = [compiler, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "peers.so"]
    subprocess.run(command, input=source, text=True, check=True)
    peers, x = ctypes.CDLL(str(tmp_path / "peers.so")), np.linspace(-12, 12, 241, dtype=np.float32)
    for name in contenders.ELEMENTWISE:
        peer = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((f"peer_{name}", peers))
        op, rest = workloads.ours(name)
        np.testing.assert_allclose(list(map(peer, x)), op(x, *rest), 1e-5, 1e-6, err_msg=name)


@pytest.mark.parametrize("dtype", Bench.dtypes, ids=str)
@pytest.mark.parametrize("name", contenders.ELEMENTWISE)
def test_each_torch_peer_computes_our_value_and_gradient(on_cpu, name, dtype):
    (op, rest), (x, dy) = workloads.ours(name), (sample(2**20 + 1, dtype, s) for s in (0, 1))
    y = np.full_like(x, np.nan)
    contenders.forward(on_cpu, name, dtype)["torch"](x, y)()
    assert_agrees_to_the_end(as_tensor(y), op(x, *rest))
    gradient = contenders.backward(on_cpu, name, dtype)["torch"](x, dy, y)
    gradient()
    assert_agrees_to_the_end(gradient(), op.backward(dy, x, *rest))


def test_torch_compile_takes_each_common_activation_whole(on_cpu):
    x = sample(999, FLOAT32)
    for name in workloads.COMMON:
        op, rest = workloads.ours(name)
        compiled = contenders.forward(on_cpu, name, FLOAT32)["torch.compile"](x, x)
        assert_agrees_to_the_end(compiled(), op(x, *rest))


@pytest.mark.parametrize("dtype", Bench.dtypes, ids=str)
def test_torchs_channel_peers_compute_ours(on_cpu, dtype):
    x, other = (sample(2**20, dtype, seed).reshape(4, 256, 32, 32) for seed in (0, 1))
    w = sample(256, dtype)
    on_cpu.cupy = np
    for makers, arrays in [
        (contenders.scale_shift(on_cpu), (w, x)),
        (contenders.prelu(on_cpu), (w, x)),
        (contenders.scale_shift_gradients(on_cpu), (w, x, other)),
    ]:
        ours, theirs = (makers[who](*arrays, np.empty_like(x))() for who in ("ours", "torch"))
        assert_agrees_to_the_end(theirs, ours)


@pytest.mark.parametrize("case", Bench.fusions, ids=lambda case: case.name)
def test_torchs_fused_peers_compute_our_values_and_gradients(on_cpu, case):
    on_cpu.cupy, blocks = np, fusions.samples(case, Bench.dtypes[-1])
    pairs = zip(case.arrays, blocks, strict=True)
    arrays = [each.made(1, functools.partial(np.resize, block)) for each, block in pairs]
    ys = contenders.as_tuple(case.op(*arrays))
    dys = [np.resize(arrays[0].ravel("K")[::-1], y.shape) for y in ys]
    outs, slack = list(map(np.empty_like, ys)), 5 if ys[0].itemsize == 1 else 1
    races = [(contenders.fused(on_cpu, case, len(ys)), outs, slack)]
    if case.wrt:
        races += [(contenders.fused_gradients(on_cpu, case), [*dys, np.empty_like(arrays[0])], 5)]
    for makers, more, slack in races:
        ours, theirs = (makers[who](*arrays, *more)() for who in ("ours", "torch"))
        assert agrees(theirs.detach().float().numpy(), ours.astype(np.float32), slack).all()


CASES = {case.name: case for case in Bench.fusions}


@pytest.mark.simulated
def test_a_case_of_a_models_size_rotates_and_counts_each_array_that_it_must_move(bench):
    case, row = CASES["add and rms_norm of 4096x768"]._replace(batch=2), 768 * 2
    bench.l2_bytes = 10 * row
    for backward, arrays in (False, 4), (True, 5):
        sets, moved = timings._fused_sets(bench, case, backward)
        assert moved == (2 * arrays + 1) * row
        assert len({each[0].data.ptr for each in sets}) * moved >= 4 * bench.l2_bytes


def test_the_sweeps_have_every_parameter_of_the_row_kernels():
    swept = {field for *_, choices in tuning.ROW_SWEEPS for field in choices}
    assert swept == {f"{kind}.{f}" for kind in ("rows", "summing_rows") for f in RowTuning._fields}


@pytest.mark.parametrize(("name", "backward", "choices"), tuning.ROW_SWEEPS)
def test_each_choice_in_a_sweep_gives_another_kernel_or_grid(name, backward, choices):
    case, dtype = CASES[name], Bench.dtypes[-1]
    batch = case.batch or Bench.bytes // (math.prod(case.arrays[0].shape[1:]) * dtype.itemsize)
    arrays = [each.made(batch, lambda shape: np.empty(shape, dtype)) for each in case.arrays]
    values = case.op._definition.arguments(tuple(arrays), {})

    def launches(**changes):
        with tuning.tuned(case.op, **changes):
            if backward:
                recipe = backward_recipe(case.op, arrays[0], values, case.wrt, "cuda")
            else:
                recipe = case.op._operation.recipe(values, None, "cuda")
            task = recipe.commands[0].task
            aligned = [0] * len(task.layout.operands)
            return BACKEND.source(task), geometry_of(BACKEND.signature(task), task, aligned).grid

    seen = [launches()]
    for field, numbers in choices.items():
        for number in numbers:
            found = launches(**{field: number})
            assert found not in seen, f"{field}={number}"
            seen.append(found)
    assert launches() == seen[0]
