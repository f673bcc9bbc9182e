"""Random shapes, strides, offsets, masks and options, on every back end and card."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layouts import layouts, strided_copy
from rigs import ALL_CPUS, CPU, FUSED_GPUS, HOPPER, MMA, OTHER_GPUS, SLICED_GPU, on


class Kind(NamedTuple):
    """What a GPU kernel is compiled for. All problems of one kind share their kernels."""

    head_size: int
    value_size: int
    mask: str | None = None  # "key", "dense" or "packed"
    mask_dtype: str = "boolean"  # or "additive" or "float32"
    mask_gradient: bool = False
    banded: bool = False
    softcap: bool = False
    dropout: bool = False
    deterministic: bool = False
    few_keys: bool = False

    def __str__(self):
        flags = [name for name, value in self._asdict().items() if value is True]
        mask = [self.mask, self.mask_dtype] if self.mask in ("key", "dense") else [self.mask]
        return "-".join(filter(None, (f"{self.head_size}x{self.value_size}", *mask, *flags)))


# Between them, these have every feature, and the widths at which the plans for a card differ.
CHOSEN_KINDS = [
    Kind(64, 64),
    Kind(40, 40, "key", "additive", banded=True),
    Kind(72, 72, "packed", dropout=True, deterministic=True),
    Kind(128, 128, "dense", banded=True, softcap=True),
    Kind(160, 96, "dense", "additive", mask_gradient=True),
    Kind(21, 7, "key", few_keys=True),
    Kind(200, 256, "key", deterministic=True),
    Kind(512, 512),
]


def random_kind(source):
    mask = source.choice([None, "key", "dense", "packed"])
    mask_dtype = source.choice(["boolean", "additive", "float32"])
    gradient, banded, softcap, dropout, deterministic, few_keys = (source.random() > 0.6 for _ in range(6))
    gradient &= mask in ("key", "dense") and mask_dtype != "boolean"
    sizes = source.randint(1, 256), source.randint(1, 256)
    # The GPU back ends leave a mask's gradient to `sliced` if it has a softcap, or is a deterministic sum.
    softcap, deterministic = softcap and not gradient, deterministic and not gradient
    return Kind(*sizes, mask, mask_dtype, gradient, banded, softcap, dropout, deterministic, few_keys)


def draw_mask(rig, kind, draw, scores):
    shape = [size if draw(st.booleans()) else 1 for size in scores]
    shape[2] = scores[2] if kind.mask == "dense" else 1
    mask = rig.keep(*shape, share=draw(st.sampled_from([0.7, 1, 0.05])))
    for _ in range(draw(st.integers(0, 2))):  # holes as large as tiles
        rows, columns = (slice(*sorted(draw(st.integers(0, size)) for _ in range(2))) for size in shape[2:])
        mask[:, :, rows if kind.mask == "dense" else slice(None), columns] = False
    if kind.mask_dtype != "boolean":
        bias = draw(st.sampled_from([1, 0])) * rig.randn(*shape)
        mask = bias.to(rig.dtype if kind.mask_dtype == "additive" else torch.float32).masked_fill(~mask, -math.inf)
    mask = strided_copy(mask, *draw(layouts))
    return (mask.expand(scores) if draw(st.booleans()) else mask).requires_grad_(kind.mask_gradient)


def check_random_problem(rig, kind, draw, shortest):
    batch = 1 if kind.mask == "packed" else draw(st.integers(1, 2))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries = draw(st.integers(shortest[0], rig.size(gpu=400, cpu=150)))
    keys = draw(st.integers(shortest[0], 64) if kind.few_keys else st.integers(shortest[1], rig.size(gpu=600, cpu=280)))
    scores = batch, kv_heads * group, queries, keys
    tensors = rig.inputs(*scores, kind.head_size, value_size=kind.value_size, kv_heads=kv_heads)
    tensors.append(rig.randn(*scores[:3], kind.value_size))
    *inputs, grad_output = (strided_copy(tensor, *draw(layouts)) for tensor in tensors)

    options = {"grad_output": grad_output, "deterministic": kind.deterministic, "lse_gradient": draw(st.booleans())}
    options["scale"] = draw(st.sampled_from([None, 0.05, -0.1]))
    if kind.banded or (kind.mask == "packed" and draw(st.booleans())):
        options["is_causal"] = draw(st.booleans())
        if not options["is_causal"] or draw(st.booleans()):
            options["window"] = draw(st.integers(-1, queries)), draw(st.integers(0, max(0, keys - 2)))
    if kind.softcap:
        options["softcap"] = draw(st.sampled_from([30.0, 0.5]))
    if kind.dropout:
        options["dropout_p"] = draw(st.sampled_from([0.1, 0.6]))

    if kind.mask == "packed":
        count = draw(st.integers(0, 4))
        starts = (sorted(draw(st.integers(0, length)) for _ in range(count)) for length in (queries, keys))
        sides = zip(starts, (queries, keys), strict=True)
        rig.check_packed(*inputs, *(rig.starts(0, *inner, length) for inner, length in sides), **options)
    else:
        rig.check(*inputs, kind.mask and draw_mask(rig, kind, draw, scores), enable_gqa=True, **options)


# Fewer queries or keys would make a problem of another kind.
KEEPS_ITS_KIND = 2, 129


@on(CPU, *FUSED_GPUS)
@pytest.mark.parametrize("kind", CHOSEN_KINDS, ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_each_feature_on_each_card(rig, kind, data):
    check_random_problem(rig, kind, data.draw, KEEPS_ITS_KIND)


@on(CPU, in_turn=(*[HOPPER, MMA] * 5, *OTHER_GPUS))
@pytest.mark.parametrize("kind", [random_kind(random.Random(seed)) for seed in range(20)], ids=str)
@settings(max_examples=8)
@given(data=st.data())
def test_random_kinds(rig, kind, data):
    check_random_problem(rig, kind, data.draw, KEEPS_ITS_KIND)


@on(*ALL_CPUS, SLICED_GPU)
@settings(max_examples=40)
@given(kind=st.randoms(use_true_random=True).map(random_kind), data=st.data())
def test_a_new_kind_for_each_problem(rig, kind, data):
    check_random_problem(rig, kind, data.draw, shortest=(1, 1))
