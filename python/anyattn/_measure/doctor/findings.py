"""What the doctor found amiss."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str
    """What is wrong, and how to mend it."""
    fatal: bool = True
    """False where results are right, but come more slowly than they could."""
