"""The folder of results, in which nothing is ever overwritten."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from lora_demo import InputError

_ROOM_FOR_REPORTS = 4 << 20


@contextlib.contextmanager
def results_in(output: Path, *companions: str) -> Iterator[Path]:
    """Gives a new folder to write into. If the block ends well, what it holds moves up into `output`.

    Earlier results of the same names first move into a folder `earlier-N`. The `companions` go with them, even if
    this run did not write those, so that files which belong together stay together.
    """
    try:
        output.mkdir(parents=True, exist_ok=True)
        check_room(output, 0)
        draft = _new_folder(output, "unfinished")
    except OSError as error:
        raise InputError(f"--output: cannot write to {output}: {error.strerror}") from None
    try:
        yield draft
        written = [path.name for path in draft.iterdir()]
        if taken := sorted({name for name in (*written, *companions) if os.path.lexists(output / name)}):
            earlier = _new_folder(output, "earlier")
            for name in taken:
                (output / name).rename(earlier / name)
            print(f"Moved the earlier {', '.join(taken)} to {earlier}.")
        for name in written:
            (draft / name).rename(output / name)
    finally:
        if any(draft.iterdir()):
            print(f"What this run wrote is in {draft}.", file=sys.stderr)
        else:
            draft.rmdir()


def check_room(folder: Path, weight_bytes: int) -> None:
    """A full disk should show before the training, not after it."""
    free, needed = shutil.disk_usage(folder).free, weight_bytes + _ROOM_FOR_REPORTS
    if free < needed:
        raise InputError(f"--output: the disk of {folder} has {free >> 20} MiB free; the results need {needed >> 20}")


def _new_folder(parent: Path, word: str) -> Path:
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{word}-{next(numbers)}").mkdir()
            return folder
