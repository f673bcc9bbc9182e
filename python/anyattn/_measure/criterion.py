"""How far from float64 a result may be. `bench`, `doctor` and the tests all judge by this, and it needs no torch."""

RESULTS = ("output", "grad_query", "grad_key", "grad_value")

# The L2 errors of RESULTS, in percent of the true tensor, that each 8-bit precision may have on normal inputs.
EIGHT_BIT_LIMITS = {"int8": (1.5, 2.0, 2.0, 2.0), "int8_fp8": (5.5, 4.0, 4.0, 2.5)}
# The same for exact attention where the keys share an offset, and so do the values. Unfused PyTorch is no bound there.
OFFSET_LIMITS = (1.0, 1.0, 1.0, 1.0)

_FLOAT32_EPS = 2.0**-23


def allowed_error(
    plain_error: float, size: float, eps: float, *, sums: float, terms: float = 0.0, sum_eps: float = _FLOAT32_EPS
) -> float:
    """What "exact" means: twice the error of unfused PyTorch in the same dtype, plus a rounding floor.

    The floor is half a unit of the dtype's `eps` on the true result's `size`, and eight units of the accumulator's on
    the size of the `sums` that lead to it. A caller whose results may cancel also gives the size of their `terms`:
    these take half a unit too, and stand for a result that is smaller than they are.
    """
    return 2 * plain_error + eps / 2 * (max(size, terms) + terms) + 8 * sum_eps * sums
