"""Random calls, to find the losses that a list of models' shapes would miss."""

import math
import random

from anyattn._measure.cases import Case

CALLS = 200

_HEAD_SIZES = (32, 40, 64, 64, 72, 80, 96, 128, 128, 160, 256)
_DTYPES = ("bfloat16", "bfloat16", "bfloat16", "float16", "float16", "float32")
_MASKS = ("none", "none", "none", "causal", "keys", "random", "bias")
# A call has at most this many scores times channels, so that it takes milliseconds.
_MOST_WORK = {True: 2**36, False: 2**25}


def random_cases(count: int, seed: int, full_size: bool) -> list[Case]:
    """A smaller count gives the first of the same calls."""
    generator = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        case = _draw(f"sweep-{len(cases) + 1}", generator)
        if math.prod(case.shape) <= _MOST_WORK[full_size]:
            cases.append(case)
    return cases


def _draw(name: str, generator: random.Random) -> Case:
    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    def length() -> int:
        tokens = between(16, 16384)
        return generator.choice((tokens, -(-tokens // 64) * 64))

    keys = length()
    queries = generator.choices((keys, length(), 1), (6, 3, 1))[0]
    group = generator.choice((1, 1, 1, 2, 4, 8))
    mask = generator.choice(_MASKS)
    return Case(
        name, between(1, 32), group * between(1, 32 // group), queries, keys, generator.choice(_HEAD_SIZES),
        hidden=(generator.randrange(1, keys), keys) if mask == "keys" else None,
        causal=mask == "causal" and queries == keys,
        group=group, dense_mask=mask if mask in ("random", "bias") else None, dtype=generator.choice(_DTYPES),
        trains=queries > 1,
    )  # fmt: skip
