"""Suspends processes, and sees to it that none of them outlives this one.

A suspended process cannot notice that its parent has died, and a killed parent cleans nothing up.
So this file also runs as a script, which waits for its input to close and then kills them.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import psutil


class Warden:
    def __init__(self) -> None:
        # Away from the terminal, whose Ctrl-C and hang-up would end it before it could act.
        self._script = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )

    def guard(self, pid: int) -> psutil.Process:
        """The result is safe to suspend, since the script has answered that it knows of it."""
        process, script = psutil.Process(pid), self._script
        assert script.stdin and script.stdout
        script.stdin.write(b"%d\n" % pid)
        if not script.stdout.readline():
            raise BrokenPipeError("the process that guards the engines has ended")
        return process

    def close(self) -> None:
        """Kills all that it guards."""
        self._script.communicate()


def tell(process: psutil.Process, order: Callable[[psutil.Process], None]) -> None:
    """Its children get the order too, since an engine may be a program that it has started."""
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(), process]:
            with suppress(psutil.NoSuchProcess):
                order(member)


def _keep_watch() -> None:
    guarded = []  # not as numbers, which the system may have given to others by the end
    with suppress(BrokenPipeError):
        for line in sys.stdin:
            with suppress(psutil.NoSuchProcess):
                guarded.append(psutil.Process(int(line)))
            os.write(sys.stdout.fileno(), b"\n")
    for process in guarded:
        tell(process, psutil.Process.kill)


if __name__ == "__main__":
    _keep_watch()
