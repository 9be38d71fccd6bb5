"""The errors that every process raises alike, built from what all of them reported.

*Terms* are the named strings that must be equal on all ranks for a collective call to be valid,
such as {"call": "gather_object", "root": "0"}.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dpjax._core.trees import listing
from dpjax._launch.faults import name_ranks

_ERRORS = {error.__name__: error for error in (TypeError, ValueError)}


def checksum(value: bytes | str) -> str:
    """A hash that is short enough to show in an error."""
    data = value.encode() if isinstance(value, str) else value
    return hashlib.blake2b(data, digest_size=6).hexdigest()


def require_same(terms: Mapping[int, Mapping[str, str]], advice: str) -> None:
    """Raises an error that says which ranks differ in what, if any do."""
    lines = []
    for name in dict.fromkeys(name for own in terms.values() for name in own):
        holders = defaultdict(list)
        for rank, own in terms.items():
            holders[own.get(name, "absent")].append(rank)
        if len(holders) > 1:
            sides = [f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items()]
            lines.append(f"{name}: {'; '.join(sides)}")
            if name == "call":  # Different calls have different terms, so stop comparing.
                advice = "Every process must make the same calls, in the same order."
                break
    if lines:
        raise ValueError(f"the processes disagree:{listing(lines)}{advice}")


def described(error: Exception) -> tuple[str, str]:
    """The error's type name and message.

    A subclass of `ValueError`, say, is named as its base, so that every process can catch it as
    one.
    """
    own = type(error).__name__
    kind = next((base.__name__ for base in type(error).__mro__ if base.__name__ in _ERRORS), own)
    is_ours = type(error).__module__.startswith("dpjax.")
    return kind, str(error) if kind == own or is_ours else f"{own}: {error}"


def shared_failure(failures: Mapping[int, Sequence[str]]) -> Exception:
    """One error for all processes, from the (type name, message) of each rank that failed."""
    kind, message = first = next(iter(failures.values()))
    ranks = name_ranks([rank for rank, failure in failures.items() if failure == first])
    others = [f"on rank {rank}: {own[1]}" for rank, own in failures.items() if own != first]
    cause = message if kind in _ERRORS else f"{kind}: {message}"
    text = f"on {ranks}: {cause}" + (listing(others) if others else "")
    return _ERRORS.get(kind, RuntimeError)(text)
