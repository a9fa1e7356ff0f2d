"""What to write in a fused function, in place of a name from NumPy, torch, JAX or ``math``."""

from __future__ import annotations

import dis
import types

#: The names of the built-in ops. The catalogue is in a higher layer, so the package fills this in.
OPS: set[str] = set()

#: What to write, for the names that are not an op's own or that mean something else here.
_SPELLINGS = {
    "sum": "ca.reduce_sum(x, axis)",
    "mean average": "ca.reduce_mean(x, axis)",
    "max amax fmax": "ca.reduce_max(x, axis), or ca.maximum(x, y) for two values",
    "min amin fmin": "ca.reduce_min(x, axis), or ca.minimum(x, y) for two values",
    "var": "ca.reduce_mean((x - ca.reduce_mean(x, axis)) ** 2, axis)",
    "std": "ca.sqrt(ca.reduce_mean((x - ca.reduce_mean(x, axis)) ** 2, axis))",
    "norm vector_norm": "ca.sqrt(ca.reduce_sum(x * x, axis))",
    "logsumexp": "ca.reduce_max(x - ca.log_softmax(x, axis), axis)",
    "astype to type type_as": "ca.cast(x, dtype)",
    "half float16": 'ca.cast(x, "float16")',
    "bfloat16": 'ca.cast(x, "bfloat16")',
    "float float32": 'ca.cast(x, "float32")',
    "double float64": 'ca.cast(x, "float64")',
    "clamp hardtanh hard_tanh": "ca.clip(x, min, max)",
    "clamp_min": "ca.maximum(x, y)",
    "clamp_max": "ca.minimum(x, y)",
    "masked_fill select": "ca.where(condition, x, y)",
    "detach": "ca.stop_gradient",
    "absolute fabs": "ca.abs",
    "rint around": "ca.round",
    "expit": "ca.sigmoid",
    "log2": "ca.log(x) / math.log(2)",
    "log10": "ca.log(x) / math.log(10)",
    "exp2": "2 ** x",
    "pow power": "x ** y",
    "square": "x * x",
    "add": "x + y",
    "sub subtract": "x - y",
    "mul multiply": "x * y",
    "div divide true_divide": "x / y",
    "neg negative": "-x",
    "isnan": "x != x",
}
_BY_NAME = {name: text for names, text in _SPELLINGS.items() for name in names.split()}

#: The keywords of other libraries' reductions.
KEYWORDS = {
    **dict.fromkeys(("dim", "dims", "axes"), "with axis= in its place"),
    **dict.fromkeys(("keepdim", "keepdims"), "without it, as reduced axes always stay"),
}

_LIBRARIES = ("numpy", "scipy", "cupy", "torch", "jax", "dask")


def spelling(name: str) -> str | None:
    """How this library spells another's function or method, if it has a way."""
    name = name.removesuffix("_")  # which marks torch's methods that work in place
    plain = name.replace("arc", "a").replace("_", "")  # as in arctan and hard_swish
    ops = (f"ca.{op}" for op in OPS if op.replace("_", "") == plain)
    return _BY_NAME.get(name) or next(ops, None)


def failed_call(error: BaseException) -> str | None:
    """The name of the function whose call in the user's code raised ``error``.

    It is None if an operator raised the error, and empty if the name cannot be found.

    Compiled functions such as ``math.exp`` and ``np.exp`` have no frame, and do not name
    themselves in their errors. So the name is read from the caller's bytecode.
    """
    step, place = error.__traceback__, None
    while step and (package := _package(step.tb_frame)) not in _LIBRARIES:
        place, step = place if package == "cudnn_act" else step, step.tb_next
    if place is None:
        return ""
    frame = place.tb_frame
    code = (each for each in dis.get_instructions(frame.f_code) if each.opname != "KW_NAMES")
    *before, call = (each for each in code if each.offset <= place.tb_lasti)
    if "CALL" not in call.opname:
        return None
    # Drop the arguments. The function is the last expression that starts where the call starts.
    while before and (before[-1].positions == call.positions or _start(before[-1]) != _start(call)):
        before.pop()
    load = next((each for each in reversed(before) if each.opname.startswith("LOAD")), None)
    if load is None:
        return ""
    if load.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return str(load.argval)
    # A variable may hold the function, as in `activation(x)`, or its name, as for `getattr`.
    held = {**frame.f_globals, **frame.f_locals}.get(load.argval, load.argval)
    return held if isinstance(held, str) else getattr(held, "__name__", "")


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _start(instruction: dis.Instruction) -> tuple[int | None, ...] | None:
    """The line and the column at which its source begins."""
    return instruction.positions and instruction.positions[::2]
