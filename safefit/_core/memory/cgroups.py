"""The memory limits that Docker, Kubernetes and Slurm set through Linux control groups."""

import functools
from collections.abc import Iterator
from pathlib import Path

_UNLIMITED = 2**60  # Version 1 spells "no limit" as a number just under 2**63.


def cgroup_headroom(root: Path = Path("/")) -> Iterator[int]:
    """Yield the bytes left under each limit on this process's control group and on its ancestors."""
    for folder, (limit_file, usage_file, reclaimable) in _limited_groups(root):
        try:
            limit = int((folder / limit_file).read_text())
            if limit >= _UNLIMITED:
                continue
            usage = int((folder / usage_file).read_text())
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        except (OSError, ValueError):  # Version 2 spells "no limit" as "max".
            continue
        # Usage includes cached files, which the kernel drops before it kills anything.
        yield limit - usage + int(statistics.get(reclaimable, 0))


@functools.cache
def _limited_groups(root: Path) -> list[tuple[Path, tuple[str, str, str]]]:
    """List the groups' folders, each with its names for the limit, the usage and the reclaimable part."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            mount, names = root / "sys/fs/cgroup", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup/memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        # Inside a container the group's own folder is often mounted as the root, so every ancestor is tried.
        path = Path(group.lstrip("/"))
        found += [(mount / part, names) for part in (path, *path.parents) if (mount / part / names[0]).exists()]
    return found
