"""Available memory, and the check that precedes a large allocation."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pseudodiff._errors import InputError, MessageParameter


class CgroupFiles(NamedTuple):
    """The file names of a Linux control group (cgroup), and the prefix of the keys in its `memory.stat`."""

    limit: str
    usage: str
    statistic_prefix: str


CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_FILES_BY_CONTROLLER = {
    "": CgroupFiles("memory.max", "memory.current", ""),  # cgroup v2
    "memory": CgroupFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # cgroup v1
}


def require_memory(
    n_bytes: int, description: str, remedy: str, *, parameters: Iterable[str | MessageParameter] = ()
) -> None:
    """Raise `InputError` unless `n_bytes` are available. `parameters` declares those that `remedy` names."""
    available_bytes = get_available_memory()
    if n_bytes > available_bytes:
        raise InputError(
            f"{description} need {n_bytes / 1e9:,.1f} GB of memory, but only {available_bytes / 1e9:,.1f} GB are "
            f"available. {remedy}",
            parameters=parameters,
        )


def get_available_memory() -> int:
    """Return the bytes that this process can allocate, within the limits of a container, a job and `ulimit -v`."""
    import psutil

    upper_bounds = [psutil.virtual_memory().available, *_iter_cgroup_available_memory()]
    process = psutil.Process()
    if hasattr(process, "rlimit"):
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit != psutil.RLIM_INFINITY:
            upper_bounds.append(address_space_limit - process.memory_info().vms)
    return max(min(upper_bounds), 0)


def _iter_cgroup_available_memory() -> Iterator[int]:
    """Yield the available bytes of each cgroup with a memory limit that contains this process."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES_BY_CONTROLLER:
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            # A container can hide the files (OSError), and the limit can be "max" (ValueError).
            with suppress(OSError, ValueError):
                directory = CGROUP_ROOT / controller / ancestor
                yield _read_cgroup_available_memory(directory, CGROUP_FILES_BY_CONTROLLER[controller])


def _read_cgroup_available_memory(directory: Path, files: CgroupFiles) -> int:
    """Read one cgroup's available bytes. They include the page cache, which the kernel reclaims on demand."""
    limit = int((directory / files.limit).read_text())
    usage = int((directory / files.usage).read_text())
    statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
    page_cache = sum(int(statistics.get(files.statistic_prefix + key, 0)) for key in ("active_file", "inactive_file"))
    return limit - usage + page_cache
