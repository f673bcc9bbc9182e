"""A bad argument raises an error that names it, from `attention` and from `explain`."""

import math

import pytest
import torch

import anyattn

Q, K, V = torch.zeros(2, 4, 5, 8), torch.zeros(2, 4, 6, 8), torch.zeros(2, 4, 6, 3)
HUGE = torch.zeros(1).expand(2, 4, 2**31, 8)

ERRORS = [
    ({"key": K[..., :7]}, ValueError, "same head size, but have 8 and 7"),
    ({"value": V[:, :, :5]}, ValueError, "same number of tokens, but have 6 and 5"),
    ({"key": torch.zeros(3, 4, 6, 8)}, ValueError, r"key \(3, 4, 6, 8\).*batch size"),
    ({"key": K[:, :2], "value": V[:, :2]}, ValueError, "enable_gqa=True"),
    ({"key": K[:, :3], "value": V[:, :3], "enable_gqa": True}, ValueError, "4 heads.*multiple"),
    ({"value": V[:, :3], "enable_gqa": True}, ValueError, "4 heads.*multiple"),
    ({"query": Q[0, 0, 0]}, ValueError, r"query \(8,\).*two axes"),
    ({"key": HUGE, "value": HUGE}, ValueError, r"below 2\^31"),
    ({"key": K.half()}, ValueError, "key is float16 but query is float32; cast"),
    ({"value": V.long()}, ValueError, "value is torch.int64; cast"),
    ({"query": Q.bool()}, ValueError, "query is bool; cast"),
    ({"query": Q.cfloat()}, ValueError, "query is torch.complex64; cast"),
    ({"key": K.to("meta")}, ValueError, "key is on .* but query is on cpu; move"),
    ({"key": K.to_sparse()}, ValueError, "key is not a dense tensor"),
    ({"query": Q.numpy()}, TypeError, "query is a ndarray"),
    ({"value": None}, TypeError, "value is a NoneType"),
    (
        {"query": torch.nested.nested_tensor([Q[0], Q[1]], layout=torch.jagged)},
        NotImplementedError,
        "query is a nested",
    ),
    ({"attn_mask": True}, TypeError, "attn_mask is a bool"),
    ({"attn_mask": torch.zeros(5, 6, dtype=torch.uint8)}, ValueError, "attn_mask is torch.uint8; cast it to bool"),
    ({"attn_mask": torch.zeros(5, 6).half()}, ValueError, "attn_mask is float16; cast"),
    ({"attn_mask": torch.zeros(5, 6, device="meta")}, ValueError, "attn_mask is on .* move"),
    ({"attn_mask": torch.zeros(2, 6)}, ValueError, r"attn_mask has shape \(1, 1, 2, 6\), which does not broadcast"),
    ({"attn_mask": torch.zeros(2, 2, 5, 6)}, ValueError, r"attn_mask has shape \(2, 2, 5, 6\), which does not"),
    ({"attn_mask": torch.zeros(1, 2, 4, 5, 6)}, ValueError, "attn_mask .* more axes"),
    ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ({"dropout_p": None}, TypeError, "dropout_p is None"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"scale": "1"}, TypeError, "scale is '1'"),
    ({"scale": torch.ones(2)}, TypeError, "scale is tensor"),
    ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale requires a gradient"),
    ({"softcap": -1}, ValueError, "softcap is -1"),
    ({"window": 3}, TypeError, "window is 3"),
    ({"window": (1.5, 2)}, TypeError, r"window is \(1.5, 2\)"),
    ({"window": (-2, 0)}, ValueError, r"window is \(-2, 0\)"),
    ({"window": (2**64, 0)}, ValueError, r"window is \(18446744073709551616, 0\)"),
    ({"is_causal": 0.125}, TypeError, "is_causal is 0.125"),
    ({"is_causal": 1.0}, TypeError, "is_causal is 1.0"),
    ({"is_causal": "False"}, TypeError, "is_causal is 'False'"),
    ({"is_causal": torch.ones(5, 6, dtype=torch.bool)}, TypeError, "is_causal is tensor"),
    ({"enable_gqa": 2}, TypeError, "enable_gqa is 2"),
    ({"return_lse": "no"}, TypeError, "return_lse is 'no'"),
    ({"deterministic": "0"}, TypeError, "deterministic is '0'"),
    ({"centre_keys": "off"}, TypeError, "centre_keys is 'off'"),
    ({"dropout_p": True}, TypeError, "dropout_p is True"),
    ({"softcap": 10**400}, ValueError, "softcap is too large"),
    ({"precision": "fp4"}, ValueError, "precision is 'fp4'.*exact, int8, int8_fp8"),
    ({"backend": "flash"}, ValueError, "backend is 'flash'.*cpu, hopper, mma, sliced"),
    ({"backend": "hopper"}, NotImplementedError, '"hopper" cannot run this call: the tensors are on cpu'),
    ({"backend": "mma"}, NotImplementedError, '"mma" cannot run this call: the tensors are on cpu'),
    ({"backend": "cpu", "value": torch.zeros(2, 4, 6, 513)}, NotImplementedError, '"cpu" cannot run this call.*513'),
    ({"backend": "sliced", "precision": "int8"}, NotImplementedError, "int8: it has no 8-bit"),
    ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
]


@pytest.mark.parametrize("function", [anyattn.attention, anyattn.explain], ids=["attention", "explain"])
@pytest.mark.parametrize(("change", "error", "message"), ERRORS, ids=[message for *_, message in ERRORS])
def test_bad_argument(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"query": Q, "key": K, "value": V, **change})
    assert not anyattn.stats()


def test_a_mask_cannot_enlarge_the_result():
    with pytest.raises(ValueError, match="attn_mask has shape"):
        anyattn.attention(Q[:1], K[:1], V[:1], torch.zeros(1).expand(2, 1, 5, 6))
    with pytest.raises(ValueError, match="attn_mask has shape"):
        anyattn.attention(Q[0, :1], K[0, :1], V[0, :1], torch.zeros(1).expand(2, 5, 6))


def test_unknown_cpu_target(monkeypatch):
    monkeypatch.setenv("ANYATTN_CPU_TARGET", "mmx")
    with pytest.raises(ValueError, match=r"ANYATTN_CPU_TARGET.*mmx"):
        anyattn.attention(Q, K, V)
