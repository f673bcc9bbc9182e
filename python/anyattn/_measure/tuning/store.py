"""Writes the file that src/cuda/runtime/tuning_file.hpp describes, and the planner reads."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch

from anyattn._attention.explain import tuning_file
from anyattn._measure.tuning.search import Winner

_CALL = re.compile(r"(\S+(?: [1-9]\d{0,17}){3}) \d{1,9} \d{1,9} [01] \S+")


def path_for(device: torch.device) -> Path | None:
    """None if the user has no cache folder."""
    return tuning_file(device.index)[0]


def store(path: Path, winners: Iterable[Winner]) -> None:
    """Keeps what an intact file holds for other calls."""
    lines = {call[1]: call[0] for call in map(_CALL.fullmatch, _read(path)) if call}
    for winner in winners:
        if math.isfinite(winner.seconds) or not winner.offer.job.backward:  # a wrong forward must be known not to pay
            rival = torch.__version__ if winner.loses_to_torch else "-"
            lines[winner.offer.key] = " ".join(map(str, (winner.offer.key, *winner.tilings, int(winner.pays), rival)))
    draft = path.with_name(f"{path.name}.{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(seal([path.name, *sorted(lines.values())]))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def seal(lines: Iterable[str]) -> bytes:
    """The lines after their checksum, which is FNV-1a."""
    body = "".join(f"{line}\n" for line in lines).encode()
    checksum = 0xCBF29CE484222325
    for byte in body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return b"%016x\n%s" % (checksum, body)


def _read(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError:
        return []
    lines = data.decode(errors="replace").splitlines()[2:]
    return lines if data == seal([path.name, *lines]) else []
