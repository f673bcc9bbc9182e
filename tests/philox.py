"""Which weights dropout keeps, worked out one weight at a time and with none of anyattn's code."""

import numpy as np
import torch

WORD = np.uint64(0xFFFFFFFF)
BUMPS = 0x9E3779B9, 0xBB67AE85


def philox(counter, key):
    """Philox4x32-7 of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for step in range(7):
        low_key, high_key = (np.uint64((word + step * bump) % 2**32) for word, bump in zip(key, BUMPS, strict=True))
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = high(second) ^ b ^ low_key, second & WORD, high(first) ^ d ^ high_key, first & WORD
    return a, b, c, d


def high(product):
    return product >> np.uint64(32)


def next_dropout_factors(shape, dropout_p, device):
    """0 or 1 / (1 - p) for each score of the next call, which has this shape. Torch's generator is left as it was."""
    with torch.random.fork_rng(devices=[0] if torch.device(device).type == "cuda" else []):
        seed = torch.randint(2**63 - 1, (1,), device=device).item()
    matrix, query, key = np.indices((int(np.prod(shape[:-2])), *shape[-2:]))
    words = philox((matrix, key & ~9, 0, query & ~8), (seed % 2**32, seed >> 32))
    word = np.choose((query >> 3 & 1) + 2 * (key >> 3 & 1), words)
    kept = np.where(key % 2, word // 2**16, word % 2**16) >= min(int(dropout_p * 2**16 + 0.5), 2**16 - 1)
    return torch.from_numpy(kept / (1 - dropout_p)).view(shape).to(device)
