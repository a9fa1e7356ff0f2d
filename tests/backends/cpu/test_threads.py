"""Which threads a call on the CPU uses: the pool, the host program's OpenMP team, and how many."""

import concurrent.futures
import importlib.util
import os
import sys
import textwrap

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import cores
from testkit.helpers import assert_same_bits, normal, python

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or /proc")

#: `busy(call, n)` repeats a call until n threads have had a real part in it, however long the
#: scheduler takes to allow that. It gives those threads, and fails if there are more.
#: `in_child(check)` tells whether `check` holds after a fork.
PRELUDE = """
import os, signal, threading, time, numpy as np, psutil, cudnn_act as ca

x = np.linspace(-4, 4, 1 << 22, dtype="f4")
main = threading.get_native_id()

def clocks():
    return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

def busy(call, count):
    call()
    before, spent = clocks(), {}
    while sum(spent.values()) < 0.15 * count + 0.1 or len(team) < count:
        for _ in range(5):
            call()
        spent = {id: now - before.get(id, 0) for id, now in clocks().items()}
        team = {id for id in spent if spent[id] > 0.035 + 0.02 * sum(spent.values())}
    assert len(team) == count, spent
    return team

def eventually(check):
    while not check():
        time.sleep(0.01)

def in_child(check, fork=getattr(os, "fork", None)):
    if (child := fork()) == 0:
        signal.alarm(100)
        os._exit(not check())
    return os.waitpid(child, 0)[1] == 0
"""


def run(code):
    """With no threads of NumPy's, and none of OpenMP's that spin, all busy ones do our work."""
    quiet = {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive", "OMP_NUM_THREADS": ""}
    return python(PRELUDE + textwrap.dedent(code), **quiet)


@pytest.fixture
def with_torch(need):
    if importlib.util.find_spec("torch") is None:
        need("torch")


# The pool


def test_the_pool_starts_for_a_large_call_stays_and_sleeps():
    run("""
        ca.set_num_threads(3)
        plan = ca.gelu.bind(x)
        assert busy(lambda: ca.gelu(x[:20_000]), 1) == {main}
        before = set(clocks())
        team = busy(plan, 3)
        assert len(team - before) == 2 and team & before == {main}
        assert busy(plan, 3) == team
        assert busy(lambda: sum(range(100_000)), 1) == {main} and team <= set(clocks())
    """)


def test_plans_and_repeated_calls_follow_a_later_thread_count():
    run("""
        plan = ca.gelu.bind(x)
        for count in (3, 1, 2):
            ca.set_num_threads(count)
            assert busy(plan, count) == busy(lambda: ca.gelu(x), count)
    """)


def test_many_callers_share_the_pool_and_each_gets_its_own_result():
    run("""
        import concurrent.futures
        ca.set_num_threads(3)
        twice = ca.fuse(lambda x, k: x * 2 + k)
        rows = np.arange((1 << 19) + 77, dtype="f4")

        def call(k):
            return all((twice(rows, k) == rows * 2 + k).all() for _ in range(40))

        before = len(clocks())
        with concurrent.futures.ThreadPoolExecutor(8) as callers:
            assert all(callers.map(call, range(8)))
        eventually(lambda: len(clocks()) <= before + 2)
    """)


@pytest.mark.parametrize("count", [2, 3, 7, 64])
def test_every_item_is_done_exactly_once(count):
    before, step = ca.get_num_threads(), ca.fuse(lambda x: x + 1)
    ca.set_num_threads(count)
    try:
        for size in (1 << 17, (1 << 18) + 1, 1_000_003, 5_000_000):
            x = np.zeros(size, "f4")
            for _ in range(20):
                step(x, out=x)
            assert (x == 20).all()
    finally:
        ca.set_num_threads(before)


def test_sums_repeat_while_callers_compete_for_workers():
    x, w = normal((16, 8, 112, 112)), normal(8)
    want = ca.prelu.backward(x, x, w, wrt="slope")
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        for got in callers.map(lambda _: ca.prelu.backward(x, x, w, wrt="slope"), range(24)):
            assert_same_bits(got, want)


@linux
def test_a_call_runs_alone_if_no_thread_can_be_started():
    run("""
        import resource
        ca.set_num_threads(1)
        plan = ca.gelu.bind(x, out=(y := np.empty_like(x)))
        want, y[:] = plan().copy(), 0
        ca.set_num_threads(8)
        room = psutil.Process().memory_info().vms + (1 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, -1))
        plan()
        started = len(clocks())
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        assert started < 8 and (y == want).all()
        plan()
        assert len(clocks()) == 8
    """)


@linux
def test_workers_do_not_take_a_signal_that_the_program_waits_for():
    run("""
        ca.set_num_threads(3)
        busy(ca.gelu.bind(x), 3)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        assert signal.sigwait([signal.SIGTERM]) == signal.SIGTERM
    """)


@linux
def test_the_pool_ends_for_a_fork_and_starts_again_on_both_sides():
    run("""
        ca.set_num_threads(2)
        plan = ca.gelu.bind(x)
        want = plan().copy()
        good = lambda: busy(plan, 2) and (ca.gelu(x) == want).all()
        assert in_child(good)
        eventually(lambda: set(clocks()) == {main})
        assert good()
    """)


@linux
def test_a_fork_that_bypasses_pythons_hooks():
    run("""
        import ctypes
        ca.set_num_threads(2)
        plan = ca.gelu.bind(x)
        want = plan().copy()
        eventually(lambda: len(clocks()) == 2)
        good = lambda: busy(plan, 2) and (plan() == want).all()
        assert in_child(good, ctypes.PyDLL(None).fork)
    """)


# The host program's team


@linux
@pytest.mark.usefixtures("with_torch")
def test_calls_run_on_torchs_threads_and_tensors_follow_its_setting():
    run("""
        early = ca.gelu.bind(x)
        import torch
        torch.set_num_threads(3)
        t = torch.from_numpy(x)
        team, plan = busy(t.exp, 3), ca.gelu.bind(t)
        assert busy(plan, 3) == busy(lambda: ca.gelu(t), 3) == team
        torch.set_num_threads(1)
        assert busy(plan, 1) == busy(lambda: ca.gelu(t), 1) == {main}
        want = plan().clone()

        torch.set_num_threads(2)
        team = busy(t.exp, 2)
        ca.set_num_threads(2)
        assert busy(plan, 2) == busy(early, 2) == busy(lambda: ca.gelu(x), 2) == team
        ca.set_num_threads(1)
        assert busy(plan, 1) == {main}
        ca.set_num_threads(3)  # more than the team has
        assert busy(plan, 3) & team == {main}
        assert torch.equal(plan(), want) and torch.get_num_threads() == 2
    """)


@linux
@pytest.mark.usefixtures("with_torch")
def test_torch_and_its_data_loaders_still_work_after_a_fork():
    run("""
        import torch
        torch.set_num_threads(2)
        t = torch.from_numpy(x)
        want = ca.gelu(t).numpy()  # starts the team, which torch itself has not used
        assert in_child(lambda: t.exp()[-1] > 54 and (ca.gelu(t).numpy() == want).all())
        assert len(busy(lambda: ca.gelu(t), 2)) == torch.get_num_threads() == 2

        class Data(torch.utils.data.Dataset):
            def __getitem__(self, n):
                same = (ca.gelu(x) == want).all() and (ca.gelu(t).numpy() == want).all()
                return same, len(busy(lambda: ca.gelu(t), 1))

        loader = torch.utils.data.DataLoader(Data(), sampler=[0], num_workers=1, timeout=100)
        assert [(bool(same), int(count)) for same, count in loader] == [(True, 1)]
    """)


@linux
@pytest.mark.usefixtures("with_torch")
def test_a_child_that_imports_the_library_avoids_the_dead_team_of_its_parent():
    python("""
        import os, signal, torch
        torch.set_num_threads(2)
        t = torch.ones(1 << 22).exp()
        if (child := os.fork()) == 0:
            signal.alarm(100)
            import cudnn_act as ca
            os._exit(not (ca.relu(t).numpy() == t.numpy()).all())
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_bare_openmp_library_lends_its_team():
    names = {"linux": "libgomp.so.1", "win32": "vcomp140"}
    if sys.platform not in names:
        pytest.skip("knows no OpenMP library of this platform")
    run(f"""
        import ctypes
        from cudnn_act.backends.cpu.openmp import TEAM
        ca.set_num_threads(1)
        want = ca.gelu(x)
        library = ctypes.CDLL(os.environ.get("OPENMP_LIBRARY", {names[sys.platform]!r}))
        library.omp_set_num_threads(3)
        import colorsys  # an extension module is what usually brings the library
        ca.set_num_threads(3)
        assert (ca.gelu(x[1:]) == want[1:]).all()
        assert busy(ca.gelu.bind(x), 3) and TEAM.entered
    """)


@pytest.mark.usefixtures("with_torch")
def test_the_benchmarks_of_threads_time_each_case():
    from benchmarks import threads

    brief = ("--counts", "1024", "4096", "--rounds", "1")
    record = {section.__name__: list(section(*brief)) for section in threads.SECTIONS}
    assert [list(row["seconds"]) for row in record["after_matmul"]] == [["ours", "torch"]] * 2 * 12
    assert [row["count"] for row in record["numpy_threads"]] == [1024, 4096]


# The default count


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "20000 10000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "5000 100000", "a/cpu.max": "max 100000"}, 1),
        ("0::/a", {"other/cpu.max": "100000 100000"}, 64),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/1f",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("nonsense", {"cpu.max": ""}, 64),
    ],
)
def test_the_default_heeds_a_cgroups_quota(tmp_path, monkeypatch, membership, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.available(tmp_path) == limit


def test_the_default_is_the_count_of_available_cores():
    assert run("print(ca.get_num_threads())").stdout == f"{cores.available()}\n"
