"""`report`: what a step holds and drops, and what the backend has done."""

import pytest

from tests.torch.test_modules import saved_by

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ROWS, WIDTH = 32, 16
SIZE = ROWS * WIDTH * 4


@pytest.fixture
def model(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return self.down(nn.functional.gelu(self.up(x)) * 2).flip(0)

    return nn.Sequential(*(Block() for _ in range(3)))


def test_an_eager_model_holds_what_autograd_saves_but_its_parameters(torch, twins, model):
    x, weights = torch.randn(ROWS, WIDTH), {p.data_ptr() for p in model.parameters()}
    saved = {t.data_ptr(): t.nbytes for t in saved_by(torch, model, x)[1]}
    with twins.report() as report:
        for rows in ROWS, 4, ROWS:  # the most counts, and not the sum
            model(x[:rows].clone()).sum().backward()
    assert report.held == sum(size for at, size in saved.items() if at not in weights) == 9 * SIZE
    assert report.dropped == 0
    assert "6.1 kB  *.down: float32 [32, 16]" in str(report)
    assert "No compiled code ran" in str(report)


def test_a_model_that_was_compiled_before(torch, twins, fast, model):
    x, compiled = torch.randn(ROWS, WIDTH), fast(model)
    want = torch.autograd.grad(compiled(x).sum(), list(model.parameters()))
    with torch.compiler.set_stance("fail_on_recompile"), twins.report() as report:
        for _ in range(2):
            found = torch.autograd.grad(compiled(x).sum(), list(model.parameters()))
    torch.testing.assert_close(found, want, rtol=0, atol=0)
    assert (report.held, report.dropped) == (6 * SIZE, 3 * SIZE)
    text = str(report)
    assert "6 x gelu, mul test_report.py" in text
    assert "6 x flip test_report.py" in text
    assert "no region takes this function" in text
    compiled(x).sum().backward()
    assert str(report) == text


def test_a_long_report_fits_one_screen_and_has_the_largest_first(torch, twins, fast):
    names = "flip roll cumsum sort tril triu argsort logcumsumexp".split()  # noqa: SIM905

    def function(xs):
        arguments = {"roll": (1,), "tril": (), "triu": ()}
        return [getattr(x, n)(*arguments.get(n, (0,))) for n, x in zip(names, xs, strict=True)]

    with twins.report() as report:
        fast(function)([torch.ones(4**n, 2) for n in range(1, 9)])
    lines = str(report).splitlines()
    assert [line.split()[4] for line in lines[2:-1]] == names[:1:-1]
    assert lines[-1].endswith("in 2 more")


def test_checkpoints_hooks_and_version_checks_work_inside(torch, twins, model):
    from torch.utils.checkpoint import checkpoint

    x, seen = torch.randn(ROWS, WIDTH, requires_grad=True), []
    with twins.report() as report:
        checkpoint(model, x, use_reentrant=False).sum().backward()
    assert report.held == SIZE
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t)
    with hooks, twins.report() as outer, twins.report() as inner:
        x.sin().sum().backward()
    assert (len(seen), outer.held, inner.held) == (1, SIZE, SIZE)
    with twins.report():
        y = x.exp().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_log_says_each_thing_once(torch, fast, caplog, model):
    compiled = fast(model)
    for rows in 4, 5, 6:
        compiled(torch.randn(rows, WIDTH)).sum().backward()
    assert [message.split(" at ")[0] for message in caplog.messages] == [
        "left flip",
        "fused gelu, mul",
    ]
    assert all(message.endswith("[3 x 256 B]") for message in caplog.messages)
