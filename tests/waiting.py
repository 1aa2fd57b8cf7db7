"""Waiting for other threads and processes."""

import time
from pathlib import Path


def until(condition, timeout_s=120):
    """Gives the condition's value once it is true."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout_s, "it never happened"
        time.sleep(min(0.001 + waited / 10, 0.02))
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
