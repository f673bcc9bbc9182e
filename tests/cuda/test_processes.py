"""Several processes, a spoiled cache, and forks.

Each child is forked from one server that has imported torch and anyattn, so every test also covers a fork after
import. Children send their results back, and this process checks them.
"""

import ctypes
import multiprocessing
import os
import pickle
import sys
import traceback

import pytest
import torch

import anyattn
from anyattn._attention.explain import compile_for
from anyattn._torch import libraries as _libraries
from exactness import assert_exact, poisoned

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux capabilities")

PATIENCE = 300  # seconds; only a deadlock lasts that long
NAMES = ("output", "grad_query", "grad_key", "grad_value")


@pytest.fixture(scope="module")
def server():
    context = multiprocessing.get_context("forkserver")
    # Poisoning memory switches on deterministic mode, for which torch imports its compiler. That takes seconds.
    context.set_forkserver_preload(
        ["pytest", "torch._inductor.config", "anyattn._attention.api", "anyattn._attention.explain"]
    )
    return context


def child_main(pipe, function, arguments):
    torch.set_num_threads(1)
    try:
        answer = function(*arguments), None
    except Exception:
        answer = None, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(answer))  # by value: tensors in shared memory would not outlive the child


def run_children(context, function, *arguments, count=1, patience=PATIENCE):
    """What `function` gives in each of `count` processes, which run at once."""
    children, answers = [], []
    try:
        for _ in range(count):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=child_main, args=(theirs, function, arguments))
            process.start()
            theirs.close()
            children.append((process, ours))
        for process, pipe in children:
            assert pipe.poll(patience), "the child hangs"
            answer, error = pickle.loads(pipe.recv_bytes())
            assert error is None, error
            process.join(patience)
            assert process.exitcode == 0
            answers.append(answer)
    finally:
        for process, _ in children:
            process.kill()
    return answers


def draw(dtype):
    """Query, key, value and the output's gradient, with enough work for two threads."""
    generator = torch.Generator().manual_seed(os.getpid())
    return [torch.randn(2, 4, tokens, 64, generator=generator).to(dtype) for tokens in (300, 333, 333, 300)]


def attend(tensors, device, backward=True):
    leaves = [tensor.to(device).detach().requires_grad_(backward) for tensor in tensors[:3]]
    with poisoned():
        output = anyattn.attention(*leaves, deterministic=False)
        gradients = torch.autograd.grad(output, leaves, tensors[3].to(device)) if backward else ()
    assert all(backend != "sliced" for backend, _ in anyattn.stats())
    return tensors, [result.detach().cpu() for result in (output, *gradients)]


def assert_right(answer):
    tensors, results = answer
    assert_exact(dict(zip(NAMES, results, strict=False)), tensors[:3], tensors[3])


class RunsOnGpu:
    check = staticmethod(assert_right)

    def prepare(self):
        torch.zeros(1, device="cuda")

    def work(self):
        return attend(draw(torch.bfloat16), "cuda")


class OnlyCompiles:
    def prepare(self):
        pass

    def work(self):
        return compile_for(90, *[torch.empty(1, 1, 64, 8, dtype=torch.bfloat16)] * 3)

    def check(self, report):
        assert "anyattn_hopper_forward" in report
        assert " registers" in report


@pytest.fixture(params=[OnlyCompiles, pytest.param(RunsOnGpu, marks=pytest.mark.gpu)], ids=["compile", "gpu"])
def job(request):
    return request.param()


def use_cache(job, cache, barrier=None, read_only=False):
    os.environ["ANYATTN_CACHE_DIR"] = str(cache)
    job.prepare()
    if barrier is not None:
        barrier.wait(PATIENCE)
    if read_only:
        obey_permissions()
        with pytest.raises(PermissionError):
            (cache / "probe").touch()
    return job.work()


def obey_permissions():
    """Root writes anywhere, unless it gives up CAP_DAC_OVERRIDE. Threads that start later inherit the loss."""
    libc = ctypes.CDLL(None)
    version_3, dac_override = 0x20080522, 1 << 1
    header, sets = (ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~dac_override  # the effective set comes first
    assert libc.capset(header, sets) == 0


def entries(cache):
    """Each file's inode, which changes when the file is written again, and its size."""
    return {path.name: (path.stat().st_ino, path.stat().st_size) for path in cache.iterdir()}


def cubins(cache):
    """The key and the report before them end in a zero byte each. The report holds a time, so it varies."""
    return {path.name: path.read_bytes().split(b"\0", 2)[2] for path in cache.iterdir()}


def truncate_all(cache):
    for path in cache.iterdir():
        os.truncate(path, path.stat().st_size - 100)


def use_and_check(server, job, cache, barrier=None, read_only=False, count=1):
    for answer in run_children(server, use_cache, job, cache, barrier, read_only, count=count):
        job.check(answer)


def test_eight_processes_compile_one_kernel_at_once(server, job, tmp_path):
    shared, alone = tmp_path / "not" / "made" / "yet", tmp_path / "alone"
    use_and_check(server, job, shared, server.Barrier(8), count=8)
    use_and_check(server, job, alone)
    assert cubins(shared) == cubins(alone) != {}
    before = entries(shared)
    use_and_check(server, job, shared)
    assert entries(shared) == before


def test_truncated_files_are_compiled_again(server, job, tmp_path):
    use_and_check(server, job, tmp_path)
    whole = cubins(tmp_path)
    truncate_all(tmp_path)
    use_and_check(server, job, tmp_path)
    assert cubins(tmp_path) == whole != {}


@pytest.mark.parametrize("contents", ["empty", "whole", "truncated"])
def test_a_read_only_cache_is_left_alone(server, job, contents, tmp_path):
    if contents != "empty":
        use_and_check(server, job, tmp_path)
    if contents == "truncated":
        truncate_all(tmp_path)
    before = entries(tmp_path)
    tmp_path.chmod(0o555)
    try:
        use_and_check(server, job, tmp_path, read_only=True)
    finally:
        tmp_path.chmod(0o700)
    assert entries(tmp_path) == before


def compile_then_fork(job, cache):
    """Compiling loads NVRTC but does not start CUDA, so the child may."""
    use_cache(OnlyCompiles(), cache / "parent")
    fork = multiprocessing.get_context("fork")
    return run_children(fork, use_cache, job, cache / "child", patience=PATIENCE / 2)[0]


def test_a_fork_after_compiling(server, job, tmp_path):
    job.check(run_children(server, compile_then_fork, job, tmp_path)[0])


def attend_on_threads(threads, own_pool, backward):
    tensors = draw(torch.float32)
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    torch.utils.deterministic.fill_uninitialized_memory = not own_pool  # filling would start torch's threads
    answer = attend(tensors, "cpu", backward)
    torch.set_num_threads(1)
    return answer, len(os.listdir("/proc/self/task")) - before


def attend_then_fork(own_pool, before, child_threads):
    if own_pool:  # as under a torch that does not lend its threads
        _libraries._parallel_for_address = lambda: 0
        _libraries.bind_torch()
    # On a machine with a GPU, torch refuses a backward in a child whose parent has run one.
    answers = [attend_on_threads(2, own_pool, backward=False)] if before else []
    fork = multiprocessing.get_context("fork")
    answers += run_children(fork, attend_on_threads, child_threads, own_pool, True, patience=PATIENCE / 2)
    return [*answers, attend_on_threads(2, own_pool, backward=True)]


# Once torch's OpenMP threads have run, torch itself hangs in a child that uses more than one. DataLoader's use one.
@pytest.mark.parametrize(
    ("own_pool", "before", "child_threads"),
    [(False, False, 2), (False, True, 1), (True, True, 2)],
    ids=["after import", "after torch's threads", "after the library's pool"],
)
def test_a_fork_on_the_cpu(server, own_pool, before, child_threads):
    (answers,) = run_children(server, attend_then_fork, own_pool, before, child_threads)
    for answer, _ in answers:
        assert_right(answer)
    started = [threads for _, threads in answers]
    assert started[0] > 0, "the first call ran on one thread, so the test shows nothing"
    assert child_threads == 1 or started[-2] > 0, "the child started no threads of its own"
