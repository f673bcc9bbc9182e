"""Dropout's seed, and src/attention/dropout.hpp in torch operations, so that `sliced` drops what the kernels drop."""

import torch
from torch import Tensor

from anyattn._attention.call import Call

_WORD = 0xFFFFFFFF


def draw_seed(call: Call) -> Tensor:
    """The seed stays on the device, where each replay of a CUDA graph draws it anew."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=call.query.device)


def kept_weights(seed: Tensor, dropout: float, matrices: Tensor, queries: slice, keys: slice) -> Tensor:
    """A boolean for each of `matrices` (batch * heads + head), query and key."""
    # A block of 16 x 16 weights has a draw for each of its first 8 queries and 4 pairs of keys. Each of the four words
    # decides a quarter of the block, and each half of a word one key of the pair.
    rows, columns = _drawing_positions(queries, seed.device), _drawing_positions(keys, seed.device)[:, ::2]
    matrices = matrices[..., None, None, None, None]
    words = _philox(seed, matrices & _WORD, columns, matrices >> 32, rows[..., None, None])
    threshold = min(int(dropout * 2**16 + 0.5), 2**16 - 1)
    quarters = [torch.stack((word & 0xFFFF >= threshold, word >> 16 >= threshold), -1).flatten(-2) for word in words]
    blocks = torch.cat((torch.cat(quarters[::2], -1), torch.cat(quarters[1::2], -1)), -3)
    kept = blocks.flatten(-2).flatten(-3, -2).narrow(-2, queries.start % 16, queries.stop - queries.start)
    return kept.narrow(-1, keys.start % 16, keys.stop - keys.start)


def _drawing_positions(tokens: slice, device: torch.device) -> Tensor:
    return torch.arange(tokens.start // 16 * 16, -(-tokens.stop // 16) * 16, device=device).view(-1, 16)[:, :8]


def _philox(seed: Tensor, *words: Tensor) -> tuple[Tensor, ...]:
    """Philox4x32-7 on words held in int64, whose wrapped products have the bits of the unsigned ones."""
    low_key, high_key = seed & _WORD, seed >> 32
    for _ in range(7):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = (
            ((second >> 32) ^ words[1] ^ low_key) & _WORD,
            second,
            ((first >> 32) ^ words[3] ^ high_key) & _WORD,
            first,
        )
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return words[0], words[1] & _WORD, words[2], words[3] & _WORD
