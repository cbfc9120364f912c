"""Where temporary copies of a table go."""

import os
import tempfile
from pathlib import Path

import psutil


def temporary_parent() -> Path:
    """Choose a temporary folder on a disk. Where /tmp is itself in memory, writing to it would save nothing."""
    default, fallback = Path(tempfile.gettempdir()), Path("/var/tmp")
    in_memory = any(
        disk.fstype == "tmpfs" and Path(disk.mountpoint) == default for disk in psutil.disk_partitions(True)
    )
    return fallback if in_memory and "TMPDIR" not in os.environ and os.access(fallback, os.W_OK) else default
