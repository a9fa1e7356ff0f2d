"""The runtime's own threads, for programs without OpenMP. They stay, and sleep when idle.

A caller claims idle workers, offers each its task, and sets to work itself. When it runs out of
work it withdraws the offers that nobody took, and waits only for the workers that came. So a worker
that is slow to wake, or could not be started, delays nothing, and callers share the pool without
waiting for each other.

Claims and threads are marked with the process's id. In the child of a fork, all therefore look
unclaimed and not yet started, even if the fork bypassed Python's hooks.
"""

from __future__ import annotations

import ctypes
import signal

from cudnn_act.backends.cpu import threads
from cudnn_act.backends.cpu.builder import Function, Record, Word, permanent, records, words
from cudnn_act.backends.cpu.jit import Target

#: A thread that waits spins for this long before it sleeps, so that a run of calls wakes nobody.
SPIN_NANOSECONDS = 50_000

#: Python's locks are in its stable ABI, work on every platform, and do not need the GIL.
_LOCKS = """
declare i64 @PyThread_allocate_lock()
declare void @PyThread_free_lock(i64)
declare i32 @PyThread_acquire_lock(i64, i64)
declare void @PyThread_release_lock(i64)"""
_POSIX = """
declare i32 @getpid()
declare i32 @timespec_get(i64, i64)
declare i32 @pthread_create(i64, i64, i64, i64)
declare i32 @pthread_join(i64, i64)
declare i32 @pthread_sigmask(i64, i64, i64)
declare i32 @sigfillset(i64)
declare i32 @sigdelset(i64, i64)"""
_WINDOWS = """
declare i32 @GetCurrentProcessId()
declare i32 @_timespec64_get(i64, i64)
declare i64 @CreateThread(i64, i64, i64, i64, i64, i64)"""

_SECOND = 1_000_000_000
_TIME_UTC = 1
#: The offer that tells a worker to end.
_QUIT = -1


class _Semaphore(ctypes.Structure):
    """It has one waiter, which sleeps on ``lock`` while ``count`` is -1."""

    _fields_ = words("count lock")


class _Worker(ctypes.Structure):
    """``claim`` and ``process`` are the ids of the processes that use it and that started it.

    ``offer`` is a function to call with ``argument`` and ``member``. ``next`` links the workers of
    one caller.
    """

    _fields_ = (
        *words("claim process thread next offer argument member"),
        ("wake", _Semaphore),
        ("done", _Semaphore),
        ("padding", ctypes.c_int64 * 13),  # keeps neighbours out of each other's cache lines
    )


_WORKERS = permanent((_Worker * (threads.MOST - 1))())


def definitions(target: Target) -> list[object]:
    """The pool's part of the runtime's module."""
    shared = [_on_pool(target), _start(target), _serve(target), _post(), _wait(target), _LOCKS]
    return [*shared, _WINDOWS] if target.is_windows else [*shared, _retire(target), _POSIX]


def process_id(f: Function, target: Target) -> Word:
    return f.call_int("GetCurrentProcessId" if target.is_windows else "getpid")


def _claim(worker: Record, process: Word) -> Word:
    return worker.at("claim").atomic("xchg", process).differs(process)


def _on_pool(target: Target) -> Function:
    """Call ``task(argument, member)`` here as member 0, and on workers as 1 to ``members - 1``.

    Only the first ``limit - 1`` workers are asked, so many callers do not make the pool grow.
    """
    f = Function("on_pool", 4)
    task, argument, members, limit = f.parameters
    process, member, claimed = process_id(f, target), f.variable(1), f.variable(0)
    with (
        records(_Worker, f.address_of(_WORKERS), 0, limit - 1) as (_, worker),
        f.when(member.get() < members),
        f.when(_claim(worker, process)),
    ):
        with f.when(worker.process.differs(process)):
            f.call("start", worker.address, process)
        worker.set(next=claimed.get(), argument=argument, member=member.get())
        worker.at("offer").atomic("xchg", task)
        f.call("semaphore.post", worker.wake)
        claimed.set(worker.address)
        member.set(member.get() + 1)
    f.call(task, argument, 0)
    with f.repeat(claimed.get):
        worker = Record(_Worker, claimed.get())
        with f.when(worker.at("offer").atomic("xchg", 0).equals(0)):
            f.call("semaphore.wait", worker.done)
        claimed.set(worker.next)
        worker.at("claim").atomic("xchg", 0)
    return f


def _semaphores(worker: Record) -> tuple[Record, Record]:
    return Record(_Semaphore, worker.wake), Record(_Semaphore, worker.done)


def _free_locks(f: Function, worker: Record) -> None:
    for semaphore in _semaphores(worker):
        with f.when(semaphore.lock):
            f.call("PyThread_free_lock", semaphore.lock, returns="void")
        semaphore.set(count=0, lock=0)


def _start(target: Target) -> Function:
    """Start a claimed worker's thread. If that fails, its offers are just never taken."""
    f = Function("start", 2)
    address, process = f.parameters
    worker, serve = Record(_Worker, address), f.address_of("serve")
    wake, done = _semaphores(worker)
    worker.set(offer=0)
    for semaphore in (wake, done):
        semaphore.set(count=0, lock=f.call("PyThread_allocate_lock"))
    with f.when(wake.lock.differs(0) & done.lock.differs(0)):
        for semaphore in (wake, done):
            f.call_int("PyThread_acquire_lock", semaphore.lock, 1)
        if target.is_windows:
            started = f.call("CreateThread", 0, 0, serve, address, 0, 0)
        else:
            started = f.call_int("pthread_create", worker.at("thread"), 0, serve, address).equals(0)
        with f.when(started):
            worker.set(process=process)
            f.leave()
    _free_locks(f, worker)
    return f


def _serve(target: Target) -> Function:
    """The life of a worker. It may wake to find that the offer has been withdrawn."""
    f = Function("serve", 1)
    worker, task = Record(_Worker, f.parameters[0]), f.variable(0)
    if not target.is_windows:
        _leave_signals_to_the_program(f)

    def woken() -> Word:
        f.call("semaphore.wait", worker.wake)
        task.set(worker.at("offer").atomic("xchg", 0))
        return task.get().differs(_QUIT)

    with f.repeat(woken), f.when(task.get()):
        f.call(task.get(), worker.argument, worker.member)
        f.call("semaphore.post", worker.done)
    return f


def _leave_signals_to_the_program(f: Function) -> None:
    """Block all signals but faults, so that no worker takes one that the program waits for."""
    signals = f.stack(128)
    f.call_int("sigfillset", signals)
    for fault in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE):
        f.call_int("sigdelset", signals, int(fault))
    f.call_int("pthread_sigmask", int(signal.SIG_BLOCK), signals, 0)


def _retire(target: Target) -> Function:
    """End the idle workers. The next call that wants them starts them again."""
    f = Function("retire", 0)
    process = process_id(f, target)
    with (
        records(_Worker, f.address_of(_WORKERS), 0, len(_WORKERS)) as (_, worker),
        f.when(worker.process.equals(process)),
        f.when(_claim(worker, process)),
    ):
        with f.when(worker.process.equals(process)):  # unless another thread has just ended it
            worker.at("offer").atomic("xchg", _QUIT)
            f.call("semaphore.post", worker.wake)
            f.call_int("pthread_join", worker.thread, 0)
            _free_locks(f, worker)
            worker.set(process=0)
        worker.at("claim").atomic("xchg", 0)
    return f


def _post() -> Function:
    f = Function("semaphore.post", 1)
    semaphore = Record(_Semaphore, f.parameters[0])
    with f.when(semaphore.at("count").atomic("add", 1) < 0):
        f.call("PyThread_release_lock", semaphore.lock, returns="void")
    return f


def _wait(target: Target) -> Function:
    f = Function("semaphore.wait", 1)
    semaphore, time = Record(_Semaphore, f.parameters[0]), f.stack(16)

    def nanoseconds() -> Word:
        """Those since the last whole second, which stay in range however the clock is set."""
        f.call_int("_timespec64_get" if target.is_windows else "timespec_get", time, _TIME_UTC)
        return time[1] & 0xFFFF_FFFF

    def worth_spinning() -> Word:
        spent = (nanoseconds() - start + _SECOND) % _SECOND
        return (spent < SPIN_NANOSECONDS) & semaphore.at("count").peek().equals(0)

    start = nanoseconds()
    with f.repeat(worth_spinning):
        if target.is_x86:
            f.emit("call void @llvm.x86.sse2.pause()")
        elif target.is_arm:
            f.emit("call void @llvm.aarch64.isb(i32 15)")  # `yield` does nothing on most cores
    with f.when(semaphore.at("count").atomic("sub", 1).equals(0)):
        f.call_int("PyThread_acquire_lock", semaphore.lock, 1)
    return f
