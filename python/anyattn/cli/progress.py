"""The progress bar of the commands that time."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


def progress_bar() -> Progress:
    """It must be told to refresh. A timer would take a thread, which would compete with the calls being timed."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    return Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
