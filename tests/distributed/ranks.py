"""Runs checks on several ranks, under torchrun with gloo on loopback.

Importing torch and diffusers takes far longer than the checks, so one process imports them, and torchrun forks the
ranks from it. A job is a function of a module, which every rank calls.
"""

import faulthandler
import importlib
import json
import multiprocessing
import os
import subprocess
import sys
import traceback
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

PATIENCE = 200  # seconds after which a rank counts as hung, and ends itself


def launch(folder, module, *jobs, gpu=False):
    """Takes (job, number of ranks) pairs. Gives for each the ranks' results, with None for a rank that died."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment |= {"OMP_NUM_THREADS": "1"} | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    environment["PYTHONPATH"] = os.pathsep.join((str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")))
    command = [sys.executable, __file__, module, str(folder), json.dumps(jobs), "spawn" if gpu else "fork"]
    subprocess.run(command, env=environment, check=True)
    paths = ([folder / f"{job}-{size}-{rank}" for rank in range(size)] for job, size in jobs)
    return [[json.loads(path.read_text()) if path.exists() else None for path in ranks] for ranks in paths]


def assert_passed(results):
    """For a job that gives what `run_checks` does."""
    assert all(results), "a rank died, or ran no check"
    failures = {name: failure for result in reversed(results) for name, failure in result.items() if failure}
    assert not failures, "\n".join(f"{name}: {failure}" for name, failure in failures.items())


def run_checks(checks):
    """Gives each check's failure or None, by name. One that can fail on some ranks only transfers first."""
    failures = {}
    for name, check in checks.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        try:
            check()
            failures[name] = None
        except AssertionError:
            failures[name] = f"on rank {dist.get_rank()}: {traceback.format_exc()}"
    return failures


def gather(tensor, sizes, axis):
    own = tensor.detach().cpu().movedim(axis, 0)
    padded = torch.cat((own, own.new_zeros(max(sizes) + 1 - len(own), *own.shape[1:])))
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    whole = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
    return whole.movedim(0, axis).to(tensor.device)


class Split(torch.autograd.Function):
    """This rank's part of a tensor that all ranks hold. They all get its whole gradient."""

    @staticmethod
    def forward(ctx, tensor, sizes, axis):
        ctx.split = sizes, axis
        return tensor.split(sizes, axis)[dist.get_rank()]

    @staticmethod
    def backward(ctx, gradient):
        return gather(gradient, *ctx.split), None, None


class Join(torch.autograd.Function):
    """The reverse of `Split`."""

    @staticmethod
    def forward(ctx, tensor, sizes, axis):
        ctx.split = sizes, axis
        return gather(tensor, sizes, axis)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.split(*ctx.split)[dist.get_rank()], None, None


def _run_rank(module, folder, job):
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    result = getattr(importlib.import_module(module), job)()
    Path(folder, f"{job}-{os.environ['WORLD_SIZE']}-{os.environ['RANK']}").write_text(json.dumps(result))
    if isinstance(result, str):  # the error that a dead peer caused, which would have ended this rank too
        os._exit(1)
    dist.barrier()


def _run_jobs(module, folder, jobs, start_method):
    from torch.distributed.run import main as torchrun

    if start_method == "fork":
        importlib.import_module(module)
    for job, size in json.loads(jobs):
        place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        start = ["--start-method=fork", "--run-path"] if start_method == "fork" else []
        arguments = [*place, f"--nproc-per-node={size}", *start, __file__, "--rank", module, folder, job]
        agent = multiprocessing.get_context("fork").Process(target=torchrun, args=(arguments,))
        agent.start()
        agent.join()
    os._exit(0)


if __name__ == "__main__":
    _run_rank(*sys.argv[2:]) if sys.argv[1] == "--rank" else _run_jobs(*sys.argv[1:])
