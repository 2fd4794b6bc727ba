"""A container's limits, which Linux keeps in control groups of version 1 or 2.

Inside one, the usual counts of memory and cores are still those of the whole machine.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")

# By version: the files of the limit and of the use, and the prefix of the counts in memory.stat.
_MEMORY_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_CPU_FILES = {2: ("cpu.max",), 1: ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def memory_left() -> float:
    """In bytes; infinite without a limit. Cached files count as free: the kernel drops them."""
    left = math.inf
    for version, group in _groups("memory"):
        limit, used, prefix = _MEMORY_FILES[version]
        if allowed := _numbers(group / limit):
            words = _read(group / "memory.stat").split()
            counts = dict(zip(words[::2], words[1::2], strict=False))
            cached = sum(int(counts.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
            left = min(left, max(allowed[0] - sum(_numbers(group / used)) + cached, 0))
    return left


def cpu_quota() -> float:
    """In cores; infinite without a limit."""
    cores = math.inf
    for version, group in _groups("cpu"):
        match [number for name in _CPU_FILES[version] for number in _numbers(group / name)]:
            case [quota, period]:
                cores = min(cores, quota / period)
    return cores


def _groups(controller: str) -> Iterator[tuple[int, Path]]:
    """This process's groups and all above them. A container may see its own as the top one."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, top = (1, GROUPS / controller) if controllers else (2, GROUPS)
            own = PurePosixPath(name.lstrip("/"))
            yield from ((version, top / group) for group in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """No limit is written as "max" or as -1, and gives no number."""
    return [int(word) for word in _read(path).split() if word.isdecimal()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""
