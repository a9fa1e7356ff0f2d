"""`cudnn_act.torch` beside `torch.nn`, in eager mode."""

import copy
import inspect
import pickle

import pytest

from testkit.helpers import python

TWINS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish
PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink""".split()  # noqa: SIM905
IN_PLACE = "CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish ReLU ReLU6 SELU SiLU".split()  # noqa: SIM905
FROM_RESULT = ["CELU", "ELU", "Hardsigmoid", "Hardtanh", "LeakyReLU", "ReLU", "ReLU6", "SELU"]
FROM_RESULT += ["Sigmoid", "Softplus", "Tanh"]
CASES = [(name, ()) for name in TWINS] + [
    ("CELU", (2,)),
    ("ELU", (0.5,)),
    ("GELU", ("tanh",)),
    ("GLU", (1,)),
    ("Hardshrink", (1.0,)),
    ("Hardtanh", (-3, 0.5)),
    ("LeakyReLU", (0.2,)),
    ("PReLU", (4, 0.1)),
    ("Softplus", (2.0, 1.0)),
    ("Softshrink", (1.0,)),
]
KINKS = [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0]


def outcome(module, x):
    """The result, and the gradients of the input and the parameters."""
    x = x.clone().requires_grad_()
    y = module(x * 1)
    (y * y.detach().cos()).sum().backward()
    return y, x.grad, [parameter.grad for parameter in module.parameters()]


def ran_a_kernel(y):
    """Whether the last step to `y` was a node of this library's, and not one of torch's ops."""
    return y.grad_fn.name() == "ForwardBackward"


def test_what_is_exported(twins):
    assert sorted(twins.__all__) == sorted(
        [
            *TWINS,
            "Softmax",
            "LogSoftmax",
            "ScaleShift",
            "optimize",
            "report",
            "ThresholdedReLU",
            "backend",
            "convert",
            "revert",
        ]
    )


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_has_torchs_signature_and_state_but_not_its_forward(torch, twins, name):
    ours, theirs = getattr(twins, name), getattr(torch.nn, name)
    shown = dict(inspect.signature(ours).parameters)
    assert (shown.pop("saves", None) is not None) == (name in FROM_RESULT)
    assert shown == inspect.signature(theirs).parameters
    assert repr(ours()) == repr(theirs())
    torch.testing.assert_close(ours().state_dict(), theirs().state_dict())
    assert ran_a_kernel(ours()(torch.ones(2, 2, requires_grad=True)))


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=str)
def test_a_twin_has_torchs_values_and_gradients_at_kinks_too(torch, twins, randn, name, arguments):
    x = randn(2, 4, 8, dtype=torch.float64)
    x[0, 0] = x.new_tensor(KINKS)
    ours, theirs = (getattr(space, name)(*arguments).double() for space in (twins, torch.nn))
    found, want = outcome(ours.to(x.device), x), outcome(theirs, x.cpu())
    assert ran_a_kernel(found[0])
    assert not ran_a_kernel(want[0])
    # torch's hard sigmoid has its slope in float32, whatever the dtype.
    rtol = 1e-7 if name == "Hardsigmoid" else 1e-11
    torch.testing.assert_close(found, want, rtol=rtol, atol=1e-13, check_device=False)


@pytest.mark.parametrize("name", [*IN_PLACE, "ThresholdedReLU"])
def test_inplace_overwrites_the_input_and_keeps_the_gradient(torch, twins, randn, name):
    make, x = getattr(twins, name), randn(3, 4)
    want = outcome(make(), x)
    found = outcome(make(inplace=True), x)
    assert ran_a_kernel(found[0])
    torch.testing.assert_close(found, want, rtol=0, atol=0)
    for given in (x.clone(), x.clone().requires_grad_() * 1):
        assert make(inplace=True)(given) is given
        assert torch.equal(given, want[0])


def test_inplace_refuses_a_leaf_that_requires_grad_as_torch_does(twins, randn):
    x = randn(4, grad=True)
    before = x.tolist()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        twins.SiLU(inplace=True)(x)
    assert x.tolist() == before


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("name", TWINS)
def test_under_autocast_a_twin_gives_torchs_dtype(torch, twins, randn, device, name, dtype):
    x = randn(2, 4, dtype=getattr(torch, dtype), grad=True)
    wide = torch.float64 if dtype == "float64" else torch.float32
    ours, theirs = (getattr(space, name)().to(device, wide) for space in (twins, torch.nn))
    with torch.autocast(device.type, torch.bfloat16):
        assert ran_a_kernel(ours(x))
        torch.testing.assert_close(ours(x), theirs(x))


def test_under_autocast_weights_get_gradients_in_their_own_dtype(torch, twins, randn, device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), twins.ScaleShift(4), twins.PReLU(4))
    with torch.autocast(device.type, torch.bfloat16):
        y = model.to(device)(randn(8, 4))
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


def test_thresholded_relu_is_torchs_threshold_with_a_value_of_zero(torch, twins, randn):
    x = randn(16)
    x[0] = 0.5
    ours, theirs = twins.ThresholdedReLU(0.5), torch.nn.Threshold(0.5, 0.0)
    torch.testing.assert_close(outcome(ours, x), outcome(theirs, x))


def test_scale_shift_starts_as_the_identity_and_learns_along_its_axis(torch, twins, randn):
    x = randn(2, 4, 3)
    module = twins.ScaleShift(3, axis=-1, device=x.device)
    y, _, gradients = outcome(module, x)
    assert torch.equal(y, x)
    torch.testing.assert_close(gradients, [(x * x.cos()).sum((0, 1)), x.cos().sum((0, 1))])


def test_scale_shift_may_have_several_axes_and_no_bias(twins):
    state = twins.ScaleShift((3, 4), bias=False).state_dict()
    assert {name: value.shape for name, value in state.items()} == {"weight": (3, 4)}


def test_a_model_survives_copying_and_pickling(torch, twins, randn, device):
    model = torch.nn.Sequential(twins.PReLU(3, 0.5), twins.ScaleShift(3), twins.ELU(2.0))
    x = randn(2, 3)
    for clone in (copy.deepcopy(model.to(device)), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone(x), model(x))


def test_modules_infer_shapes_on_the_meta_device(torch, twins):
    with torch.device("meta"):
        y = torch.nn.Sequential(twins.PReLU(4), twins.GLU())(torch.empty(2, 4, 6))
    assert (y.is_meta, y.shape) == (True, (2, 4, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "complaint"),
    [
        ("GLU", (), (2, 3), "must be even, got 3"),
        ("PReLU", (6,), (1, 2, 3), r"6 slopes.*\(1, 2, 3\)"),
        ("PReLU", (3,), (3,), "3 slopes"),
        ("ScaleShift", (4,), (2, 3), r"\(4,\) does not fit x of shape \(2, 3\)"),
        ("CELU", (0.0,), (2,), "alpha must be finite and not 0"),
        ("GELU", ("fast",), (2,), "'none' or 'tanh'"),
        ("Softshrink", (-1.0,), (2,), "0 or more"),
    ],
)
def test_a_wrong_shape_or_parameter_is_refused(torch, twins, name, arguments, shape, complaint):
    with pytest.raises(ValueError, match=complaint):
        getattr(twins, name)(*arguments)(torch.ones(shape))


def test_importing_without_torch_names_the_extra():
    done = python("import sys; sys.modules['torch'] = None; import cudnn_act.torch", check=False)
    assert "install the [torch] extra" in done.stderr


def saved_by(torch, function, *args):
    """The result, and the tensors that autograd keeps for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*args), saved


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in (*FROM_RESULT, "ThresholdedReLU")]
    + [(name, {"inplace": True}) for name in FROM_RESULT if name in IN_PLACE],
    ids=str,
)
def test_saving_the_output_needs_no_input_and_no_copy(torch, twins, randn, name, options):
    module, x = (
        getattr(twins, name)(**options, saves="output"),
        randn(9, dtype=torch.float64, grad=True),
    )
    y, saved = saved_by(torch, module, x + 0)
    assert [tensor.data_ptr() for tensor in saved] == [y.data_ptr()]
    assert ran_a_kernel(y)
    assert "saves='output'" in repr(module)
    assert torch.autograd.gradcheck(
        lambda x: module(x + 0), x, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: module(x + 0), x)


def test_saves_is_checked_when_the_module_is_made(twins):
    with pytest.raises(ValueError, match="'input' or 'output'"):
        twins.ReLU(saves="result")
    with pytest.raises(ValueError, match="negative_slope of 0 or more"):
        twins.LeakyReLU(-0.1, saves="output")
    with pytest.raises(TypeError, match="saves"):
        twins.GELU(saves="output")


def test_in_place_has_a_second_derivative(torch, twins, randn):
    x = randn(2, 3, dtype=torch.float64, grad=True)
    assert torch.autograd.gradgradcheck(lambda x: twins.SiLU(True)((x + 0).view(6)), x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["ReLU", "SiLU"])
def test_a_backward_hook_in_place_sees_what_it_does_on_torchs_module(torch, twins, randn, name):
    x, seen = randn(4, grad=True), []
    for space in twins, torch.nn:
        module = getattr(space, name)(inplace=True)
        module.register_backward_hook(lambda _, *gradients: seen.append(gradients))
        module(x * 1).sum().backward()
    torch.testing.assert_close(*seen)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["integer", "int8", "sparse", "nested", "quantized", "subclass"])
def test_what_no_kernel_takes_runs_as_the_parent_does(torch, twins, kind):
    class Tagged(torch.Tensor):
        pass

    x = torch.tensor([[-1.0, 2.0]])
    given, plain = {
        "integer": lambda: (x.long(), torch.Tensor.float),
        "int8": lambda: (x.char(), torch.Tensor.float),
        "sparse": lambda: (x.to_sparse(), torch.Tensor.to_dense),
        "nested": lambda: (torch.nested.nested_tensor([x[0]]), lambda y: y.to_padded_tensor(0)),
        "quantized": lambda: (torch.quantize_per_tensor(x, 1, 9, torch.quint8), torch.dequantize),
        "subclass": lambda: (x.as_subclass(Tagged), lambda y: y),
    }[kind]()
    y = twins.ReLU()(given)
    assert (type(y), y.dtype, plain(y).tolist()) == (type(given), given.dtype, [[0, 2]])


def test_an_error_in_a_kernels_call_is_not_hidden_by_the_parent(torch, twins, monkeypatch):
    def broken(*args):
        raise TypeError("a fault of the library")

    monkeypatch.setattr("cudnn_act.calls.operation.Operation.forward", broken)
    with pytest.raises(TypeError, match="a fault of the library"):
        twins.SiLU()(torch.ones(2))


def test_a_parameter_may_be_a_tensor_of_one_number(torch, twins, compiled):
    module, x = twins.LeakyReLU(torch.tensor(0.5)), torch.tensor([-2.0])
    assert module(x).item() == compiled(module)(x).item() == -1


def test_a_sharded_tensor_runs_as_the_parent_does(torch):
    python("""
        import torch, cudnn_act.torch as cat
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        x = distribute_tensor(torch.ones(4, 2), init_device_mesh("cpu", (2,)), [Shard(0)])
        y = cat.SiLU()(x)
        assert y.placements == x.placements
        assert torch.equal(y.to_local(), torch.nn.functional.silu(x.to_local()))
    """)
