"""Runs the program on Windows, whose exec returns to the shell at once, and splits arguments at spaces."""

import ctypes
import re
import signal
import struct
import subprocess
import sys

from anyattn.cli.errors import UsageError

_EXTENDED_LIMITS, _KILL_ON_CLOSE, _SILENT_BREAKAWAY = 9, 0x2000, 0x1000


def wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Gives the exit status in the form that `sys.exit` takes."""
    for name in "SIGINT", "SIGBREAK":  # the console sends them to the program too
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)
    if command[0].lower().endswith((".bat", ".cmd")):
        process = subprocess.Popen(" ".join(map(_quote_for_batch, command)), shell=True, env=environment)
    else:
        process = subprocess.Popen(command, env=environment)
    _end_with_this_process(process.pid)
    return ctypes.c_int32(process.wait()).value


def _quote_for_batch(argument: str) -> str:
    """cmd.exe reads the line, and subprocess' quoting would let it take & for the start of a command."""
    if re.search('["%\r\n]', argument):
        raise UsageError(f'cmd.exe would act on the ", % or line break in {argument!r}')
    if re.fullmatch(r"[\w\-./\\:+@#]+", argument):
        return argument
    return '"' + re.sub(r"\\+$", r"\g<0>\g<0>", argument) + '"'  # a program would read \" as a quotation mark


def _end_with_this_process(process_id: int) -> None:
    """Else killing the run would leave the program holding the GPU. What the program starts is its own to end."""
    if sys.platform == "win32":
        kernel, handle = ctypes.WinDLL("kernel32"), ctypes.c_void_p
        job = handle(kernel.CreateJobObjectW(None, None))
        limits = struct.pack("16xI124x", _KILL_ON_CLOSE | _SILENT_BREAKAWAY)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
        set_quota_and_terminate = 0x101
        kernel.AssignProcessToJobObject(job, handle(kernel.OpenProcess(set_quota_and_terminate, False, process_id)))
