"""The row kernels: their grids and sm_90 code at the sizes of real models, and their results."""

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from benchmarks.fusions import add_norm
from cudnn_act.backends.cuda.backend import BACKEND, geometry_of
from testkit.helpers import assert_same_bits, backward_recipe, normal
from tools import sass

BF16 = np.dtype(ml_dtypes.bfloat16)
#: Those of an H100.
PROCESSORS, REGISTERS = 132, 1 << 16
LOCAL_MEMORY, PREFETCH = r"\b(LDL|STL)", r"CCTL.*PF2"
VOCABULARIES = 6554, 16385, 32000, 50257, 128_256, 151_936, 262_143, 262_144
#: Each op, its arguments from a matrix and a row, and the names of its weights.
OPS = {
    "softmax": (ca.softmax, lambda x, w: (x, -1), ()),
    "log_softmax": (ca.log_softmax, lambda x, w: (x, -1), ()),
    "rms_norm": (ca.rms_norm, lambda x, w: (x, w, 1e-5, -1), ("weight",)),
    "layer_norm": (ca.layer_norm, lambda x, w: (x, w, w, 1e-5, -1), ("weight", "bias")),
    "add_norm": (add_norm, lambda x, w: (x, w, x), ("w",)),
}


@pytest.fixture
def _tools(need):
    need("cuda.bindings.nvrtc")
    if sass.find_tool("nvdisasm") is None:
        need("nvidia-cuda-nvdisasm")


def tasks(name, shape, wrt=()):
    """Those of the op, or of its gradients."""
    (op, arguments, _), x = OPS[name], np.empty(shape, BF16)
    args, dy = arguments(x, x[0]), (x, x) if op is add_norm else x
    if wrt:
        return [each.task for each in backward_recipe(op, dy, args, wrt, "cuda").commands]
    return [each.task for each in op._operation.recipe(args, None, "cuda").commands]


def grid(task):
    return geometry_of(BACKEND.signature(task), task, [0] * len(task.layout.operands)).grid[0]


@pytest.mark.parametrize("rows", [4096, 8192])
@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "add_norm"])
def test_a_norms_gradient_fills_the_gpu_and_its_partial_sums_add_a_tenth_at_most(name, rows):
    for width in (*range(768, 16384 + 1, 256), 1000, 1152, 4099, 16383):
        main, *additions = tasks(name, (rows, width), ("x", *OPS[name][2]))
        signature, layout = BACKEND.signature(main), main.layout
        assert signature.holds_sums, "they would pass through memory for each row"
        written = main.parts * sum(layout.elements(o) * o.size for o in layout.sums)
        assert written + sum(each.layout.bytes for each in additions) <= layout.bytes / 10, width
        assert grid(main) // PROCESSORS * signature.block >= 8 * 32, width


@pytest.mark.parametrize("name", OPS)
def test_the_kernels_without_sums_fill_the_gpu(name):
    for width in range(768, 16384 + 1, 256):
        for (task,) in tasks(name, (4096, width)), tasks(name, (4096, width), ("x",)):
            assert grid(task) // PROCESSORS * BACKEND.signature(task).block >= 8 * 32, width


def kernels():
    """The tightest for registers run by default. `make stress` has every class of width."""
    tight = {"layer_norm": (768, 12288, 16384), "rms_norm": (16384,), "softmax": (8192,)}
    for width in (*range(768, 4096, 256), *range(4096, 16384 + 1, 1024)):
        for name in OPS:
            marks = () if width in tight.get(name, ()) else pytest.mark.slow
            yield pytest.param(name, width, marks=marks)


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize(("name", "width"), list(kernels()))
def test_a_kernel_has_two_blocks_on_a_processor_or_prefetches_and_does_not_spill(name, width):
    for wrt in dict.fromkeys([(), ("x",), ("x", *OPS[name][2])]):
        task = tasks(name, (4096, width), wrt)[0]
        kernel, signature = sass.chosen(task), BACKEND.signature(task)
        assert not kernel.count(LOCAL_MEMORY), wrt
        # A quarter of the registers serves every fourth warp, in multiples of 8 for each thread.
        if -(-2 * signature.block // 128) * 32 * -(-kernel.registers // 8) * 8 > REGISTERS / 4:
            layout = task.layout
            streams = sum(layout.elements(o) == layout.size for o in layout.inputs)
            assert kernel.count(PREFETCH) == streams * signature.vectors, wrt
            assert grid(task) * signature.block // signature.team < 0.6 * 4096, "too few next rows"


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_a_vocabulary_takes_one_launch_each_way(name):
    for width in VOCABULARIES:
        assert len(tasks(name, (64, width))) == len(tasks(name, (64, width), ("x",))) == 1


def assert_moves_vectors(task, phases, stores=True):
    """Each phase loads a vector in two aligned halves, and the last stores aligned vectors."""
    kernel, vectors = sass.chosen(task), BACKEND.signature(task).vectors
    assert kernel.count(r"LDG\.E\.128") >= 2 * vectors * phases
    assert kernel.count(r"STG\.E\.128") == vectors * stores
    assert not kernel.count(LOCAL_MEMORY)


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("width", [pytest.param(6555, marks=pytest.mark.slow), 50257])
def test_a_softmax_of_odd_width_has_vector_accesses(width):
    for wrt in (), ("x",):
        assert_moves_vectors(*tasks("softmax", (64, width), wrt), phases=3)


def loss_tasks(rows, width, reduction):
    """Those of a cross entropy, and those of its gradient."""
    op, labels = ca.cross_entropy, np.zeros(rows, "i8")
    args = np.empty((rows, width), BF16), labels, -100, reduction, 0.1, -1
    dy = np.ones(rows if reduction == "none" else (), "f4")
    both = (
        op._operation.recipe(args, None, "cuda"),
        backward_recipe(op, dy, args, ("logits",), "cuda"),
    )
    return [[each.task for each in recipe.commands] for recipe in both]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_cross_entropy_takes_at_most_two_launches_each_way(reduction):
    for width in VOCABULARIES:
        assert max(map(len, loss_tasks(8192, width, reduction))) <= 2, width


@pytest.mark.usefixtures("_tools")
def test_a_cross_entropy_of_odd_width_has_vector_accesses():
    (forward, _), (_, backward) = loss_tasks(8192, 50257, "mean")
    assert_moves_vectors(forward, phases=2, stores=False)
    assert_moves_vectors(backward, phases=3)


@pytest.mark.memcheck
def test_a_cross_entropy_of_odd_width_has_the_cpus_bits(cuda):
    x, labels = normal((8, 20001), BF16), np.array([0, 1, 7, 8, 16384, 19999, 20000, -100])
    assert_same_bits(cuda.run(ca.cross_entropy, x, labels), ca.cross_entropy(x, labels))
    args = np.ones((), "f4"), x, labels
    assert_same_bits(cuda.run(ca.cross_entropy.backward, *args), ca.cross_entropy.backward(*args))


@pytest.mark.simulated
@pytest.mark.parametrize("width", [6555, 50257])
def test_only_the_ends_of_an_odd_row_are_stored_by_element(cuda, machine, width):
    cuda.run(ca.softmax, normal((8, width), BF16))
    assert machine.calls["vector stores"] >= 8 * (width // 8 - 1)


@ca.fuse
def of_a_slice(logits, columns, top, label):
    return ca.exp(logits - top) - ca.where(columns == label, 1.0, 0.0)


@pytest.mark.usefixtures("_tools")
@pytest.mark.parametrize("columns", [3200, 2257])
def test_a_slice_of_the_columns_of_odd_rows_is_loaded_in_vectors(columns):
    logits, top = np.empty((64, 50257), BF16), np.empty((64, 1), "f4")
    args = logits[:, -columns:], np.empty(columns, "f4"), top, top
    (command,) = of_a_slice._operation.recipe(args, None, "cuda").commands
    kernel = sass.chosen(command.task)
    vectors = kernel.in_flight + 1  # in its main loop, and in that for what is left over
    assert kernel.count(r"LDG\.E\.128") == (2 + 3) * vectors  # of the logits, and of float32
    assert kernel.count(r"STG\.E\.128") == vectors
    assert not kernel.count(LOCAL_MEMORY)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, "f4", "f8"], ids=str)
def test_such_a_slice_has_the_cpus_bits(cuda, dtype):
    logits, columns = normal((9, 4203), dtype), np.arange(4203, dtype="f4")
    top, label = normal((9, 1)), np.arange(9, dtype="f4")[:, None] * 523
    there = list(map(cuda.put, (logits, columns, top, label)))
    for part in slice(0, 2056), slice(2056, None):
        got = of_a_slice(there[0][:, part], there[1][part], *there[2:])
        assert_same_bits(cuda.get(got), of_a_slice(logits[:, part], columns[part], top, label))


@ca.fuse
def masked(x, mask, w):
    y = ca.log_softmax(ca.where(mask, x * w, -9.0))
    return y, ca.cast(y, "float32"), ca.reduce_sum(x)


@pytest.mark.assumption
@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(771, BF16), (2557, "f8"), (16383, "f4"), (32768, "f2"), (50257, BF16), (262_143, BF16)],
    ids=str,
)
def test_long_and_odd_rows_have_the_cpus_bits_at_every_alignment(cuda, width, dtype):
    x, w = normal((9 if width < 99_999 else 2, width), dtype), normal(width, seed=1)
    args = x, normal(x.shape, seed=2) > -1, w
    for got, want in zip(cuda.run(masked, *args), masked(*args), strict=True):
        assert_same_bits(got, want)


@pytest.mark.memcheck
def test_odd_rows_in_place_leave_the_gaps_between_them_alone(cuda):
    want = normal((8, 16391), BF16)
    there = cuda.put(want)
    for whole in there, want:
        ca.softmax(whole[:, 1:-1], out=whole[:, 1:-1])
    assert_same_bits(cuda.get(there), want)


@pytest.mark.assumption
@pytest.mark.memcheck
@pytest.mark.racecheck
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 217, 768), BF16),  # a crew of teams that straddle warps
        ((150, 5, 24), "f4"),  # several crews in a block
        ((1, 21, 4099), "f2"),  # held sums of a swept row
        ((1, 19, 16384), BF16),
        ((2, 19, 20001), "f4"),  # sums in memory
    ],
    ids=str,
)
def test_sums_over_rows_count_each_row_once(cuda, shape, dtype):
    x, dy = normal(shape, dtype), normal(shape, dtype, 1)
    w, wrt = normal((shape[0], 1, shape[2]), dtype, 2), ("x", "weight", "bias")
    dx, *sums = cuda.run(ca.layer_norm.backward, dy, x, w, w, wrt=wrt)
    assert_same_bits(dx, ca.layer_norm.backward(dy, x, w, w, wrt=wrt)[0])
    x, dy = x.astype("f8"), dy.astype("f8")
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    for got, terms in zip(sums, (dy * y, dy), strict=True):
        want = terms.sum(1, keepdims=True)
        np.testing.assert_allclose(got.astype("f8"), want, float(ml_dtypes.finfo(dtype).eps), 1e-4)


@pytest.mark.memcheck
@pytest.mark.racecheck
def test_a_team_that_takes_several_rows_does_each(cuda, monkeypatch):
    monkeypatch.setattr("cudnn_act.backends.cuda.rows.PROCESSORS", 1)
    op, x = ca.fuse(lambda x: ca.softmax(x)), normal((11, 16384), BF16)
    assert grid(op._operation.recipe((x,), None, "cuda").commands[0].task) < len(x)
    assert_same_bits(cuda.run(op, x), op(x))
