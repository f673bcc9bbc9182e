"""Queries, keys and values of a pretrained vision transformer looking at a photograph."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

MODEL = "facebook/dinov2-small"
# A file to keep the tensors in, for machines that cannot download the model. It is written if it does not exist.
VARIABLE = "ANYATTN_TEST_ACTIVATIONS"


@functools.cache
def activations():
    """bfloat16, shaped (12 layers, query/key/value, 1, 6 heads, 257 tokens, 64)."""
    path = os.environ.get(VARIABLE)
    if path and Path(path).exists():
        return torch.load(path, weights_only=True)
    captured = _capture()
    if path:
        torch.save(captured, path)
    return captured


def _capture():
    transformers, data = pytest.importorskip("transformers"), pytest.importorskip("skimage.data")
    try:
        model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")
    except OSError as error:
        pytest.skip(f"cannot load {MODEL}, and {VARIABLE} names no file: {error}")
    picture = torch.from_numpy(data.astronaut()).permute(2, 0, 1)[None] / 255
    picture = (torch.nn.functional.interpolate(picture, 224, mode="area") - 0.45) / 0.226
    sdpa = torch.nn.functional.scaled_dot_product_attention
    with torch.no_grad(), mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=sdpa) as spy:
        model(picture)
    return torch.stack([torch.stack(call.args[:3]) for call in spy.call_args_list]).bfloat16()
