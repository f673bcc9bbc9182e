"""The parts of `anyattn bench`, for timing attention functions of your own."""

from anyattn._measure.cases import GPU_CASES as CASES
from anyattn._measure.cases import Case
from anyattn._measure.machine import describe
from anyattn._measure.measure import Measurement, compare
from anyattn._measure.memory import peak_bytes
from anyattn._measure.precompile import precompile

__all__ = ["CASES", "Case", "Measurement", "compare", "describe", "peak_bytes", "precompile"]
