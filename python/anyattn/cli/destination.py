"""The files that the commands write. Neither an earlier result nor this run's is lost."""

import itertools
import json
import os
import sys
from pathlib import Path

from anyattn.cli.errors import UsageError


class Destination:
    """A file that is tried before the work begins, and may then be written many times."""

    def __init__(self, path: Path) -> None:
        self.failure: str | None = None
        """Why the last write failed."""
        self._name, self._written = path, False
        try:
            if path.is_dir():
                raise UsageError(f"{path} is a folder; give a file name")
            self._is_stream = path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))
            self._path = path if self._is_stream else Path(os.path.realpath(path))
            if not self._is_stream:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._draft(bytes(1 << 16)).unlink()
            elif path.is_char_device():
                with path.open("wb", buffering=0) as device:
                    device.write(b"")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

    def write(self, data: bytes) -> None:
        """A failure does not stop the run: it leaves the file as it was, and sets `failure`."""
        try:
            if self._is_stream:
                with self._path.open("ab") as stream:
                    stream.write(data)
            else:
                draft = self._draft(data)
                if not self._written and self._path.exists() and self._path.stat().st_size:
                    self._keep_the_earlier_file()
                draft.replace(self._path)
            self._written, self.failure = True, None
        except OSError as error:
            self.failure = f"cannot write {self._name}: {error.strerror}"

    def _draft(self, data: bytes) -> Path:
        draft = self._path.with_name(f".anyattn-{os.getpid()}")
        try:
            draft.write_bytes(data)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        return draft

    def _keep_the_earlier_file(self) -> None:
        names = (self._path.with_stem(f"{self._path.stem}.earlier-{number}") for number in itertools.count(1))
        kept = self._path.rename(next(name for name in names if not os.path.lexists(name)))
        print(f"The earlier {self._name} is now {kept}.", file=sys.stderr)


class JsonDestination(Destination):
    def save(self, document: object) -> None:
        self._text = json.dumps(document, indent=2, allow_nan=False) + "\n"
        self.write(self._text.encode())

    def finish(self) -> None:
        """Prints the document if the file could not take it."""
        if self.failure:
            print(self._text, end="")
            raise UsageError(f"{self.failure}; its JSON is printed above")
