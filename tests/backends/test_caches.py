"""The kernel cache on disk, and the bounded ones in memory."""

import errno
import gc
import multiprocessing
import os
import sys
import weakref

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import backend as cpu
from cudnn_act.backends.cpu.job import Tiling
from cudnn_act.backends.cuda import backend as cuda_backend
from cudnn_act.calls.planning import CAPACITY
from cudnn_act.support import disk_cache
from testkit.rigs import CudaRig

X = np.float32([1, 2, 3])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_ACT_CACHE_DIR", str(tmp_path))
    return disk_cache.location()


@pytest.fixture
def compiles(machine, folder):
    """Runs an op as a new process would, and gives the number of compilations that took."""

    def run():
        cuda_backend.loaded.cache_clear()
        before = machine.calls["compile"]
        assert CudaRig().run(ca.fuse(lambda x: x - 1), X).tolist() == [0, 1, 2]
        return machine.calls["compile"] - before

    return run


@pytest.mark.simulated
def test_a_cached_kernel_is_not_compiled_again(compiles, folder, monkeypatch):
    monkeypatch.setattr(cuda_backend.nvrtc, "real", True)
    assert (compiles(), compiles()) == (1, 0)
    (image,) = folder.glob("*.image")
    assert image.read_bytes().startswith(b"\x7fELF")
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


@pytest.mark.simulated
def test_the_driver_is_not_given_a_path_beyond_ascii(compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDNN_ACT_CACHE_DIR", str(tmp_path / "José"))
    monkeypatch.delattr("cupy.RawModule")
    assert (compiles(), compiles()) == (1, 0)


@pytest.mark.simulated
@pytest.mark.parametrize("pattern", ["*.image", "*.index"])
@pytest.mark.parametrize("damage", [lambda data: data[:40], lambda data: b"", lambda data: b"\xff"])
def test_a_damaged_entry_is_replaced(compiles, folder, pattern, damage):
    compiles()
    (path,) = folder.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert (compiles(), compiles()) == (1, 0)


@pytest.mark.simulated
@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("rename", errno.ENOSPC)])
def test_a_read_only_folder_or_a_full_disk_only_costs_a_compile(
    compiles, folder, monkeypatch, call, code
):
    real = getattr(os, call)  # root ignores permissions, so the error is injected

    def fail(path, *args, **kwargs):
        if str(path).startswith(str(folder)):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, call, fail)
    assert (compiles(), compiles()) == (1, 1)
    assert not list(folder.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs mode bits")
def test_a_folder_that_others_can_write_to_is_not_trusted(folder):
    assert disk_cache.store("key", b"image") == disk_cache.find("key") is not None
    folder.chmod(0o777)
    assert disk_cache.find("key") is disk_cache.store("key", b"image") is None


def test_storing_again_leaves_the_file_that_a_reader_may_be_opening(folder):
    before = disk_cache.store("recipe", b"image").stat().st_ino
    assert disk_cache.store("another recipe", b"image").stat().st_ino == before


def _hammer(seed):
    for n in range(150):
        image = bytes([n % 5]) * 100_000
        found = (
            disk_cache.find(str(n % 5)) if (n + seed) % 2 else disk_cache.store(str(n % 5), image)
        )
        assert found is None or found.read_bytes() == image


def test_concurrent_processes_never_see_half_an_entry(folder):
    with multiprocessing.get_context("spawn").Pool(3) as pool:
        pool.map(_hammer, range(3))
    assert len(list(folder.iterdir())) == 10


def test_the_folder_is_bounded_and_other_files_are_left_alone(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_FILES", 20)
    disk_cache.store("first", b"")
    (folder / "notes.txt").touch()
    for n in range(60):
        disk_cache.store(str(n), bytes([n]))
    assert len(list(folder.iterdir())) <= 23
    assert (folder / "notes.txt").exists()
    assert disk_cache.find("59").read_bytes() == bytes([59])


def test_memory_stops_growing_however_many_shapes_an_op_meets():
    fused, data = ca.fuse(lambda x: x * 4.5), np.ones(3 * CAPACITY)

    def blocks_after(sizes):
        for size in sizes:
            fused(data[:size])
        gc.collect()
        return sys.getallocatedblocks()

    start = blocks_after(range(100))
    full = blocks_after(range(100, 2 * CAPACITY))
    assert blocks_after(range(2 * CAPACITY, 3 * CAPACITY)) - full < (full - start) / 10


def test_a_plan_outlives_every_cache(rig):
    fused = ca.fuse(lambda x: x * 1.5)
    plan = fused.bind(rig.put(X))
    for size in range(CAPACITY + 50):
        fused(np.ones(size))
    del fused
    cpu.compiled.cache_clear()
    cuda_backend.loaded.cache_clear()
    gc.collect()
    ca.fuse(lambda x: x * 2.5)(X)  # would take over freed code
    assert rig.get(plan()).tolist() == [1.5, 3, 4.5]


def test_machine_code_is_freed_with_its_last_user():
    fused = ca.fuse(lambda x: x * 3.5)
    fused(X)
    task = fused._operation.recipe((X,)).commands[0].task
    code = weakref.ref(cpu.compiled(cpu._signature(task, Tiling(task.layout))))
    assert cpu.compiled.cache_info().maxsize is not None
    cpu.compiled.cache_clear()
    assert code() is not None
    del fused
    gc.collect()
    assert code() is None
