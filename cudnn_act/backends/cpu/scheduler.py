"""The runtime's entry points, which share out a job among threads.

A job is cut into work items. The threads of a call are numbered, and the caller is member 0. Each
starts on one contiguous share of the items, as under OpenMP's static schedule, so after one of
torch's ops it finds its data in its own cache. Then it steals what is left of the other shares.
A call returns only when all have finished, so Ctrl-C never leaves a thread writing.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

from cudnn_act.backends.cpu import pool
from cudnn_act.backends.cpu.builder import Function, Record, Word, records, words
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.job import Job
from cudnn_act.backends.cpu.openmp import TEAM, Team
from cudnn_act.backends.cpu.threads import SETTINGS, Settings


class Workload(ctypes.Structure):
    """What a call's threads share. ``stacks`` is 0, or has ``stack_size`` bytes for each."""

    _fields_ = words("call members shares stacks stack_size")


class _Share(ctypes.Structure):
    """The items from ``next`` up to ``end``, on a cache line of their own."""

    _fields_ = (*words("next end"), ("padding", ctypes.c_int64 * 6))


def definitions(target: Target) -> list[object]:
    """This part of the runtime's module. It calls ``work(workload, member)``."""
    return [_run(), _run_with(target), _from_team(), _take_part(target), *pool.definitions(target)]


@contextlib.contextmanager
def items(f: Function, workload: Record, member: Word) -> Iterator[Word]:
    """A loop that takes items until none is left in any share."""
    item = f.variable(0)
    with f.loop(member, member + workload.members) as turn:
        owner = f.choose(turn < workload.members, turn, turn - workload.members)
        share = Record(_Share, workload.shares + owner * ctypes.sizeof(_Share))

        def take() -> Word:
            item.set(share.at("next").peek())
            with f.when(item.get() < share.end):
                item.set(share.at("next").atomic("add", 1))
            return item.get() < share.end

        with f.repeat(take):
            yield item.get()


def _run() -> Function:
    """``run(call)`` takes the job's address, the uniforms and the arrays' addresses, in a row."""
    f = Function("run", 1)
    f.call("run_with", f.parameters[0], Record(Settings, f.address_of(SETTINGS)).limit, 0, 0)
    return f


def _run_with(target: Target) -> Function:
    """``run``, on at most ``limit`` threads, and on the given stacks if there are any."""
    f = Function("run_with", 4)
    call, limit, stacks, stack_size = f.parameters
    job, team = Record(Job, call[0]), Record(Team, f.address_of(TEAM))
    workload = Record(Workload, f.stack(ctypes.sizeof(Workload)))
    workload.set(call=call, stacks=stacks, stack_size=stack_size)
    wanted = f.least(job.threads, limit)
    with f.when(wanted < 2):
        share = Record(_Share, f.stack(ctypes.sizeof(_Share)))
        share.set(next=0, end=job.items)
        workload.set(members=1, shares=share.address)
        f.leave(f.call("take_part", workload.address, 0))
    with f.when(team.process.equals(pool.process_id(f, target))):
        size = f.call_int(team.size)
        with f.when(_team_suits(f, size, wanted, limit)):
            # The whole team wakes in any case: asked for fewer threads, libgomp ends the others.
            _deal(f, workload, job, f.least(f.least(size, limit), job.items))
            team.set(entered=1)
            _parallel(f, target, team.parallel, workload.address)
            f.leave()
    _deal(f, workload, job, wanted)
    f.call("on_pool", f.address_of("take_part"), workload.address, wanted, limit)
    return f


def _team_suits(f: Function, size: Word, wanted: Word, limit: Word) -> Word:
    """Not a team that outnumbers the cores, nor one that lacks threads the program asked for."""
    settings = Record(Settings, f.address_of(SETTINGS))
    too_large = (size > limit) & (size > settings.cores)
    too_small = (size < 2) | (settings.chosen & (size < wanted))
    return (too_large | too_small).equals(0)


def _deal(f: Function, workload: Record, job: Record, members: Word) -> None:
    workload.set(members=members, shares=f.stack(members * ctypes.sizeof(_Share)))
    with records(_Share, workload.shares, 0, members) as (n, share):
        share.set(next=n * job.items // members, end=(n + 1) * job.items // members)


def _parallel(f: Function, target: Target, function: Word, workload: Word) -> None:
    """Have each thread of the OpenMP team call ``from_team(workload)``."""
    body = f.address_of("from_team")
    if target.is_windows:
        f.call(function, 1, 1, body, workload, returns="void")  # in parallel, with one argument
    else:
        f.call(function, body, workload, 0, 0, returns="void")  # at the usual size, with no flags


def _from_team() -> Function:
    f = Function("from_team", 1)
    workload = Record(Workload, f.parameters[0])
    member = f.call_int(Record(Team, f.address_of(TEAM)).member)
    with f.when(member < workload.members):
        f.call("take_part", workload.address, member)
    return f


def _take_part(target: Target) -> Function:
    """Do one member's work, on its thread's own stack or on the one that the caller provided."""
    f = Function("take_part", 2)
    workload, member = Record(Workload, f.parameters[0]), f.parameters[1]
    with f.when(workload.stacks.equals(0)):
        f.leave(f.call("work", workload.address, member))
    with _on_stack(f, target, workload.stacks + member * workload.stack_size, workload.stack_size):
        f.call("work", workload.address, member)
    return f


@contextlib.contextmanager
def _on_stack(f: Function, target: Target, bottom: Word, size: Word) -> Iterator[None]:
    # With an allocation of unknown size, LLVM finds a function's variables without using the stack
    # pointer, which is then free to move.
    f.emit(f"store volatile i8 0, {f.stack((size & 1) + 1).pointer}")
    top = (bottom + size) & -64
    # Windows checks large frames against the bounds in the thread's information block.
    bounds = {8: top, 16: bottom} if target.is_windows else {}
    places = {at: f"ptr addrspace(256) inttoptr (i64 {at} to ptr addrspace(256))" for at in bounds}
    before = {at: f.value(f"load volatile i64, {place}") for at, place in places.items()}

    def move(pointer: str, limits: dict[int, Word]) -> None:
        f.emit(f"call void @llvm.stackrestore.p0({pointer})")
        for at, limit in limits.items():
            f.emit(f"store volatile i64 {limit}, {places[at]}")

    own = f.value("call ptr @llvm.stacksave.p0()")
    move(top.pointer, bounds)
    yield
    move(f"ptr {own}", before)
