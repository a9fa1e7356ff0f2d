"""Cross entropy through the backend, and the output head that takes its gradient in slices."""

import contextlib

import pytest

from benchmarks import footprint
from tests.torch.compiler.test_backend import assert_alike, fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

#: The vocabulary is cut into slices of 128, and the last one is shorter.
BATCH, LENGTH, WIDTH, CLASSES = 2, 9, 8, 300


def inputs(torch, dtype="float64", device="cpu", classes=CLASSES, length=LENGTH):
    torch.manual_seed(0)
    shapes = (BATCH, length, WIDTH), (classes, WIDTH), (classes,)
    floats = [torch.randn(shape).bfloat16().to(device, getattr(torch, dtype)) for shape in shapes]
    labels = torch.randint(classes, (BATCH, length)).to(device)
    labels[0, :3] = -100
    labels[1, 1:3] = labels.new_tensor([0, classes - 1])
    return [*(each.requires_grad_() for each in floats), labels]


def spellings(torch):
    f = torch.nn.functional if torch else None

    def flat(z, y, **options):
        return f.cross_entropy(z.view(-1, z.size(-1)), y.view(-1), **options)

    return {
        "mean": flat,
        "sum": lambda z, y: flat(z, y, reduction="sum"),
        "none": lambda z, y: flat(z, y, reduction="none"),
        "smoothed": lambda z, y: flat(z, y, label_smoothing=0.2),
        "ignoring a class": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
        "shifted": lambda z, y: flat(z[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
        "transposed": lambda z, y: f.cross_entropy(z.transpose(1, 2), y, reduction="none"),
        "transposed by keywords": lambda z, y: f.cross_entropy(z.transpose(dim0=1, dim1=2), y),
        "shifted and permuted": lambda z, y: f.cross_entropy(
            z[:, :-1].permute(0, 2, 1), y[:, 1:], reduction="none", label_smoothing=0.1
        ),
        "nll": lambda z, y: f.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
        "scaled": lambda z, y: flat(z / 0.7, y),
        "capped": lambda z, y: flat(3 * z * (z * z + 9).rsqrt(), y),
        "masked": lambda z, y: flat(z.masked_fill(z[0, 0].detach().abs() > 1e9, -torch.inf), y),
    }


def finishes(torch):
    return {
        "plain": lambda z: z,
        "soft cap": lambda z: (z / 3.3).tanh() * 3.3,
        "scale": lambda z: 0.25 * z.contiguous(),
        "widened": lambda z: z.to(torch.promote_types(z.dtype, torch.float32)),
    }


def model(torch, spelling="mean", finish="plain"):
    loss, finished = spellings(torch)[spelling], finishes(torch)[finish]

    def function(x, weight, bias, labels):
        logits = finished(torch.nn.functional.linear(x.sin() * 2, weight, bias))
        return loss(logits, labels), logits

    return function


def gradients(torch, loss, args, **options):
    dy = torch.linspace(1, 2, loss.numel()).to(loss).view(loss.shape)
    return torch.autograd.grad(loss, args[:3], dy, **options)


def outcome(torch, function, args):
    loss, logits = function(*args)
    return loss, logits, *gradients(torch, loss, args)


def is_sliced(caplog):
    return any("cross_entropy" in each and "in slices" in each for each in fused(caplog))


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("spelling", spellings(None))
def test_each_spelling_is_fused_and_right(torch, fast, caplog, spelling, returns_logits):
    whole = model(torch, spelling)
    function = whole if returns_logits else lambda *args: (whole(*args)[0], None)
    compiled = fast(function)
    for length in LENGTH, 12:  # the second has dynamic sizes
        args = inputs(torch, length=length)
        assert_alike(torch, outcome(torch, compiled, args), outcome(torch, function, args))
    assert is_sliced(caplog) or spelling == "masked"
    assert "left cross_entropy" not in caplog.text


@pytest.mark.parametrize("head", ["T", "mT", "t", "BART's"])
def test_other_spellings_of_a_head_take_their_gradient_in_slices(torch, fast, caplog, head):
    product = {
        "T": lambda x, weight: x @ weight.T,
        "mT": lambda x, weight: torch.matmul(x, weight.mT),
        "t": lambda x, weight: x.matmul(weight.t()),
        "BART's": lambda x, weight: torch.nn.functional.linear(x, weight) + shift.to(x.device),
    }[head]
    args, shift = inputs(torch), torch.randn(1, CLASSES, dtype=torch.float64)

    def function(x, weight, bias, labels):
        logits = product(x * bias[:WIDTH], weight)
        return spellings(torch)["mean"](logits, labels), logits

    assert_alike(torch, outcome(torch, fast(function), args), outcome(torch, function, args))
    assert is_sliced(caplog)


@pytest.mark.parametrize("finish", finishes(None))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "autocast"])
def test_gradients_are_as_close_to_float64_as_eager_modes(
    torch, fast, caplog, device, dtype, finish
):
    """A loss scale must arrive before any gradient is rounded to float16."""
    function, scale = model(torch, "mean", finish), 1024 if dtype == "float16" else 1

    def run(function, dtype):
        args = inputs(torch, dtype.replace("autocast", "float32"), device, classes=500, length=100)
        with torch.autocast(device.type, torch.bfloat16, dtype == "autocast"):
            loss, logits = function(*args)
        return loss, logits, *gradients(torch, loss * 1e-4 * scale, args)

    exact, eager, ours = run(function, "float64"), run(function, dtype), run(fast(function), dtype)
    assert is_sliced(caplog)
    unit = torch.finfo(torch.bfloat16 if dtype == "autocast" else eager[2].dtype).eps
    # The loss is one number, which eager mode can get right by luck. Our tanh differs from torch's
    # in the last bit. The input's gradient adds the slices' products, which rounds once more.
    for found, theirs, want, more in zip(ours, eager, exact, (1, 1 / 4, 1 / 4, 0, 0), strict=True):
        assert (found.dtype, found.stride()) == (theirs.dtype, theirs.stride())
        bound = torch.hypot(1.2 * (theirs - want).norm(), more * unit * want.norm())
        assert (found - want).norm() <= bound


@pytest.mark.parametrize("finish", ["plain", "soft cap"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_the_logits_ever_exist_whole(torch, fast, dtype, finish):
    args = inputs(torch, dtype, classes=4096, length=128)
    function, weights = fast(model(torch, "shifted", finish)), torch.nn.ParameterList(args[:3])
    size = BATCH * 128 * 4096 * args[0].itemsize
    found = footprint.memory(lambda: function(*weights, args[3])[0], weights)
    assert size < found["peak"] < 1.3 * size


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)])
def test_no_product_is_computed_twice(torch, fast, frozen):
    from torch.utils.flop_counter import FlopCounterMode

    args, counts = inputs(torch), []
    for n in frozen:
        args[n].requires_grad_(False)
    for function in model(torch), fast(model(torch)):
        loss, logits = function(*args)
        with FlopCounterMode(display=False) as counter:
            (loss + logits[0, 0, 0]).backward(retain_graph=True)
            loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def observers(torch):
    def hooked(loss, logits, args):
        logits.register_hook(lambda gradient: gradient.clamp(min=0) * 3)
        return gradients(torch, loss, args)

    def changed_in_place(loss, logits, args):
        logits.grad_fn.register_prehook(lambda given: (given[0].mul_(3), None)[1])
        return gradients(torch, loss, args)

    def retained(loss, logits, args):
        logits.retain_grad()
        loss.backward(inputs=[logits, args[0]])
        return logits.grad

    def asked(loss, logits, args):
        found, _ = torch.autograd.grad(loss, [logits, args[1]])
        logits.detach().zero_()
        return torch.from_numpy(found.numpy())

    def read_without_an_operator(loss, logits, args):
        first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
        alias = loss.new_empty(0)
        alias.data = first
        return alias + 0, torch.from_dlpack(torch.to_dlpack(second)) + 0

    def twice(loss, logits, args):
        return [gradients(torch, loss, args, retain_graph=True) for _ in range(2)]

    def second_order(loss, logits, args):
        first = gradients(torch, loss, args, create_graph=True)
        return first, gradients(torch, sum(each.square().sum() for each in first), args)

    def batched(loss, logits, args):
        return torch.autograd.grad(loss, args[:3], loss.new_tensor([1, 2]), is_grads_batched=True)

    return {
        **{f.__name__: f for f in (hooked, changed_in_place, retained, asked, twice, second_order)},
        "batched": batched,
        "read without an operator": read_without_an_operator,
        "another loss": lambda loss, z, args: gradients(torch, loss + z.logsumexp(-1).sum(), args),
        "only the logits": lambda loss, z, args: gradients(torch, z.sin(), args),
    }


@pytest.mark.parametrize("finish", ["plain", "soft cap"])
def test_returned_logits_have_their_place_in_autograd(torch, fast, caplog, finish):
    function = model(torch, "smoothed", finish)
    compiled = fast(function)
    for name, observe in observers(torch).items():
        found, want = (observe(*f(*(a := inputs(torch))), a) for f in (compiled, function))
        torch.testing.assert_close(found, want, msg=lambda text, name=name: f"{name}: {text}")
    assert is_sliced(caplog)


@pytest.mark.parametrize("finish", ["plain", "soft cap"])
def test_returned_logits_may_be_overwritten_before_backward(torch, twins, fast, caplog, finish):
    function, args = model(torch, "mean", finish), inputs(torch)
    want, compiled = outcome(torch, function, args)[2:], fast(function)
    for context in contextlib.nullcontext, twins.report, torch.autograd.graph.save_on_cpu:
        with context():
            loss, logits = compiled(*args)
        logits[..., :7] = -torch.inf
        assert_alike(torch, gradients(torch, loss, args), want)
    assert is_sliced(caplog)


def test_a_tied_weight_a_shift_and_a_learned_temperature(torch, fast, caplog):
    def function(x, weight, bias, labels):
        hidden = x + torch.nn.functional.embedding(labels.clamp(min=0), weight)
        logits = torch.nn.functional.linear(hidden, weight) + shift
        return spellings(torch)["mean"](logits / bias[:1].exp(), labels), logits

    args, shift = inputs(torch), torch.randn(1, CLASSES).double()
    assert_alike(torch, outcome(torch, fast(function), args), outcome(torch, function, args))
    assert is_sliced(caplog)
    assert not [each for each in fused(caplog) if each.startswith("fused add at")]


def test_backward_may_run_under_autocast(torch, fast, caplog):
    function, args = model(torch), inputs(torch, "float32")
    loss, _ = fast(function)(*args)
    with torch.autocast("cpu", torch.bfloat16):
        found = gradients(torch, loss, args)
    torch.testing.assert_close(found, outcome(torch, function, args)[2:])
    assert is_sliced(caplog)


def heads(torch):
    linear = torch.nn.functional.linear if torch else None
    return {
        "keywords": lambda x, w, b: linear(bias=b, weight=w, input=x),
        "a weight that is the input": lambda x, w, b: linear(w, w),
        "one bias for all classes": lambda x, w, b: linear(x, w, b[:1]),
        "a bias with two axes": lambda x, w, b: linear(x, w, b[None]),
        "a bias for each logit": lambda x, w, b: linear(x[0], w, x[1, :, :1] * b),
        "an input that is overwritten": lambda x, w, b: (linear((h := x + 1)[:, 1:], w), h.neg_())[
            0
        ],
    }


@pytest.mark.parametrize("head", heads(None))
def test_unusual_operands_of_a_head(torch, fast, caplog, head):
    linear, loss = heads(torch)[head], spellings(torch)["mean"]

    def function(*args):
        logits = linear(*args)
        return loss(logits, torch.arange(logits.numel() // CLASSES))

    args = inputs(torch)[:3]
    losses = (f(*args) for f in (fast(function), function))
    assert_alike(torch, *((y, gradients(torch, y, args, materialize_grads=True)) for y in losses))
    assert is_sliced(caplog) or head.startswith("a bias")


def test_axes_that_depend_on_sizes(torch, fast, randn):
    def function(x, labels):
        return torch.nn.functional.cross_entropy(x.transpose(1, x.size(0)), labels)

    x = randn(BATCH, LENGTH, CLASSES, grad=True)
    labels = inputs(torch, device=x.device)[3]
    assert_alike(torch, fast(function, dynamic=True)(x, labels), function(x, labels))


def test_a_copy_for_the_loss_keeps_its_values_when_the_logits_are_overwritten(torch, fast):
    def of_a_view(x, labels):
        logits = x * 2
        shifted = logits[:, :-1].contiguous()
        logits.neg_()
        return loss(shifted, labels[:, 1:].contiguous())

    def of_an_input(x, labels, other):
        widened = x.float()
        other.neg_()
        return loss(widened, labels)

    loss, labels = spellings(torch)["mean"], inputs(torch)[3]
    x = torch.randn(BATCH, LENGTH, CLASSES)
    torch.testing.assert_close(fast(of_a_view)(x, labels), of_a_view(x, labels))
    compiled, x = fast(of_an_input), x.bfloat16()
    for other in x.clone(), x.detach():  # only the second has the memory of `x`
        want = loss(x.float(), labels)
        torch.testing.assert_close(compiled(x, labels, other), want)


@pytest.mark.parametrize("shape", [(40, 7), (3, 5, 4, 6)])
@pytest.mark.parametrize("trains", [True, False])
def test_logits_that_no_linear_makes(torch, fast, caplog, randn, shape, trains):
    def function(x, labels):
        return torch.nn.functional.cross_entropy(x.tanh() * 5, labels, reduction="none")

    x, labels = randn(*shape, grad=trains), torch.randint(shape[1], (shape[0], *shape[2:]))
    found, want = (f(x, labels.to(x.device)) for f in (fast(function), function))
    assert_alike(torch, found, want)
    assert fused(caplog)[0].startswith("fused tanh, mul, cross_entropy")
    if trains:
        assert_alike(torch, *(torch.autograd.grad(y.square().sum(), x) for y in (found, want)))


def test_returned_logits_that_no_head_could_make_again_are_copied(torch, fast, caplog):
    def function(x, weight, bias, labels):
        logits = x @ weight.t() + bias
        return spellings(torch)["mean"](logits, labels), logits

    args = inputs(torch)
    loss, logits = fast(function)(*args)
    logits.data.zero_()
    assert_alike(torch, gradients(torch, loss, args), outcome(torch, function, args)[2:])
    assert fused(caplog)[0].startswith("fused cross_entropy")


@pytest.mark.parametrize("spelling", ["mean", "sum", "none"])
def test_all_labels_ignored(torch, fast, spelling):
    function, args = model(torch, spelling), inputs(torch)
    args[3].fill_(-100)
    assert_alike(torch, outcome(torch, fast(function), args), outcome(torch, function, args))


@pytest.mark.parametrize("is_fused", [True, False])
def test_rows_that_are_sliced_off_may_hold_anything(torch, request, randn, is_fused):
    def function(x, labels):
        return spellings(torch)["shifted"](x + poison, labels)

    x, labels = randn(BATCH, LENGTH, CLASSES, grad=True), inputs(torch)[3]
    poison = torch.zeros_like(x)
    poison[:, -1], poison[1, 4, 5] = torch.nan, -torch.inf
    compiled = request.getfixturevalue("fast" if is_fused else "usual")(function, dynamic=True)
    found, want = (f(x, labels.to(x.device)) for f in (compiled, function))
    assert want.isfinite()
    assert_alike(torch, *((y, torch.autograd.grad(y, x)) for y in (found, want)))


@pytest.mark.parametrize("label", [CLASSES, -1, 2**32 + 5])
def test_a_bad_label_fails_as_in_eager_mode(torch, fast, label):
    function, args = model(torch), inputs(torch)
    args[3][1, 4] = label
    for each in function, fast(function):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            each(*args)


def test_what_stays_torchs(torch, fast, caplog, randn):
    def function(x, labels):
        f = torch.nn.functional
        return (
            f.cross_entropy(x, labels, x[0].detach().abs()),
            f.cross_entropy(x, x.detach().softmax(-1)),
            f.nll_loss(x, labels),
            f.nll_loss(x.log_softmax(0), labels),
        )

    x, labels = randn(6, 5, grad=True), torch.arange(6) % 5
    assert_alike(torch, *(f(x, labels.to(x.device)) for f in (fast(function), function)))
    assert not [each for each in fused(caplog) if "cross_entropy" in each]


def test_a_small_call_of_a_graph_for_any_size(torch, usual, caplog):
    function = model(torch, "shifted and permuted", "soft cap")
    compiled = usual(function, dynamic=True)
    for length, classes in (9, 11), (70, 2000):
        args = inputs(torch, classes=classes, length=length)
        assert_alike(torch, outcome(torch, compiled, args), outcome(torch, function, args))
    assert "too small" in caplog.text
    assert is_sliced(caplog)


@pytest.mark.parametrize("is_inside", [True, False])
def test_under_a_checkpoint(torch, fast, caplog, is_inside):
    from torch.utils.checkpoint import checkpoint

    def checkpointed(function):
        return lambda *args: checkpoint(function, *args, use_reentrant=False)

    function, args = model(torch, "mean", "soft cap"), inputs(torch)
    compiled = fast(checkpointed(function)) if is_inside else checkpointed(fast(function))
    assert_alike(torch, outcome(torch, compiled, args), outcome(torch, function, args))
    assert is_sliced(caplog)
