"""Every use of torch's private API, for what no public call can do or tell.

Nothing is looked up at import. A name that a new torch has dropped gives an error that says so,
and only where it is needed. The tests resolve each one, and check what it does.
"""

from __future__ import annotations

import contextlib
import operator
import re
import sys
import traceback
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.autograd import forward_ad

from cudnn_act.errors import BackendUnavailableError

#: The function that packs a saved tensor, and the one that unpacks it.
SavedHooks: TypeAlias = tuple[Callable[[torch.Tensor], object], Callable[[Any], torch.Tensor]]

PATHS = {
    "dispatch_modes": "_C._len_torch_dispatch_stack",
    "dispatch_mode": "_C._get_dispatch_mode",
    "mode_keys": "_C._TorchDispatchModeKey",
    "is_tracing": "_C._is_tracing",  # `torch.jit.is_tracing` takes three times as long
    "dispatch_keys": "_C._dispatch_keys",
    "keys": "_C.DispatchKey",
    "is_transforming": "_C._are_functorch_transforms_active",  # any of `torch.func`
    "below_autograd": "_C._AutoDispatchBelowAutograd",  # operators skip their autograd kernel in it
    "has_storage": "_C._has_storage",  # a batch, and a tensor under a transform, have none
    "is_old_batch": "_C._functorch.is_legacy_batchedtensor",
    "add_batch": "_add_batch_dim",
    "remove_batch": "_remove_batch_dim",
    "nn": "_C._nn",  # the compiler traces some of `nn.functional` down to these
    "fake": "_subclasses.FakeTensor",
    "register_backend": "_dynamo.register_backend",
    "frames": "_C._dynamo.eval_frame",
    "is_zero": "Tensor._is_zerotensor",  # autograd makes zeros that have no memory
    "engine": "autograd.Variable._execution_engine",
    "wrapper": "Tensor._make_wrapper_subclass",
    "without_torch_function": "_C.DisableTorchFunction",
    "tree_map": "utils._pytree.tree_map",
    "saved_hooks": "_C._autograd._top_saved_tensors_default_hooks",
    "push_saved_hooks": "_C._autograd._push_saved_tensors_default_hooks",
    "pop_saved_hooks": "_C._autograd._pop_saved_tensors_default_hooks",
    "allows_saved_hooks": "_C._autograd._saved_tensors_hooks_is_enabled",
    # What Dynamo puts into a graph, or knows about it.
    "higher_order_op": "_ops.HigherOrderOperator",
    "plain_higher_order_op": "_higher_order_ops.BaseHOP",
    "set_grad_mode": "_C._set_grad_enabled",
    # A stream or another object, from the table that Dynamo fills before each call of a graph.
    "object_of_graph": "_dynamo.graph_bytecode_inputs.get_external_object_by_index",
    "traced_code": "_guards.TracingContext.get_traced_code",
    # If a backend raises this, Dynamo runs the function eagerly, and compiles those it calls.
    "skip_frame": "_dynamo.exc.SkipFrame",
    # If it raises this, Dynamo traces the function again.
    "trace_again": "_dynamo.exc.TensorifyScalarRestartAnalysis",
    "reorder_graphs": "_C._dynamo.eval_frame._set_lru_cache",  # whether the last used goes first
    "compile": "_dynamo.optimize",  # `torch.compile`, which can also raise at a graph break
    "dynamo_config": "_dynamo.config",
    "dynamo_errors": "_dynamo.exc",
    "bytecode": "_dynamo.bytecode_transformation",
    "blocking_mode": "utils._python_dispatch.any_torch_dispatch_mode_on_stack",
    "global_hooks": "nn.modules.module._has_any_global_hook",
    "backward_pass": "_C._current_graph_task_id",  # which is -1 outside one
    # What torch's own generated code calls. The public ways take twice as long or more.
    "empty_on_cpu": "_C._dynamo.guards._empty_strided_cpu",
    "raw_stream": "_C._cuda_getCurrentRawStream",
}


#: Higher-order ops, by the names that ``higher_order_name`` gives.
CHECKPOINTS = "tag_activation_checkpoint", "wrap_activation_checkpoint"
CUSTOM_FUNCTION, NESTED_REGION = "autograd_function_apply", "invoke_subgraph"
BRANCHES = "cond", "switch"
#: These only call their bodies. The second kind traces them if autograd is at work.
CALLING = "hints_wrapper", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"
CALLING_WITHOUT_AUTOGRAD = "cond", "while_loop"
#: Either eager mode calls the very same op, as it does for `flex_attention`, or the op only calls
#: the function that it stands for.
AS_IN_EAGER_MODE = frozenset(
    """associative_scan auto_functionalized auto_functionalized_v2 call_torchbind
    custom_function_call dynamo_bypassing_wrapper executorch_call_delegate _export_tracepoint
    flat_apply flex_attention flex_attention_backward flex_gemm inline_asm_elementwise
    invoke_leaf_function map_impl out_dtype print register_hook run_with_rng_state scan strict_mode
    switch trace_wrapped triton_kernel_wrapper_functional triton_kernel_wrapper_mutation
    while_loop_stack_output with_effects""".split()  # noqa: SIM905
).union(CALLING, CALLING_WITHOUT_AUTOGRAD)

#: The method by which `nn.DataParallel` makes a shallow copy of a module.
REPLICATE = "_replicate_for_data_parallel"
#: A variable of the wrapper that `@torch.no_grad()` makes.
GRAD_MODE_DECORATOR = "ctx_factory"
_MODE_CHANGES = re.compile(
    "set_|enter|exit|_nesting|autocast|sdpa_kernel|backend_from_string|exchange_?[dD]evice"
    "|saved_tensors_hooks_|dynamic_layer_stack"
)


class ContextSettings(NamedTuple):
    """What a traced ``autograd.Function`` told its ``ctx``. Each index is a position."""

    #: Among the saved values. The others were set as attributes.
    saved_for_backward_idx: Sequence[int]
    #: Among the outputs.
    non_differentiable_idx: Sequence[int]
    dirty_idx: Sequence[int] = ()
    output_grad_dtypes: Sequence[torch.dtype | None] | None = None


class _Private:
    """Has each of ``PATHS`` as an attribute, which is looked up when it is first used."""

    def __getattr__(self, name: str) -> Any:
        try:
            found = vars(self)[name] = operator.attrgetter(PATHS[name])(torch)
        except KeyError:
            raise AttributeError(name) from None
        except AttributeError:
            raise BackendUnavailableError(
                f"torch {torch.__version__} lacks torch.{PATHS[name]}, which this version of "
                "cudnn_act needs; it is tested with torch 2.11 to 2.16"
            ) from None
        return found


PRIVATE = _Private()
#: The globals of two modules, which every call reads.
_FORWARD_AD, _PROFILER = vars(forward_ad), vars(torch.autograd.profiler)


def is_dual() -> bool:
    """Whether a level of forward-mode AD is open."""
    return bool(_FORWARD_AD["_current_level"] >= 0)


@contextlib.contextmanager
def in_dual_level() -> Iterator[None]:
    """A compiled graph opens torch's one level without telling Python. This tells it."""
    before, _FORWARD_AD["_current_level"] = _FORWARD_AD["_current_level"], 0
    try:
        yield
    finally:
        _FORWARD_AD["_current_level"] = before


def opens_dual_level(target: object) -> bool:
    """Whether it is the function by which a compiled graph does that."""
    return getattr(target, "__name__", None) == "_enter_dual_level"


def is_watched() -> int:
    """True if any mode, tracer, transform or level of forward-mode AD is looking at tensors."""
    watched: int = (
        _FORWARD_AD["_current_level"] >= 0
        or PRIVATE.dispatch_modes()
        or PRIVATE.is_tracing()
        or PRIVATE.is_transforming()
    )
    return watched


def is_observed() -> int:
    """``is_watched``, or the profiler runs. Then a kernel takes the way that these can follow."""
    return _PROFILER["_is_profiler_enabled"] or is_watched()


def is_recording() -> bool:
    """Whether a tracer is at work that sees torch's operators only, and not our writes."""
    if PRIVATE.dispatch_modes():
        recorders = PRIVATE.mode_keys.PROXY, PRIVATE.mode_keys.FAKE
        return any(PRIVATE.dispatch_mode(key) is not None for key in recorders)
    return bool(PRIVATE.is_tracing())


def is_transformed() -> bool:
    """Whether a tracer, a transform or forward-mode AD is at work. Other modes only look on."""
    return bool(is_watched() and (is_dual() or is_recording() or PRIVATE.is_transforming()))


def fake_mode() -> object:
    """The mode under which new tensors are fake, or None."""
    return PRIVATE.dispatch_mode(PRIVATE.mode_keys.FAKE) if PRIVATE.dispatch_modes() else None


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass that runs torch's operators itself, as fake tensors do."""
    return bool(PRIVATE.dispatch_keys(tensor).has(PRIVATE.keys.Python))


def is_fake(value: object) -> bool:
    """Whether it is the compiler's stand-in for a plain tensor."""
    return type(value) is PRIVATE.fake


def writes_to(tensor: torch.Tensor) -> int:
    """How often it or a view of its memory has been written to. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


#: The same for a tensor that autograd can save, which is no inference tensor.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_of_a_leaf(tensor: torch.Tensor) -> bool:
    """Whether it is a leaf of autograd's graph, or a view of one."""
    return base_of(tensor).is_leaf


def batch_level(value: object) -> int:
    """For a batch of autograd's own, older ``vmap``, the innermost level. For all else, 0."""
    if not (isinstance(value, torch.Tensor) and PRIVATE.is_old_batch(value)):
        return 0
    return next((level for level in range(63, 1, -1) if len(unbatched(value, level))), 1)


def unbatched(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """Such a batch, with that level as its first axis. It is empty if there is no such level."""
    whole: torch.Tensor = PRIVATE.remove_batch(tensor, level, 0, 0)
    return whole


def register_backend(backend: Callable[..., object], name: str) -> None:
    import torch._dynamo  # noqa: F401  # which takes a second

    PRIVATE.register_backend(backend, name)


def saved_hooks() -> SavedHooks | None:
    """The innermost pair of ``saved_tensors_hooks``."""
    hooks: SavedHooks | None = PRIVATE.saved_hooks(False)
    return hooks


def is_checkpointing() -> bool:
    """Whether what autograd saves now goes to ``checkpoint``, in either of its two passes."""
    hooks = saved_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def may_hook_saved_tensors() -> bool:
    """Whether ``saved_tensors_hooks`` is allowed, and of any use: ``checkpoint`` holds nothing."""
    return bool(PRIVATE.allows_saved_hooks()) and not is_checkpointing()


def is_in_backward() -> bool:
    return bool(PRIVATE.backward_pass() != -1)


def has_global_observer() -> bool:
    """Whether all modules have a hook, or a dispatch mode is on under which Dynamo does not run."""
    modes, hooks = PRIVATE.dispatch_modes() and PRIVATE.blocking_mode(), PRIVATE.global_hooks()
    return bool(modes or hooks)


def has_hooks_inside(module: torch.nn.Module, children: Container[str] | None = None) -> bool:
    """Whether a submodule has hooks. If ``children`` is given, only those and theirs count."""
    for name, child in module._modules.items():
        if child is None or (children is not None and name not in children):
            continue
        forward = child._forward_hooks or child._forward_pre_hooks
        if forward or child._backward_hooks or child._backward_pre_hooks or has_hooks_inside(child):
            return True
    return False


def is_marked_for_dynamo(function: object) -> bool:
    """Whether ``torch.compile`` or ``torch.compiler.disable`` has decorated it."""
    return hasattr(function, "_torchdynamo_orig_callable")


def with_dynamo_settings(
    function: Callable[..., Any], dynamic: str, **settings: object
) -> Callable[..., Any]:
    """``function``, during which Dynamo has these settings and fixes no number named ``dynamic``.

    That is a regular expression. ``config.patch`` would take several times as long for each call.
    """
    shared: Any = torch.compiler.config
    sources = ",".join(filter(None, [shared.dynamic_sources, dynamic]))
    changes = (
        PRIVATE.dynamo_config._make_closure_patcher(**settings),
        shared._make_closure_patcher(dynamic_sources=sources),
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        undoings = [change() for change in changes]
        try:
            return function(*args, **kwargs)
        finally:
            for undo in undoings:
                undo()

    return call


def is_profiling() -> bool:
    return bool(_PROFILER["_is_profiler_enabled"])


def ask_for_the_whole_graph() -> None:
    """If the backend has been called for a piece of a graph under DDP, have Dynamo start over.

    Dynamo cuts a graph before a bucket's first product, which parts a region from its consumers.
    That lets gradients out of a backward pass that is compiled as a whole, and ours is not.
    """
    for frame, _ in traceback.walk_stack(None):
        splitter = frame.f_locals.get("self") if frame.f_code.co_name == "compile_fn" else None
        if type(splitter).__name__ == "DDPOptimizer" and len(vars(splitter)["buckets"]) > 1:
            vars(splitter).update(bucket_bytes_cap=sys.maxsize, first_bucket_cap=sys.maxsize)
            raise PRIVATE.trace_again(restart_reason="the backend needs no cuts for DDP")


def example_value(node: torch.fx.Node) -> Any:
    """The fake tensor, or other value, that Dynamo has worked out for a node."""
    return node.meta.get("example_value")


def set_example_value(node: torch.fx.Node, value: object) -> None:
    node.meta["example_value"] = value


def size_hint(size: torch.SymInt | torch.SymFloat) -> Any:
    """Its value in the call that is being compiled, without a guard. None if it depends on data."""
    return size.node.hint


def size_formula(size: torch.SymInt) -> Any:
    """As a SymPy expression."""
    return size.node.expr


def stream_index(node: torch.fx.Node) -> int | None:
    """The stream of a node inside ``with stream:``, for ``PRIVATE.object_of_graph``."""
    index: int | None = node.meta.get("custom", {}).get("stream")
    return index


def may_change_a_mode(target: object) -> bool:
    """Whether it is named like the functions by which a graph enters and leaves a mode."""
    return bool(_MODE_CHANGES.search(getattr(target, "__name__", "")))


def higher_order_name(target: Any) -> str | None:
    """None unless a node's target is an op that takes graphs or functions as arguments."""
    return target.name() if isinstance(target, PRIVATE.higher_order_op) else None


def has_eager_form(target: object) -> bool:
    """Whether it is of the family of higher-order ops that eager mode calls in the same way."""
    return isinstance(target, PRIVATE.plain_higher_order_op)


def checkpoint_context(body: torch.fx.GraphModule) -> object:
    """The ``context_fn`` that ``checkpoint`` was given for this block, or None."""
    return body.meta.get("_checkpoint_context_fn")


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether a graph's input is a parameter, a buffer or another tensor that a module holds."""
    is_marked = "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", ())
    return is_marked or isinstance(example_value(placeholder), torch.nn.Parameter)


def sets_grad_mode(target: object) -> bool:
    return target is PRIVATE.set_grad_mode


def reads_object_table(target: object) -> bool:
    """Whether a node's target takes an index into that table."""
    name = str(getattr(target, "_qualified_op_name", higher_order_name(target)))
    is_op = name.startswith(("streams::", "mempool::", "invoke_leaf_function"))
    return is_op or target is PRIVATE.object_of_graph


def traced_code() -> list[types.CodeType]:
    """The functions behind the graph that is being compiled, but for Dynamo's own wrappers."""
    return [c for c in PRIVATE.traced_code() or () if "DynamoAutogradFunction" not in c.co_qualname]


def opens_transform(target: object) -> bool:
    """Whether it is a function by which a compiled graph starts a transform of ``torch.func``."""
    names = [f"_{transform}_increment_nesting" for transform in ("grad", "jvp", "vmap")]
    return getattr(target, "__name__", None) in names


def bare_apply(node: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``node.apply`` without its preamble for ``torch.func``, which takes as long as a small op.

    Autograd's engine likewise calls ``node.backward`` directly from now on.
    """
    vars(node)["_backward_cls"].apply = node.backward
    apply: Callable[..., Any] = super(torch.autograd.Function, node).apply  # type: ignore[misc]
    return apply


def tensor_without_memory(cls: type[torch.Tensor], like: torch.Tensor) -> Any:
    """An instance of a subclass that runs torch's operators itself."""
    return PRIVATE.wrapper(cls, like.shape, dtype=like.dtype, device=like.device)


def give_memory(wrapper: torch.Tensor, owner: torch.Tensor) -> None:
    """Have a ``tensor_without_memory`` share the memory of an ordinary tensor."""
    with PRIVATE.without_torch_function():
        wrapper.data = owner


def after_backward(function: Callable[[], object]) -> None:
    """Call it when the backward pass that is now running ends."""
    PRIVATE.engine.queue_callback(function)


def current_stream(device: int) -> int:
    return int(PRIVATE.raw_stream(device))


def never_compile(functions: Iterable[types.CodeType]) -> None:
    """Have ``torch.compile`` run these, and all that they call, as plain Python."""
    frames = PRIVATE.frames
    skip = frames._FrameAction.SKIP
    for code in functions:
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
