"""The control groups that this process is in, of either version."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def enclosing_groups(controller: str) -> Iterator[tuple[Path, int]]:
    """The folder and the version of the process's group, and of every ancestor that it can see."""
    memberships = {}
    for line in read(_PROCESS / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships[1 if controllers else 2] = PurePosixPath(group)
    for line in read(_PROCESS / "mountinfo").split("\n"):
        place, _, filesystem = line.partition(" - ")
        kind, *rest = filesystem.split(" ")
        if kind != "cgroup2" and (kind != "cgroup" or controller not in rest[-1].split(",")):
            continue
        version, (root, mount) = 2 if kind == "cgroup2" else 1, map(_unescape, place.split(" ")[3:5])
        # A container may be told its group's path on the host, yet have only that group mounted.
        if version in memberships and memberships[version].is_relative_to(root):
            below = memberships[version].relative_to(root)
            yield from ((Path(mount, level), version) for level in (below, *below.parents))


def read(path: Path) -> str:
    """Empty where there is no such file: on other systems, or in a group without the controller."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
