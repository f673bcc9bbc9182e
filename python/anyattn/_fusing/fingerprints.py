"""Tells whether the code that fused blocks stand in for is still the code that they were written against.

A fingerprint hashes a function's syntax tree, which is the same in every version of Python. Comments, docstrings and
annotations do not count. Torch's functions change between versions, so they need only be torch's own.
"""

import ast
import functools
import hashlib
import importlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from anyattn._torch.private import MODULE_CALL

_ROTATE = "apply_rotary_emb"
_ROTATION = "db8f12a1a8 e5b1190926"
_LAYER_NORM = {"torch.nn.functional:layer_norm": None}
_FLUX_HELPERS = {f":{_ROTATE}": _ROTATION, ":_get_qkv_projections": "af373b8441", ":_get_projections": "a8c6b305c7"}

# By class: its methods, and as "module:name" the functions that they call. An empty module is the class's own.
# A function whose versions compute the same has a fingerprint for each, with spaces between them.
FINGERPRINTS: dict[str, dict[str, str | None]] = {
    "torch.Module": {"__call__": None, MODULE_CALL: None},
    "torch.LayerNorm": {"forward": None, **_LAYER_NORM},
    "torch.RMSNorm": {"forward": None, "torch.nn.functional:rms_norm": None},
    "torch.GroupNorm": {"forward": None, "torch.nn.functional:group_norm": None},
    "torch.Identity": {"forward": None},
    "torch.Linear": {"forward": None, "torch.nn.functional:linear": None},
    "torch.Dropout": {"forward": None},
    "torch.ModuleList": {},
    "torch.GELU": {"forward": None, "torch.nn.functional:gelu": None},
    "torch.SiLU": {"forward": None, "torch.nn.functional:silu": None},
    "peft.Linear": {"forward": "ba4118d08c", "_check_forward_args": "44b7556ac6", "_cast_input_dtype": "bff0b3ee17"},
    "diffusers.FeedForward": {"forward": "92ea91f520"},
    "diffusers.GELU": {"forward": "d1fba48a79", "gelu": "366e2a4dd0"},
    "diffusers.GEGLU": {"forward": "722b67d595", "gelu": "4191fc199d", "torch.nn.functional:gelu": None},
    "diffusers.FP32LayerNorm": {"forward": "c684d8324c", **_LAYER_NORM},
    "diffusers.RMSNorm": {"forward": "562c6d572a"},
    "diffusers.AdaLayerNormZero": {"forward": "c6ad2336e3"},
    "diffusers.AdaLayerNormZeroSingle": {"forward": "33fef88c60"},
    "diffusers.AdaLayerNormContinuous": {"forward": "5f20a778e9"},
    "diffusers.SD35AdaLayerNormZeroX": {"forward": "304d55532d"},
    "diffusers.Attention": {"forward": "3d24a01779", "prepare_attention_mask": "754068ab8c"},
    "diffusers.AttnProcessor2_0": {"__call__": "a90b87a9ab"},
    "diffusers.BasicTransformerBlock": {"forward": "d6bddd35a7"},
    "diffusers.ResnetBlock2D": {"forward": "fd042ebe65"},
    "diffusers.JointAttnProcessor2_0": {"__call__": "ca7cdeb4c0"},
    "diffusers.JointTransformerBlock": {"forward": "72ee6d2afa"},
    "diffusers.FluxAttention": {"forward": "4faeb64554"},
    "diffusers.FluxAttnProcessor": {"__call__": "06a9b408ce", **_FLUX_HELPERS},
    "diffusers.FluxTransformerBlock": {"forward": "081a801ba8"},
    "diffusers.FluxSingleTransformerBlock": {"forward": "d0d8fd08f7"},
    "diffusers.Flux2FeedForward": {"forward": "5347259b06"},
    "diffusers.Flux2SwiGLU": {"forward": "1d7dcf20c6"},
    "diffusers.Flux2Attention": {"forward": "591dc8d328"},
    "diffusers.Flux2AttnProcessor": {"__call__": "b11fa4de42", **_FLUX_HELPERS},
    "diffusers.Flux2ParallelSelfAttention": {"forward": "65b684dea1"},
    "diffusers.Flux2ParallelSelfAttnProcessor": {"__call__": "aba8f6c78d", f":{_ROTATE}": _ROTATION},
    "diffusers.Flux2TransformerBlock": {"forward": "ebf23d6165"},
    "diffusers.Flux2SingleTransformerBlock": {"forward": "c805cbfc8e"},
    "diffusers.WanAttention": {"forward": "0cc5cef88e"},
    "diffusers.WanAttnProcessor": {"__call__": "8c2cfa9eb0", ":_get_qkv_projections": "23e97263f7"},
    "diffusers.WanTransformerBlock": {"forward": "9dacfef645"},
    "diffusers.QwenDoubleStreamAttnProcessor2_0": {
        "__call__": "981d16e1f8",
        f":{_ROTATE}_qwen": "a38ce065c5 6dfc547b82",
    },
    "diffusers.QwenImageTransformerBlock": {"forward": "e20b63df8f", "_modulate": "696ad65df7"},
    "diffusers.HunyuanVideoAttnProcessor2_0": {
        "__call__": "800eb516ad",
        f"diffusers.models.embeddings:{_ROTATE}": _ROTATION,
    },
    "diffusers.HunyuanVideoTransformerBlock": {"forward": "c7e578aff4"},
    "diffusers.HunyuanVideoSingleTransformerBlock": {"forward": "0196dc9611"},
    "diffusers.HunyuanVideoTokenReplaceAdaLayerNormZero": {"forward": "2bca0eded1"},
    "diffusers.HunyuanVideoTokenReplaceAdaLayerNormZeroSingle": {"forward": "da8f2b785e"},
    "diffusers.HunyuanVideoTokenReplaceTransformerBlock": {"forward": "46aeb3c018"},
    "diffusers.HunyuanVideoTokenReplaceSingleTransformerBlock": {"forward": "2ccaaaf5fd"},
    "diffusers.ZSingleStreamAttnProcessor": {"__call__": "7c92ea4c96 b82e23ae04"},
    "diffusers.ZImageTransformerBlock": {"forward": "e931390c1a", ":select_per_token": "1129606240"},
}
_IGNORED = {"annotation", "returns", "type_comment", "ctx", "kind"}


class _Function:
    def __init__(self, kind: type, name: str, wanted: str | None) -> None:
        module, is_global, self.name = name.rpartition(":")
        self.owner: Any = importlib.import_module(module or kind.__module__) if is_global else kind
        self.wanted, self.code, self.refusal = wanted, object(), ""

    def check(self, code: Any) -> None:
        if type(code) is not CodeType:
            is_right = self.wanted is None and type(code) is BuiltinFunctionType and code.__name__ == self.name
        elif self.wanted is None:
            is_right = code.co_filename == inspect.getfile(self.owner)
        else:
            is_right = fingerprint(code) in self.wanted.split()
        origin = "torch's own" if self.wanted is None else "that of diffusers 0.43 or 0.44"
        self.refusal = "" if is_right else f"the code of {self.owner.__name__}.{self.name} is not {origin}"
        self.code = code


class Known:
    """A class of the table."""

    def __init__(self, kind: type, fingerprints: dict[str, str | None]) -> None:
        self.name = "nn." * kind.__module__.startswith("torch.") + kind.__name__
        self.methods = [name for name in fingerprints if ":" not in name]
        self.functions = [_Function(kind, name, wanted) for name, wanted in fingerprints.items()]

    def refusal(self) -> str:
        """Of the functions as they are now. One is read again only if it has changed."""
        for entry in self.functions:
            function = getattr(entry.owner, entry.name, None)
            code = function.__code__ if type(function) is FunctionType else function
            if code is not entry.code:
                entry.check(code)
            if entry.refusal:
                return entry.refusal
        return ""


@functools.lru_cache(maxsize=256)  # some libraries make a class for each module
def known(kind: type) -> Known | None:
    fingerprints = FINGERPRINTS.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}")
    is_original = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return Known(kind, fingerprints) if fingerprints is not None and is_original else None


def fingerprint(code: CodeType) -> str | None:
    """None if the code does not come from its file as that is now."""
    if code not in _codes_in(code.co_filename):
        return None
    source = "".join(inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))
    is_indented = source[0].isspace()
    node: Any = ast.parse("if True:\n" * is_indented + source).body[0]
    return hashlib.sha256(" ".join(_words(node.body[0] if is_indented else node)).encode()).hexdigest()[:10]


@functools.cache
def _codes_in(path: str) -> frozenset[CodeType]:
    try:
        return frozenset(_codes(compile("".join(linecache.getlines(path)), path, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return frozenset()


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)):
                yield from _words(item)
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _IGNORED and value is not None and value != []:  # new versions add empty fields
                yield from (name, *_words(value))
        yield "."
    else:
        yield ascii(node)
