"""Runs Python in a child process, for code that NVIDIA's libraries may crash or hang."""

import os
import signal
import subprocess
import sys
from subprocess import PIPE, STDOUT
from typing import NamedTuple

from dla_toolkit._util.options import spelling_environment


class ChildExit(NamedTuple):
    """How a child ended. `log` is its stdout and stderr."""

    status: int
    log: str
    timed_out_after_s: float | None = None

    @property
    def killed(self) -> bool:
        return self.status == -signal.SIGKILL and self.timed_out_after_s is None

    def death(self, when: str = "") -> str:
        """Ends a sentence about a child that failed, such as "crashed while building (Segmentation fault)"."""
        if self.timed_out_after_s is not None:
            return f"did not answer in {self.timed_out_after_s:g} s"
        how = signal.strsignal(-self.status) if self.status < 0 else f"exit status {self.status}"
        return "was killed, most likely for want of memory" if self.killed else f"crashed{when} ({how})"


def run_child(*arguments: str | os.PathLike[str], stdin: bytes = b"", timeout_s: float | None = None) -> ChildExit:
    """Runs Python with these arguments, and says how it ended.

    The child spells options as this process does, and imports what it can, even from additions to `sys.path`.
    """
    folders = [*filter(None, [os.environ.get("PYTHONPATH")]), *map(str, sys.path)]
    environment = {**os.environ, **spelling_environment(), "PYTHONPATH": os.pathsep.join(folders)}
    try:
        child = subprocess.run(
            [sys.executable, *arguments], input=stdin, stdout=PIPE, stderr=STDOUT, env=environment, timeout=timeout_s
        )
    except subprocess.TimeoutExpired as error:
        return ChildExit(-signal.SIGKILL, (error.output or b"").decode(errors="replace"), timeout_s)
    return ChildExit(child.returncode, child.stdout.decode(errors="replace"))
