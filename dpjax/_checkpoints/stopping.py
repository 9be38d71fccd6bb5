"""Which open directory a state belongs in, when SIGTERM forces a save.

The step that notices the SIGTERM has a state but no `Checkpoints`, and a script may have several of
both: a GAN's two models, or a "latest" and a "best" directory. A state saved in the wrong directory
would be resumed from there. So a state belongs where its lineage was restored or saved. One that
has lost its lineage, in the user's own `jit`, belongs in the only directory that has its shapes.
"""

import dataclasses
from collections.abc import Sequence

MOST_STEPS = 16
"""How many steps may pass while the job waits for the next batch, or for another state."""


@dataclasses.dataclass(eq=False)
class Claim:
    """What a directory knows of the state that it last saved or restored."""

    lineage: str | None = None
    types: dict[str, str] | None = None
    has_restored: bool = False
    has_saved: bool = False
    has_stopped: bool = False
    """Whether it has had its save after SIGTERM."""


def candidates(
    claims: Sequence[Claim], lineage: str | None, types: dict[str, str], is_from_scratch: bool
) -> list[Claim]:
    """The directories that a state could be resumed from. It is saved if there is exactly one."""
    found = [x for x in claims if lineage is not None and x.lineage == lineage]
    if is_known := bool(found):
        found = [x for x in found if x.types == types]
    elif is_from_scratch:
        found = [x for x in claims if x.types is None or (x.types == types and not x.lineage)]
    else:
        found = [x for x in claims if x.types in (None, types)]
    # A directory for the best models is not restored from, and a pretrained run is not saved in.
    found = [x for x in found if x.has_restored] or found
    return [x for x in found if x.has_saved and is_known] or found
