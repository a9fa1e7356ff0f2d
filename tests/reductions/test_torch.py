"""Formulas that reduce, under autograd, `torch.func`, the compiler and export."""

import functools
import pickle
import random

import pytest

import cudnn_act as ca
from testkit import norms
from testkit.norms import as_tuple
from tests.reductions.cases import each_case


@pytest.fixture
def pair(torch, randn, formula):
    """Our op, the same in torch's ops, and float64 arguments."""
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in norms.CASES[formula]]
    return norms.fused(formula), functools.partial(formula, norms.Plain(torch)), args


def loss_of(function):
    return lambda *args: sum(
        (y.sin() * (n + 1)).sum() for n, y in enumerate(as_tuple(function(*args)))
    )


def derivatives(torch, function, args, orders):
    """The results, and the gradients of a loss of them, then those of a loss of the gradients..."""
    found = [as_tuple(function(*args))]
    for _ in range(orders):
        loss = loss_of(lambda: found[-1])() + 0 * sum(arg.sum() for arg in args)
        found.append(torch.autograd.grad(loss, args, create_graph=True))
    return found


def assert_close(torch, got, want):
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-8)


def random_formula(rng):
    """A function of `lib` and three arrays, as a few lines with at least one reduction."""
    lines = []

    def along_some_axes(name, **options):
        axis = rng.choice([-1, -1, -1, 0, (-1, -2), (0, -1), -2])
        return lambda lib, a, b: getattr(lib, name)(a, axis=axis, **options)

    names = "reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "softmax", "log_softmax"
    reducing = list(map(along_some_axes, names))
    reducing += [along_some_axes(name, eps=0.5) for name in ("layer_norm", "rms_norm")]
    plain = [
        lambda lib, a, b: a * b / 3,
        lambda lib, a, b: a - 0.5 * b,
        lambda lib, a, b: a / (2 + b * b),
        lambda lib, a, b: lib.where(a > 0.1, lib.sin(a), b),
    ]
    for n in range(rng.randint(2, 5)):
        choices = reducing if n == 1 or rng.random() < 0.4 else plain
        lines.append(
            (rng.choice(choices), rng.choice([n + 2, rng.randrange(n + 3)]), rng.randrange(n + 3))
        )
    pairs, results = rng.choice([None, None, False, True]), rng.choice([(-1,), (-1, 4)])

    def formula(lib, x, y, z):
        values = [x if pairs is None else lib.rope(x, y, 0.5, pairs), y, z]
        for line, a, b in lines:
            values.append(line(lib, values[a], values[b]))
        return tuple(values[n] + 0.25 * values[4] for n in results)

    return formula


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 400))]
)
def test_random_formulas_and_two_derivatives_against_float64(torch, randn, seed):
    rng = random.Random(seed)
    formula, full = (
        random_formula(rng),
        (rng.choice([1, 3]), rng.choice([1, 4]), rng.choice([2, 18])),
    )
    others = [tuple(rng.choice([n, n, 1]) for n in full[rng.randrange(2) :]) for _ in range(2)]
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in (full, *others)]
    ours, theirs = norms.fused(formula), functools.partial(formula, norms.Plain(torch))
    assert_close(torch, derivatives(torch, ours, args, 2), derivatives(torch, theirs, args, 2))
    rates = tuple(map(torch.cos, args))
    assert_close(torch, *(torch.func.jvp(f, tuple(args), rates) for f in (ours, theirs)))


@each_case
def test_two_derivatives(torch, pair):
    ours, theirs, args = pair
    assert_close(torch, derivatives(torch, ours, args, 2), derivatives(torch, theirs, args, 2))


@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
def test_a_third_derivative(torch, randn, name):
    args = [randn(2, 5, dtype=torch.float64, grad=True)]
    found = (derivatives(torch, getattr(lib, name), args, 3) for lib in (ca, norms.Plain(torch)))
    assert_close(torch, *found)


@each_case
def test_batches_of_any_argument_and_gradients_per_sample(torch, pair):
    ours, theirs, args = pair
    for chosen in {0, len(args) - 1}:
        batch = [
            torch.stack([a, a.cos(), -a], -1) if n == chosen else a for n, a in enumerate(args)
        ]
        axes = tuple(-1 if n == chosen else None for n in range(len(args)))
        for transform in lambda f: f, lambda f: torch.func.grad(loss_of(f), len(args) - 1):
            assert_close(torch, *(torch.vmap(transform(f), axes)(*batch) for f in (ours, theirs)))


@pytest.mark.parametrize("formula", [norms.add_norm, norms.softmax_over_channels])
def test_hessians_and_batched_gradients(torch, pair):
    ours, theirs, args = pair
    assert_close(torch, *(torch.func.hessian(loss_of(f))(*args) for f in (ours, theirs)))
    jacobian = functools.partial(
        torch.autograd.functional.jacobian, inputs=tuple(args), vectorize=True
    )
    assert_close(torch, jacobian(ours), jacobian(theirs))


@each_case
def test_the_compiler_takes_it_whole_with_its_gradient(torch, compiled, pair):
    ours, theirs, args = pair
    fast = compiled(lambda *args: ours(*args), fullgraph=True, dynamic=True)
    got, want = (torch.autograd.grad(loss_of(f)(*args), args) for f in (fast, theirs))
    assert_close(torch, got, want)


def test_the_compiler_takes_a_tuple_of_axes_and_sizes_that_change(torch, randn, compiled, usual):
    def function(lib, x, w):
        return lib.softmax(2 * x + 1, (0, 2)) * lib.rms_norm(x, w, axis=-1) + x.sin()

    for compile in compiled, usual:
        fast = compile(functools.partial(function, ca), fullgraph=True)
        for width in 4, 6, 9:
            x, w = randn(width + 1, 3, width), randn(width)
            torch.testing.assert_close(fast(x, w), function(norms.Plain(torch), x, w))


def test_axes_may_be_a_size_or_symbolic(torch, randn, compiled):
    x, fast = randn(2, 3, 4), compiled(lambda x, axes: ca.reduce_sum(x, axes), fullgraph=True)
    for axes in (0, 1), (1, 2), (2, 0):
        torch.testing.assert_close(fast(x, axes), x.sum(axes, keepdim=True))
        torch.testing.assert_close(ca.reduce_sum(x, torch.Size(axes)), x.sum(axes, keepdim=True))


def test_a_softmax_of_nothing_exports(torch):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: ca.softmax(x)})
    x = torch.ones(3, 0)
    assert torch.export.export(module(), (x,)).module()(x).shape == (3, 0)


@each_case
def test_export_records_standard_ops_for_any_batch(torch, pair):
    ours, theirs, args = pair
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, args: ours(*args)})()
    args = [arg.detach() for arg in args]
    sizes = [{0: torch.export.Dim.DYNAMIC} if len(arg) == 4 else None for arg in args]
    program = torch.export.export(module, (args,), dynamic_shapes=(sizes,))
    assert "cudnn_act" not in str([node.target for node in program.graph.nodes])
    args = [torch.cat([arg, arg.cos()]) if len(arg) == 4 else arg for arg in args]
    assert_close(torch, program.module()(args), theirs(*args))


def test_the_scale_of_a_dynamic_quantization_has_a_gradient_and_the_codes_none(torch, randn):
    x = randn(3, 8, grad=True)
    codes, scale = ca.quantize_dynamic(x, "int8")
    want = x.abs().amax(-1, keepdim=True) / 127
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (scale, want)))
    assert not codes.requires_grad
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: ca.quantize_dynamic(x)})
    exported = torch.export.export(module(), (x.detach(),)).module()
    torch.testing.assert_close(
        exported(x.detach()), ca.quantize_dynamic(x.detach()), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_a_converted_module_saves_only_its_result_as_torchs_does(torch, twins, randn, name):
    theirs, ours = getattr(torch.nn, name)(1), twins.convert(getattr(torch.nn, name)(1))
    ours, args = pickle.loads(pickle.dumps(ours)), [randn(2, 5, 3, dtype=torch.float64, grad=True)]
    y = ours(*args)
    assert type(ours) is getattr(twins, name)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors] == [y.data_ptr()]
    assert_close(torch, derivatives(torch, ours, args, 3), derivatives(torch, theirs, args, 3))
    assert ours(args[0].mT).stride() == theirs(args[0].mT).stride()
    with pytest.raises(IndexError):
        ours(randn(4))
    with pytest.warns(UserWarning, match="Implicit dimension"):
        assert_close(torch, getattr(twins, name)()(*args), getattr(torch.nn, name)(0)(*args))
