"""Which open directory a state belongs to, when SIGTERM asks for a save that nobody called."""

import dataclasses
from collections.abc import Sequence
from typing import Any

PATIENCE = 16
"""The most steps of other states that may pass between two of one, as a critic's in a GAN."""


@dataclasses.dataclass(eq=False)
class Trail:
    """What a directory knows of the state that it last saved or restored."""

    types: dict[str, str] | None = None
    key: Any = None
    """That state's `key` array, and after each step the next one's. Its identity is the trail."""
    stepped_at: float = -float("inf")
    """When a step last took the state. A state that left through the user's own `jit` is lost."""
    restored: bool = False
    saved: bool = False
    stopped: bool = False
    """Whether it has had its save after SIGTERM."""


def candidates(trails: Sequence[Trail], types: dict[str, str], key: Any, now: int) -> list[Trail]:
    """Those that are not known to belong to another state."""
    return [
        t
        for t in trails
        if t.types in (None, types) and (t.key is key or now - t.stepped_at > PATIENCE)
    ]


def chosen(trails: Sequence[Trail], key: Any) -> Trail | None:
    """Of several candidates, the one that the state would be resumed from, if that is certain."""
    trails = [t for t in trails if t.restored] or trails
    if len(trails) > 1:
        trails = [t for t in trails if t.key is key]
        trails = [t for t in trails if t.saved] or trails
    return trails[0] if len(trails) == 1 else None
