"""Streams, events, graphs and memory.

Work runs only when something waits for it, and no sooner than it has to. So wherever an ordering is
missing, the consumer runs before the producer and the result is wrong.
"""

import collections
import itertools
import threading

import numpy as np

DEVICES = 2
GLOBAL, RELAXED = 0, 2  # cudaStreamCaptureMode
NOT_READY, CAPTURED_EVENT = 600, 907
GUARD, GUARD_BYTE = 512, 0xA5


class Violation(Exception):  # noqa: N818
    """Something that a real driver would refuse, or that would be undefined there."""


class Stream:
    def __init__(self, device, blocking=False):
        self.device = device
        self.blocking = blocking
        self.work = collections.deque()
        self.queued = self.done = 0
        self.graph = None
        self.destroyed = False

    def append(self, action):
        self.work.append(action)
        self.queued += 1

    def run(self, until):
        while self.done < until:
            self.work.popleft()()
            self.done += 1

    def wait_for(self, other, until):
        if other is not self and other.done < until:
            self.append(lambda: other.run(until))


class Allocation:
    def __init__(self, size, device):
        self.size, self.device = size, device
        self.bytes = np.empty(size + 3 * GUARD, np.uint8)
        self.start = GUARD + -self.bytes.ctypes.data % GUARD
        self.address = self.bytes.ctypes.data + self.start
        self.guards = self.bytes[: self.start], self.bytes[self.start + size :]
        for guard in self.guards:
            guard[:] = GUARD_BYTE
        self.bytes[self.start : self.start + min(size, 1 << 20)] = 0xFF  # NaN in every float type

    def check(self):
        if any((guard != GUARD_BYTE).any() for guard in self.guards):
            raise Violation(f"a write went outside an allocation of {self.size} bytes")


class Machine:
    def __init__(self):
        self.lock = threading.RLock()
        self.handles = itertools.count(0x1000, 0x10)
        self.local = threading.local()
        #: The compute capability of each device, and those that have a context.
        self.capabilities = [90] * DEVICES
        self.contexts = set()
        #: Whether the threads of even-numbered blocks take their turns from the last to the first.
        #: Those of odd-numbered blocks go the other way.
        self.descending = False
        #: Only this many blocks at the end of each grid are run, so that a huge one is quick.
        self.last_blocks = 1 << 31
        self.streams = {}
        self.defaults = [Stream(device) for device in range(DEVICES)]
        self.events = {}
        self.graphs = {}
        self.allocations = {}
        #: Exceptions that could not be raised, because they arose under C code.
        self.violations = []
        self.calls = collections.Counter()
        #: (kernel or cuDNN function, stream handle, device) for everything launched.
        self.launches = collections.deque(maxlen=1000)

    @property
    def stack(self):
        """This thread's current contexts, by device. A new thread has none, and means GPU 0."""
        return vars(self.local).setdefault("stack", [])

    @property
    def device(self):
        return self.stack[-1] if self.stack else 0

    def set_device(self, device):
        """Since CUDA 12 this makes a context at once."""
        self.stack[-1:] = [device]
        self.contexts.add(device)

    def exchange_mode(self, mode):
        before, self.local.mode = getattr(self.local, "mode", GLOBAL), mode
        return before

    def unsafe(self, what):
        """Every capture counts as one in global mode, which is the strictest and torch's."""
        if getattr(self.local, "mode", GLOBAL) != RELAXED:
            self.outside_capture(what)

    def add(self, table, value):
        table[handle := next(self.handles)] = value
        return handle

    def stream(self, handle):
        stream = self.defaults[self.device] if handle in (0, 1, 2) else self.streams[handle]
        if stream.destroyed:
            raise Violation("a stream was used after it was destroyed")
        return stream

    def destroy_stream(self, handle):
        """Its queued work still runs."""
        vars(self.stream(handle)).update(blocking=False, destroyed=True)

    def enqueue(self, handle, action):
        stream = self.stream(handle)
        if stream.graph is not None:
            stream.graph.append(action)
        else:
            self._follow_legacy_rules(stream)
            stream.append(action)

    def _follow_legacy_rules(self, stream):
        default = self.defaults[stream.device]
        if stream.blocking:
            stream.wait_for(default, default.queued)
        elif stream is default:
            for other in self.streams.values():
                if other.blocking and other.device == stream.device:
                    stream.wait_for(other, other.queued)

    def launch(self, name, handle, addresses, action):
        if self.stream(handle).device != self.device:
            raise Violation(f"{name} was launched on another device's stream")
        for address in filter(None, addresses):
            if self.allocation_at(address).device != self.device:
                raise Violation(f"{name} was launched on memory of another device")
        self.launches.append((name, handle, self.device))
        self.enqueue(handle, action)

    def allocation_at(self, address):
        for allocation in self.allocations.values():
            if 0 <= address - allocation.address < allocation.size:
                return allocation
        raise Violation(f"{address:#x} is not device memory")

    def record(self, event, handle):
        stream = self.stream(handle)
        if self.events[event][0] != stream.device:
            raise Violation("an event was recorded on another device's stream")
        if stream.graph is None:
            self._follow_legacy_rules(stream)
        self.events[event] = (stream.device, stream, stream.queued, stream.graph)

    def wait(self, handle, event):
        stream, (_, source, until, graph) = self.stream(handle), self.events[event]
        if graph is not None:
            stream.graph = graph  # a fork or a join
        elif stream.graph is not None:
            raise Violation("a capturing stream waited for work outside its capture")
        elif source is not None:
            stream.wait_for(source, until)

    def query(self, event):
        self.unsafe("an event was queried")
        _, source, until, graph = self.events[event]
        if graph is not None:
            return CAPTURED_EVENT
        return 0 if source is None or source.done >= until else NOT_READY

    def outside_capture(self, what):
        if any(stream.graph is not None for stream in self.streams.values()):
            raise Violation(f"{what} during graph capture")

    def synchronize(self, handle):
        stream = self.stream(handle)
        if stream.graph is not None:
            raise Violation("a capturing stream was synchronised")
        self._follow_legacy_rules(stream)
        stream.run(stream.queued)

    def synchronize_all(self):
        with self.lock:
            for stream in [*self.streams.values(), *self.defaults]:
                stream.run(stream.queued)

    def end_capture(self, handle):
        graph = self.stream(handle).graph
        for stream in [*self.streams.values(), *self.defaults]:
            if stream.graph is graph:
                stream.graph = None
        return self.add(self.graphs, graph)

    def allocate(self, size, device):
        allocation = Allocation(size, device)
        self.allocations[allocation.address] = allocation
        return allocation.address

    def free(self, address):
        self.synchronize_all()  # as cudaFree does
        self.allocations.pop(address).check()

    def verify(self):
        """Finish all work, and raise whatever went wrong since the last call."""
        with self.lock:
            try:
                self.synchronize_all()
                for allocation in list(self.allocations.values()):
                    allocation.check()
            finally:
                found, self.violations[:] = self.violations[:], []
        if found:
            raise found[0]


MACHINE = Machine()
