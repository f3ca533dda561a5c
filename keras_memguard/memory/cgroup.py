"""The memory limits of this process's control groups (Docker, Slurm, Colab), v1 and v2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_UNLIMITED = 2**60  # v1 writes "no limit" as a huge number.


class Group(NamedTuple):
    limit_file: Path
    usage_file: Path
    prefix: str  # Of the rows in memory.stat that cover the group's descendants.

    def read(self) -> tuple[int, int] | None:
        """(bytes free, limit), or None without a limit. File cache is free: the kernel takes it back."""
        try:
            limit = int(self.limit_file.read_text())
            if limit >= _UNLIMITED:
                return None
            used = int(self.usage_file.read_text())
            words = self.limit_file.with_name("memory.stat").read_text().split()
        except OSError, ValueError:  # v2 writes "max".
            return None
        stat = dict(zip(words[::2], words[1::2], strict=False))
        cache = sum(int(stat.get(self.prefix + name, 0)) for name in ("inactive_file", "active_file"))
        return max(limit - used + cache, 0), limit


def groups(root: Path = Path("/")) -> Iterator[Group]:
    """This process's memory group and its ancestors, of which any may hold the limit.

    A container mounts its own group at the top, whatever path the kernel names.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, files, prefix = "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
        elif not controllers:
            mount, files, prefix = "", ("memory.max", "memory.current"), ""
        else:
            continue
        path = PurePosixPath(name.lstrip("/"))
        for part in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / mount / part
            group = Group(folder / files[0], folder / files[1], prefix)
            if group.read():
                yield group
