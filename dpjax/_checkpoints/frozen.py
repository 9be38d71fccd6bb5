"""The folders under `frozen/`, which hold the leaves that many checkpoints share.

Two directories may share `frozen/` by a symlink. So a folder's name begins with a checksum of the
directory that wrote it, and no other directory removes it.
"""

import json
import os
import re
from collections.abc import Iterable

from etils import epath

from dpjax._checkpoints.format import Manifest
from dpjax._checkpoints.location import names_in
from dpjax._checkpoints.retries import ABSENT, patiently
from dpjax._core.agreement import checksum

_INVENTORY = "files.json"


def name_in(manifest: Manifest) -> str | None:
    return manifest.get("frozen", {}).get("folder")


def folder_name(directory: epath.Path, fingerprint: str) -> str:
    return f"{checksum(str(directory))}-{fingerprint}"


def own_names(directory: epath.Path) -> re.Pattern[str]:
    return re.compile(folder_name(directory, "[0-9a-f]{32}"))


def removable(directory: epath.Path, expired: Iterable[Manifest]) -> set[str]:
    """The names of the folders that may go unless one of the directory's checkpoints uses them."""
    names = set(names_in(directory / "frozen"))
    candidates = set(filter(own_names(directory).fullmatch, names))
    # Folders from an earlier format or path have other names. Unless shared, they may go too.
    if not os.path.islink(directory / "frozen"):
        candidates |= names & set(map(name_in, expired))
    return candidates


def take_inventory(folder: epath.Path) -> None:
    (folder / _INVENTORY).write_text(json.dumps(_sizes(folder / "state")))


def is_whole(folder: epath.Path) -> bool:
    """Whether each file that was written there is still there, with its size."""
    try:
        inventory = json.loads(patiently(folder, (folder / _INVENTORY).read_text))
        return inventory == _sizes(folder / "state")
    except (*ABSENT, ValueError):
        return False


def _sizes(path: epath.Path) -> dict | int:
    """A file's size, or for a folder those of what it holds, by name."""
    stat = patiently(path, path.stat)
    return {x: _sizes(path / x) for x in names_in(path)} if stat.is_directory else stat.length
