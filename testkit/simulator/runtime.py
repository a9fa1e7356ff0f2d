"""The CUDA runtime and driver calls that CuPy makes, answered by the simulated machine.

Cython modules look each other's functions up in `__pyx_capi__` when they are imported, so these
have to be in place before `import cupy`. This is private API, which is why tests pin CuPy.
"""

import ctypes
import sys
import types

from testkit.simulator import kernels
from testkit.simulator.device import DEVICES, MACHINE, NOT_READY, Stream, Violation

#: Any other call makes a context on the current device, as the runtime does when it is first used.
_WITHOUT_CONTEXT = {
    *("getDevice", "setDevice", "getDeviceCount", "getDeviceProperties", "deviceGetAttribute"),
    *("driverGetVersion", "pointerGetMemoryType", "pointerGetAttributes"),
}
_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "intptr_t": ctypes.c_ssize_t,
    "float": ctypes.c_float,
    "PyObject *": ctypes.py_object,
}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _swap(module, name, implementation):
    needs_context = name not in _WITHOUT_CONTEXT

    def answer(*args, machine=MACHINE):
        with machine.lock:
            machine.calls[name] += 1
            if needs_context:
                machine.contexts.add(machine.device)
            return implementation(*args)

    setattr(module, name, answer)
    original = module.__pyx_capi__.get(name)
    if original is None or name == "pointerGetAttributes":  # returns a Cython class
        return
    signature = _capsule_name(original)
    result, parameters = ctypes.string_at(signature).decode()[:-1].split("(", 1)
    parameters = [] if parameters == "void" else parameters.split(", ")
    real = sum("__pyx" not in parameter for parameter in parameters)

    # Defaults, because this is still called while the interpreter tears modules down.
    def from_c(*args, violations=MACHINE.violations, anything=BaseException):
        try:
            return answer(*args[:real])
        except anything as error:  # an exception that escapes into C would crash
            violations.append(error)
            return None if result.startswith("Py") else 0

    argument_types = [_TYPES.get(parameter, ctypes.c_void_p) for parameter in parameters]
    callback = ctypes.PYFUNCTYPE(_TYPES[result.strip()], *argument_types)(from_c)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((original, callback)))
    module.__pyx_capi__[name] = _capsule(ctypes.cast(callback, ctypes.c_void_p), signature, None)


def _nothing(*args):
    pass


def _runtime_calls(m):
    def copy(target, source, size, kind, stream):
        # As with pageable memory on a real machine, the host side is read or written at once.
        if kind == 1:
            data = ctypes.string_at(source, size)
            m.enqueue(stream, lambda: ctypes.memmove(target, data, size))
        else:
            m.enqueue(stream, lambda: ctypes.memmove(target, source, size) and None)
            if kind == 2:
                m.synchronize(stream)

    def attribute(number, device):
        major, minor = divmod(m.capabilities[device], 10)
        return {75: major, 76: minor, 16: 132}.get(number, 0)  # the last is multiprocessors

    def create_stream(flags, *priority):
        return m.add(m.streams, Stream(m.device, blocking=not flags))

    def create_event(*flags):
        return m.add(m.events, (m.device, None, 0, None))

    def wait_for_event(event):
        _, stream, until, _ = m.events[event]
        stream.run(until)

    def launch_graph(graph, stream):
        for action in m.graphs[graph]:
            m.enqueue(stream, action)

    def properties(device):
        return {"name": b"Simulated GPU", "major": 9, "minor": 0, "totalGlobalMem": 1 << 33}

    def attributes(address):
        try:
            return types.SimpleNamespace(device=m.allocation_at(address).device, type=2)
        except Violation:
            return types.SimpleNamespace(device=0, type=0)  # its device is undefined

    return {
        "_ensure_context": _nothing,
        "driverGetVersion": lambda: 13000,
        "getDevice": lambda: m.device,
        "setDevice": m.set_device,
        "getDeviceCount": lambda: DEVICES,
        "getDeviceProperties": properties,
        "deviceGetAttribute": attribute,
        "deviceSynchronize": m.synchronize_all,
        "pointerGetMemoryType": lambda address: 0,
        "pointerGetAttributes": attributes,
        "malloc": lambda size: m.allocate(size, m.device),
        "hostAlloc": lambda size, flags: m.allocate(size, None),
        "free": m.free,
        "freeHost": m.free,
        "memcpyAsync": copy,
        "memcpy": lambda *args: (copy(*args, 0), m.synchronize(0))[0],
        "memsetAsync": lambda at, byte, n, s: m.enqueue(s, lambda: ctypes.memset(at, byte, n)),
        "streamCreateWithFlags": create_stream,
        "streamCreateWithPriority": create_stream,
        "streamDestroy": m.destroy_stream,
        "streamSynchronize": m.synchronize,
        "streamQuery": lambda s: NOT_READY if m.stream(s).work else 0,
        "streamWaitEvent": m.wait,
        "streamBeginCapture": lambda stream, *mode: setattr(m.stream(stream), "graph", []),
        "streamIsCapturing": lambda stream: m.stream(stream).graph is not None,
        "streamEndCapture": m.end_capture,
        "graphInstantiate": lambda graph: graph,
        "graphLaunch": launch_graph,
        "graphDestroy": _nothing,
        "graphExecDestroy": _nothing,
        "eventCreate": create_event,
        "eventCreateWithFlags": create_event,
        "eventDestroy": lambda event: m.events.pop(event) and None,
        "eventRecord": m.record,
        "eventQuery": m.query,
        "eventSynchronize": wait_for_event,
        "eventElapsedTime": lambda start, stop: 1.0,  # there is no time here
    }


def _driver_calls(m):
    modules, functions = {}, {}

    def load(image):
        m.outside_capture("a module was loaded")
        return m.add(modules, (kernels.Module(image, m.capabilities[m.device]), m.device))

    def load_file(path):
        with open(path, "rb") as file:
            return load(file.read())

    def launch(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        (module, device), name = functions[function]
        if device != m.device:
            raise Violation("a kernel of another device was launched")
        if (gz, by, bz, shared) != (1, 1, 1, 0) or gx >= 1 << 31 or gy > 65535 or bx > 1024:
            raise Violation(f"bad geometry {gx, gy, gz} x {bx, by, bz}")
        addresses, action = module.prepare(name, (gx, gy), bx, parameters)
        m.launch(name, stream, addresses, action)

    return {
        "moduleLoad": load_file,
        "moduleLoadData": load,
        "moduleUnload": _nothing,
        "moduleGetFunction": lambda module, name: m.add(functions, (modules[module], name)),
        "launchKernel": launch,
    }


def _install_bindings(m):
    """The calls that the package makes through cuda-python. A context is its device plus 1."""
    from cuda.bindings import driver

    def context_of(handle):
        alive = handle in m.streams and not m.streams[handle].destroyed
        return (0, m.streams[handle].device + 1) if alive else (400, None)

    driver.cuStreamGetCtx = context_of
    driver.cuDevicePrimaryCtxRetain = lambda device: (m.contexts.add(device) or 0, device + 1)
    driver.cuCtxPushCurrent = lambda context: (m.stack.append(context - 1) or 0,)
    driver.cuCtxGetDevice = lambda: (0, m.stack[-1])
    driver.cuCtxPopCurrent = lambda: (0, m.stack.pop() + 1)
    driver.cuThreadExchangeStreamCaptureMode = lambda mode: (0, m.exchange_mode(int(mode)))


def install():
    assert "cupy" not in sys.modules, "the simulated device must be installed before CuPy loads"
    from cupy_backends.cuda.api import driver, runtime

    for module, calls in ((runtime, _runtime_calls(MACHINE)), (driver, _driver_calls(MACHINE))):
        for name, implementation in calls.items():
            _swap(module, name, implementation)
    runtime.runtimeGetVersion = lambda: 12090
    _install_bindings(MACHINE)
