"""Which open directory a state belongs in, when SIGTERM forces a save.

The step that notices the SIGTERM has a state but no `Checkpoints`, and a script may have several of
both: a GAN's two models, or a "latest" and a "best" directory. A state saved in the wrong directory
would be resumed from there. So each open directory keeps a *trail*: it remembers the `key` array of
the state that it last saved or restored, and each step moves that on to the next state's. Keys are
compared by identity, which needs no read from a device.

The trail is lost when the state passes through the user's own `jit`. The directory is then a
*candidate* for any state with the right shapes and dtypes. If the choice among candidates is not
certain, nothing is saved.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

MAX_GAP = 16
"""How many steps of other states, such as a GAN's critic, may pass before a trail is lost."""


@dataclasses.dataclass(eq=False)
class Trail:
    """What a directory knows of the state that it last saved or restored."""

    types: dict[str, str] | None = None
    key: Any = None
    """The `key` array of the latest state that descends from it."""
    stepped_at: float = -float("inf")
    """The value of `preemption.points` when the trail last moved."""
    restored: bool = False
    saved: bool = False
    stopped: bool = False
    """Whether it has had its save after SIGTERM."""


def candidates(trails: Sequence[Trail], types: dict[str, str], key: Any, now: int) -> list[Trail]:
    """The trails that are not known to belong to another state."""
    alike = [t for t in trails if t.types in (None, types)]
    return [t for t in alike if t.key is key or now - t.stepped_at > MAX_GAP]


def chosen(trails: Sequence[Trail], key: Any) -> Trail | None:
    """Of several candidates, the one that the state would be resumed from, if that is certain."""
    trails = [t for t in trails if t.restored] or trails
    if len(trails) > 1:
        trails = [t for t in trails if t.key is key]
        trails = [t for t in trails if t.saved] or trails
    return trails[0] if len(trails) == 1 else None
