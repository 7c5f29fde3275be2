"""The cores and memory that this process may really use, inside a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def cores(root: Path = Path("/")) -> int:
    """Threads beyond the physical cores or the CPU quota make generation slower, often many times."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _groups(root, "cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if period:
                limits.append(quota // period)
    return max(1, min(limits))


def free_memory(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available]
    for group in _groups(root, "memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            # The group's own usage figure counts file cache, which gives way when memory is wanted.
            words = _text(group / "memory.stat").split()
            used = dict(zip(words[::2], words[1::2], strict=False))
            limits.append(limit[0] - int(used.get("anon") or used.get("total_rss") or 0))
    return max(0, min(limits))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in version 2 and version 1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            below = Path(path.lstrip("/"))
            yield from (mount / part for part in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    """Nothing where a file is missing or says that there is no limit."""
    words = [word for file in files for word in _text(file).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
