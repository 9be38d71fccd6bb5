"""The data's position in a manifest: which one to save, and what to resume from."""

import base64
import warnings
from typing import Any

from dpjax._checkpoints import epochs
from dpjax._checkpoints.format import Manifest
from dpjax._data import positions
from dpjax._data.batch import ticket_of
from dpjax._data.batches import order_of
from dpjax._data.loader_states import from_pickle, to_json
from dpjax._data.positions import Kind, Position, Record
from dpjax._data.stream import Stored, Stream

_UNKNOWN = (
    "{ahead} more batches have been read than this state has had steps, and the steps were not "
    "given them as they came, so it is not known which were used."
)


def to_save(
    data: Stream, record: Record | None, step: int, steps: int | None, upcoming: Any
) -> Position:
    """Where in `data` a state stands.

    Args:
        record: The state's, if it has one.
        steps: The number of steps since `data` was made or resumed, if that is known.
        upcoming: After SIGTERM, the batch that a step was about to use.
    """
    loop = data._loop
    ticket = ticket_of(upcoming)
    if ticket and data._owns(ticket) and loop.trained != ticket.after:
        return ticket.before
    is_current = record is not None and record.latest_step == step % 2**32
    if record and is_current and record.latest[:3] == loop.start[:3]:
        return record.latest
    if record and steps == 0:
        return data._first
    # The user has rebuilt the batches, or trains without a dpjax step. Only counts are left.
    ahead = 0 if steps is None else data._handed_out - steps
    if (upcoming is not None and not loop.trained) or (record and ahead == 1):
        return loop.before
    if record and ahead > 0:
        raise ValueError(
            _UNKNOWN.format(ahead=ahead) + " To change a batch and keep its position, use "
            "dataclasses.replace(batch, data=...). To count all as used, save "
            "dataclasses.replace(state, position=None)."
        )
    if ahead > 0:
        text = " All count as used. If the loop reads ahead, a resume will skip some."
        warnings.warn(_UNKNOWN.format(ahead=ahead) + text, stacklevel=4)
    if steps and not data._handed_out:
        warnings.warn(
            "this state was trained, and no batch was taken from what Checkpoints has as data=, so "
            "a resumed run would repeat examples. Loop over that same object.",
            stacklevel=4,
        )
    return loop.after


def as_json(data: Stream, position: Position, step: int, moved_on: bool) -> Stored:
    """The manifest's `data` entry.

    `moved_on` is the `count_has_moved_on` of the restored checkpoint, if that has this step.
    """
    if loop := data._loops.get(position.first_epoch):
        loops_by_step = step // max(1, data._loop_length(position))
        moved_on |= epochs.has_moved_on(loop, position, data._read_counts(), loops_by_step)
    return data._stored(position) | {"count_has_moved_on": moved_on}


def to_resume(manifest: Manifest) -> Stored | None:
    """What the checkpoint has for `Stream._resume`."""
    if data := manifest.get("data"):
        # The format's number cannot tell: saving an old state again replaces only this entry.
        return data if "position" in data else _from_format_2(data)
    if "position" in manifest:
        latest = positions.read_record(manifest["position"]).latest
        if latest.kind == Kind.INDEXED:
            return {"kind": "batches", "position": latest._asdict(), "count_has_moved_on": False}
    return None


def saved_record(manifest: Manifest, step: int) -> Any:
    """The saved `TrainState.position` as uint32 words, rebuilt if the manifest has none."""
    if "position" in manifest:
        return manifest["position"]
    if manifest.get("data", {}).get("kind") == "batches" and (data := to_resume(manifest)):
        return positions.record_at(Position(**data["position"]), step)
    return positions.record_at(Position(epochs=0), 0)


def _from_format_2(stored: dict[str, Any]) -> Stored:
    """Converts format 2's `data` entry, which knew one loop and not its number of epochs."""
    new = {"kind": stored["kind"], "count_has_moved_on": False}
    if stored["kind"] == "batches":
        place = stored["rows"], order_of(stored["seed"]), stored["epoch"], stored["examples"]
        position = Position(Kind.INDEXED, *place, epochs=max(1, stored["epoch"]))
        return new | {"position": position._asdict()}
    processes = []
    for text in stored["processes"]:
        epoch, loader, sizes, lengths = from_pickle(base64.b64decode(text))
        processes.append(to_json([from_pickle(loader), sizes, lengths]))
    # It did not count batches either. Any number but 0 says that the epoch may have none left.
    position = Position(Kind.OTHER_LOADER, epoch=epoch, used=1, epochs=epoch + 1)
    own = {"devices": stored["devices"], "processes": processes}
    return new | {"position": position._asdict()} | own
