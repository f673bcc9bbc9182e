"""Losing a private name of torch must not break `attention`."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import anyattn

PACKAGE = Path(anyattn.__file__).parent

# Each probe fails in a child of its own. Torch itself keeps the name, as it would after a rename.
SCRIPT = """
import os, pkgutil, sys, torch, traceback
import torch._dynamo, torch._inductor.config
from torch.utils.flop_counter import FlopCounterMode

def check():
    import anyattn
    from exactness import check_exact, plain_attention

    inputs = torch.randn(3, 1, 1, 3, 4)
    check_exact(*inputs, torch.rand(3, 3) < 0.8, backend=None)
    with FlopCounterMode(display=False):
        check_exact(*inputs, backend=None)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        wanted = transform(lambda *tensors: plain_attention(*tensors)[0])(*inputs)
        torch.testing.assert_close(transform(anyattn.attention)(*inputs), wanted)

torch.set_num_threads(1)
torch.func.jacfwd(torch.func.jacrev(torch.sin))(torch.ones(1))  # the children then share its imports
resolve = pkgutil.resolve_name
for lost in sys.argv[1:]:
    if os.fork() == 0:
        pkgutil.resolve_name = lambda name: resolve(name + "_lost" * (name == "torch" + lost))
        try:
            check()
        except Exception:
            print(lost, traceback.format_exc(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, lost
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_attention_survives_the_loss_of_each():
    calls = (
        node for node in ast.walk(ast.parse((PACKAGE / "_torch/private.py").read_text())) if type(node) is ast.Call
    )
    names = [call.args[0].value for call in calls if getattr(call.func, "id", "") == "probe"]
    assert len(names) > 10
    command = [sys.executable, "-c", SCRIPT, *names]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
