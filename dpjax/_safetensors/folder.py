"""Which files of a folder are its model, and replacing them all at once.

A folder's model is `model.safetensors`. If there is no such file, it is the files that the index
names. Hugging Face's loaders follow the same rule.
"""

import contextlib
import json
import os
import re
import string
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from dpjax._core.trees import listing

SUFFIX = ".safetensors"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r".*-\d{5}-of-\d{5}\.safetensors")
_EXPORTED = re.compile(r"model(-[b-z])?-\d{5}-of-\d{5}\.safetensors")
_PORTIONS = 16
_LEAST_BYTES, _MOST_BYTES = 2**26, 2**32


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path. A link keeps its name, as the files of Hugging Face's cache must."""
    text = os.fspath(path)
    if not text.strip() or re.match(r"\w{2,}:/", text):
        raise ValueError(
            f"{text!r} is not a path on a file system. Copy the model to a disk, or mount its "
            "store as a folder."
        )
    return Path(text).expanduser().absolute()


def portions(sizes: Mapping[str, int]) -> list[list[str]]:
    """The tensors' names, in groups that are small enough for a host to hold one at a time."""
    limit = min(max(sum(sizes.values()) // _PORTIONS, _LEAST_BYTES), _MOST_BYTES)
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def model_files(path: Path) -> dict[Path, set[str] | None]:
    """The files of the model at `path`, each with the tensors that an index says it holds."""
    if not path.exists():
        raise ValueError(
            f"{path} does not exist. Pass a .safetensors file or a model's folder, which every "
            "host can read. For a model on Hugging Face, huggingface_hub.snapshot_download(name) "
            "returns the folder."
        )
    entry = _entry_of(path) if path.is_dir() else path
    if entry.suffix not in (SUFFIX, ".json"):
        raise ValueError(f"{entry} is not a .safetensors file or an index. Pass one of those.")
    files: Mapping[Path, set[str] | None] = {entry: None}
    if entry.suffix == ".json":
        files = _indexed(entry)
    if missing := [str(file) for file in files if not file.is_file()]:
        raise ValueError(f"the model lacks these files:{listing(missing)}Download or copy them.")
    return dict(files)


def _entry_of(folder: Path) -> Path:
    """The file or the index from which the folder's model is read."""
    for name in (SINGLE, INDEX):
        if os.path.lexists(folder / name):
            return folder / name
    # Other libraries use other names, such as PEFT's adapter_model.safetensors.
    found = sorted(folder.glob(f"*{SUFFIX}*"))
    entries = [x for x in found if x.suffix in (SUFFIX, ".json")]
    entries = [x for x in entries if not _NUMBERED.fullmatch(x.name)]
    if len(entries) == 1:
        return entries[0]
    names = listing(x.name for x in found)
    if entries:
        raise ValueError(f"{folder} holds several models:{names}Pass the path of one of them.")
    if found:
        raise ValueError(f"{folder} has no {INDEX} for these files:{names}Download or copy it.")
    raise ValueError(f"{folder} holds no {SUFFIX} file. Pass the folder of the model's weights.")


def _indexed(index: Path) -> dict[Path, set[str]]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        places = {name: PurePosixPath(file) for name, file in weight_map.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{index} cannot be read as an index ({error!r}). It must be JSON, with a weight_map "
            "from each tensor's name to its file's."
        ) from error
    if not places:
        raise ValueError(f"{index} names no tensors. Download or copy it again.")
    files: dict[Path, set[str]] = {}
    for name, place in places.items():
        if place.is_absolute() or ".." in place.parts or place.suffix != SUFFIX:
            raise ValueError(
                f"{index} puts {name} in {place}, which is not a {SUFFIX} file inside its folder. "
                "Move the file into the folder, and correct the index."
            )
        files.setdefault(index.parent / place, set()).add(name)
    return files


def new_file_names(folder: Path, count: int) -> list[str]:
    """Names for a new model's files. Numbered ones differ from all that an index there names."""
    if count == 1:
        return [SINGLE]

    def numbered(stem: str) -> list[str]:
        return [f"{stem}-{i:05}-of-{count:05}{SUFFIX}" for i in range(1, count + 1)]

    taken = _named_by([folder / INDEX, *_other_indices(folder)])
    for stem in ("model", *(f"model-{letter}" for letter in string.ascii_lowercase[1:])):
        if taken.isdisjoint(names := numbered(stem)):
            return names
    raise ValueError(f"{folder} holds too many models. Pass another folder.")


def replace_model(folder: Path, staging: Path, names: list[str]) -> None:
    """Moves a new model's files into `folder`, and removes those of the earlier model.

    A reader finds one whole model at every moment. `names` ends with the single file or the index,
    whose arrival makes the switch. From a single file to an index, the file's removal makes it.
    """
    # Numbered files that no index names were left by an export that was killed.
    parts = _named_by([folder / INDEX]).union(filter(_EXPORTED.fullmatch, os.listdir(folder)))
    stale = {SINGLE, INDEX} | (parts - _named_by(_other_indices(folder)))
    try:
        for name in names:
            (staging / name).replace(folder / name)
    except OSError:
        for name in names[:-1]:
            (folder / name).unlink(missing_ok=True)
        raise
    for name in stale.difference(names):
        (folder / name).unlink(missing_ok=True)


def _other_indices(folder: Path) -> list[Path]:
    """The indices of the folder's other models, such as one that was renamed to keep its model."""
    return [file for file in folder.glob("*.index*.json*") if file.name != INDEX]


def _named_by(indices: Iterable[Path]) -> set[str]:
    """The files that the valid ones of `indices` name, directly in their own folder."""
    names: set[str] = set()
    for index in indices:
        with contextlib.suppress(ValueError):
            names.update(file.name for file in _indexed(index) if file.parent == index.parent)
    return names
