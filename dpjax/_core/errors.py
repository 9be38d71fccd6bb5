"""The ways in which splitting a function over devices can end without a program."""

import textwrap


class Refusal(ValueError):
    """The function cannot be run as it was asked, and plain `jit` would not help."""


class CannotSplit(Exception):
    """The function must run under plain `jit`. It is caught, and never reaches the user."""

    def __init__(self, reason: str, advice: str) -> None:
        """Keeps `reason`, a clause that names the source line, and `advice`, a sentence."""
        super().__init__(f"{reason}. {advice}")
        self.reason, self.advice = reason, advice


class NeedsNoMesh(Exception):
    """The function must be traced again, outside the mesh. It never reaches the user."""


def summary_of(error: BaseException) -> str:
    """The error's type and the start of its message, to quote in a sentence."""
    text = str(error).strip().partition("\n")[0].removesuffix(".")
    return f"{type(error).__name__}: {textwrap.shorten(text, 160)}"


class CannotHold(Exception):
    """The step must be traced again, without holding its weights. It never reaches the user."""
