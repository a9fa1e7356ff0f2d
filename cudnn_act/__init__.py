"""Neural-network activations for NumPy, CuPy, torch and other arrays.

cuDNN runs the modes it has. Generated kernels run all the rest, on CUDA, OpenCL and the CPU.
"""

import typing

from cudnn_act import ops as ops
from cudnn_act.backends.cpu.threads import get_num_threads as get_num_threads
from cudnn_act.backends.cpu.threads import set_num_threads as set_num_threads
from cudnn_act.calls.dispatch import available_backends as available_backends
from cudnn_act.descriptor import ActivationDescriptor as ActivationDescriptor
from cudnn_act.errors import BackendUnavailableError as BackendUnavailableError
from cudnn_act.errors import ClosedError as ClosedError
from cudnn_act.errors import CudnnError as CudnnError
from cudnn_act.errors import Error as Error
from cudnn_act.formula import advice as _advice
from cudnn_act.frameworks import frontends as _frontends  # noqa: F401
from cudnn_act.layer import Layer as Layer
from cudnn_act.op import Op as Op
from cudnn_act.op import fuse as fuse
from cudnn_act.op import packed as packed
from cudnn_act.ops import *  # noqa: F403
from cudnn_act.ops import ActivationMode as ActivationMode
from cudnn_act.plan import Explanation as Explanation
from cudnn_act.plan import Plan as Plan
from cudnn_act.stream import Stream as Stream

__version__ = "0.4.0"

_advice.OPS.update(ops.__all__)

if not typing.TYPE_CHECKING:  # a type checker cannot read this, and goes by the imports
    __all__ = [  # noqa: PLE0604
        *("ActivationDescriptor", "ActivationMode", "Explanation", "Layer", "Op", "Plan", "Stream"),
        *("BackendUnavailableError", "ClosedError", "CudnnError", "Error"),
        *("available_backends", "fuse", "get_num_threads", "packed", "set_num_threads"),
        *ops.__all__,
    ]

    def __getattr__(name: str) -> typing.NoReturn:
        remedy = f"; write {found}" if (found := _advice.spelling(name)) else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{remedy}")
