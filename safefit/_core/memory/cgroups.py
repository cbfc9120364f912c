"""The memory limits that Docker, Kubernetes and Slurm set through Linux control groups."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_UNLIMITED = 2**60  # Version 1 spells "no limit" as a number just under 2**63, and version 2 as "max".


class _Names(NamedTuple):
    """What one version of control groups calls its files, and the entries of `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]
    unwritten: tuple[str, ...]


# Past `memory.high` nothing is killed, but the kernel holds the process up until it has shrunk.
_VERSION_2 = _Names(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file", "slab_reclaimable"),
    ("file_dirty", "file_writeback"),
)
_VERSION_1 = _Names(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    ("total_dirty", "total_writeback"),
)


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes left under each limit on this process's control group and on its ancestors."""
    for folder, names in _groups(root):
        limit = min(_limit_in(folder / name) for name in names.limits)
        if limit >= _UNLIMITED and names is _VERSION_2:
            continue
        try:
            usage = int((folder / names.usage).read_text())
        except (OSError, ValueError):
            continue
        statistics = _statistics_in(folder / "memory.stat")
        # Version 1 gives here the least limit of all ancestors, also of those that a container cannot see.
        limit = min(limit, statistics.get("hierarchical_memory_limit", _UNLIMITED))
        # Usage includes cached files, which the kernel drops before it kills anything, once they are written.
        cached = sum(statistics.get(name, 0) for name in names.reclaimable)
        unwritten = sum(statistics.get(name, 0) for name in names.unwritten)
        if limit < _UNLIMITED:
            yield limit - usage + min(usage, max(0, cached - unwritten))


def _limit_in(path: Path) -> int:
    try:
        return int(path.read_bytes())
    except (OSError, ValueError):
        return _UNLIMITED


def _statistics_in(path: Path) -> dict[str, int]:
    try:
        return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
    except (OSError, ValueError):  # A sandbox may give the limit and the usage alone.
        return {}


@functools.cache
def _groups(root: Path) -> list[tuple[Path, _Names]]:
    """List the folders of the groups that may limit this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, names = root / "sys/fs/cgroup", _VERSION_2
        elif "memory" in controllers.split(","):
            mount, names = root / "sys/fs/cgroup/memory", _VERSION_1
        else:
            continue
        # Inside a container the group's own folder is often mounted as the root, so every ancestor is tried.
        path = Path(group.lstrip("/"))
        folders = [mount / part for part in (path, *path.parents) if (mount / part / names.usage).exists()]
        # Version 1's statistics are slow to read. Those of the innermost group tell of any limit above it.
        if names is _VERSION_1:
            folders[1:] = [each for each in folders[1:] if _limit_in(each / names.limits[0]) < _UNLIMITED]
        found += [(folder, names) for folder in folders]
    return found
