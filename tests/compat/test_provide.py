"""The stand-ins under the real packages' names, with and without those packages installed."""

import importlib
import importlib.metadata
import importlib.util
import sys
import types

import pytest

from anyattn.compat import PACKAGES, flash_attn, provide, sageattention
from anyattn.compat.flash_attn import bert_padding
from anyattn.compat.xformers import ops
from anyattn.compat.xformers.ops.fmha import attn_bias


@pytest.fixture(autouse=True)
def _nothing_imported(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] in (*PACKAGES, "diffusers")]:
        monkeypatch.delitem(sys.modules, name)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package named xformers on the path, whose modules import names that only it has."""
    files = {
        "__init__.py": "from .checkpoint import checkpoint",
        "checkpoint.py": "def checkpoint(): pass",
        "components/__init__.py": "from ..ops import RMSNorm",
        "ops/__init__.py": "from .rmsnorm import RMSNorm\nmemory_efficient_attention = 'real'",
        "ops/fmha.py": "import importlib.util\nFLASH = importlib.util.find_spec('flash_attn')",
        "ops/rmsnorm.py": "class RMSNorm: pass",
    }
    for name, text in files.items():
        (tmp_path / "xformers" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "xformers" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "xformers/__init__.py"


def test_provide_shadows_only_what_is_named(installed):
    with provide("flash_attn", "sageattention"):
        assert importlib.util.find_spec("xformers").origin == str(installed)
        assert importlib.import_module("flash_attn.bert_padding") is bert_padding
        assert importlib.import_module("sageattention") is sageattention
        assert importlib.metadata.version("flash-attn") == flash_attn.__version__
        # Wan2.2 and ai-toolkit would prefer version 3, and index its result as its betas needed.
        assert importlib.util.find_spec("flash_attn_interface") is None
        with provide("xformers", "flash_attn"):
            assert importlib.import_module("xformers.ops.fmha.attn_bias") is attn_bias
        assert sys.modules["flash_attn"] is flash_attn
    assert "flash_attn" not in sys.modules
    assert importlib.import_module("xformers").__file__ == str(installed)
    with pytest.raises(RuntimeError, match="xformers is already imported"):
        provide("xformers")
    with pytest.raises(ValueError, match="no stand-in for 'triton'"):
        provide("triton")


def test_what_real_tools_import():
    with provide(*PACKAGES):
        import xformers
        from flash_attn.cute import flash_attn_varlen_func  # noqa: F401
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb  # noqa: F401
        from flash_attn.ops.activations import swiglu  # noqa: F401
        from flash_attn.ops.triton.rotary import apply_rotary  # noqa: F401
        from flash_attn_interface import flash_attn_func, flash_attn_with_kvcache  # noqa: F401
        from sageattention.core import get_cuda_arch_versions

        assert importlib.import_module("flash_attn_3") and importlib.metadata.version("flash_attn_3") == "3.0.0"
        assert all(name.removeprefix("sm").isdigit() for name in get_cuda_arch_versions())
        for version in xformers.version.__version__, flash_attn.__version__, sageattention.__version__:
            assert len([int(part) for part in version.split(".")]) == 3


@pytest.mark.parametrize("broken", [False, True], ids=["absent", "broken"])
@pytest.mark.parametrize(
    "statement",
    ["import xformers.components", "from xformers.ops import RMSNorm", "from xformers.version import something"],
)
def test_other_names_fail_as_a_missing_package_does(statement, broken, request):
    if broken:
        request.getfixturevalue("installed").write_text("raise OSError('undefined symbol')")
    with provide("xformers"):
        with pytest.raises(
            ModuleNotFoundError, match="anyattn.*" + ("undefined symbol" if broken else "not installed")
        ):
            exec(statement)
        with pytest.raises(AttributeError, match="anyattn"):
            _ = importlib.import_module("xformers.ops").RMSNorm
        assert importlib.util.find_spec("xformers.components") is None
        assert sys.modules["xformers.ops"] is ops


def test_other_names_come_from_the_real_package(installed):
    with provide("xformers"):
        import xformers.components
        from xformers import checkpoint
        from xformers.ops import RMSNorm, memory_efficient_attention

        assert memory_efficient_attention is ops.memory_efficient_attention
        assert RMSNorm is xformers.components.RMSNorm is importlib.import_module("xformers.ops.rmsnorm").RMSNorm
        assert isinstance(checkpoint, types.FunctionType)
        assert importlib.import_module("xformers.ops.fmha.attn_bias") is attn_bias
        assert importlib.util.find_spec("xformers.nothing") is None
        assert not hasattr(xformers.ops, "nothing")
    assert not hasattr(ops, "RMSNorm")
    assert importlib.import_module("xformers.ops").RMSNorm is RMSNorm


def test_the_real_xformers_does_not_see_the_stand_in_for_flash_attn(installed):
    with provide("flash_attn", "flash_attn_interface"):
        assert importlib.import_module("flash_attn") is flash_attn
        assert importlib.import_module("xformers.ops.fmha").FLASH is None
        assert importlib.util.find_spec("flash_attn_3._C") is None
        assert sys.modules["flash_attn"] is flash_attn


def test_provide_warns_that_diffusers_has_already_looked(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", types.ModuleType("diffusers"))
    with pytest.warns(RuntimeWarning, match="before importing it"), provide("xformers"):
        assert importlib.import_module("xformers.ops") is ops
