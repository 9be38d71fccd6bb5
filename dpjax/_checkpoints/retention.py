"""Which of a run's checkpoints remain. It reads only manifests."""

import enum
from typing import Any, NamedTuple

from dpjax._checkpoints.format import Manifest

Manifests = dict[int, Manifest]
"""Manifests by step, oldest first."""
_DEFAULT_KEEP = 3


class Unnamed(enum.Enum):
    """The default of `keep`. None cannot be that, since it means to keep all checkpoints."""

    KEEP = enum.auto()

    def __repr__(self) -> str:
        return "<as before, or 3>"


class Policy(NamedTuple):
    """The `keep` and `best` arguments of `Checkpoints`."""

    keep: int | Unnamed | None
    best: str | None

    def notes(self, earlier: Manifest) -> dict[str, Any]:
        """The manifest's `keep` and `best`, as passed now or for the `earlier` checkpoint."""
        notes = {name: earlier[name] for name in self._fields if name in earlier}
        notes |= {} if self.keep is Unnamed.KEEP else {"keep": self.keep}
        return notes | ({"best": self.best} if self.best else {})


def expired(manifests: Manifests, notes: dict[str, Any]) -> list[int]:
    """The steps to remove, from the manifests of one run and the policy's `notes`."""
    if (keep := notes.get("keep", _DEFAULT_KEEP)) is None or not manifests:
        return []
    kept = {*list(manifests)[-keep:], newest_finite(manifests)}
    kept.update(ranked(manifests, notes.get("best"))[:1])
    for best in ("min", "max"):  # Naming the other one must not cost the best so far.
        chosen = [step for step, x in manifests.items() if x.get("best") == best]
        until = max(chosen, default=-1)
        kept.update(ranked({k: x for k, x in manifests.items() if k <= until}, best)[:1])
    # Older formats do not say what `keep` was, and it may have been None.
    is_known = (step for step, x in manifests.items() if "keep" in notes or x["format"] >= 3)
    return [step for step in is_known if step not in kept]


def newest_finite(manifests: Manifests) -> int:
    """The newest of the steps with the fewest leaves that are not finite.

    Some states always hold an infinity, such as a best loss, so the fewest need not be zero.
    """
    return min(reversed(manifests), key=lambda step: len(manifests[step].get("not_finite", ())))


def ranked(manifests: Manifests, best: str | None) -> list[int]:
    """The steps that have a score, best first. Without `best`, in the order that the run chose."""
    best = best or next((x["best"] for x in reversed(manifests.values()) if "best" in x), None)
    scores = {step: x["score"] for step, x in manifests.items() if "score" in x}
    return sorted(scores, key=scores.__getitem__, reverse=best == "max") if best else []
