"""When a function goes to plain `jit`, and what the user is told."""

import contextlib
from collections.abc import Iterator, Sequence

import jax

from dpjax._core.errors import CannotHold, CannotSplit, NeedsNoMesh, Refusal, summary_of
from dpjax._core.topology import AXIS
from dpjax._jaxpr.primitives import foreign_primitives
from dpjax._jaxpr.source_lines import failing_line
from dpjax._loss.decide import PER_PART, code_at
from dpjax._runtime.compat import lowering_with_two_meshes

_PLAIN_JAX = "To avoid that, write that code with JAX's own functions."


@contextlib.contextmanager
def rewriting(exact: bool) -> Iterator[None]:
    """Turns a failure to rewrite a function into `CannotSplit`.

    If the fault is the function's own, plain `jit` meets it again, and shows it as itself.
    """
    try:
        yield
    except (CannotSplit, CannotHold, NeedsNoMesh, Refusal, Warning):
        raise
    except Exception as error:
        if not exact:
            raise
        reason = f"{code_at(failing_line(error))} could not be rewritten, with {summary_of(error)}"
        raise CannotSplit(reason, _PLAIN_JAX) from error


def lowering_failure(traced: jax.stages.Traced) -> CannotSplit | None:
    """Why the program must run under plain `jit`, if lowering it fails, or else None.

    Another library's primitive may trace again as it is lowered, and fail under `shard_map`.
    """
    if not any(any(foreign_primitives(eqn)) for eqn in traced.jaxpr.eqns):
        return None
    try:
        with lowering_with_two_meshes():
            traced.lower()
    except Exception as error:
        why = CannotSplit(
            f"a library that it calls fails under shard_map, with {summary_of(error)}",
            _PLAIN_JAX,
        )
        why.__cause__ = error
        return why
    return None


@contextlib.contextmanager
def as_on_one_device(why: CannotSplit) -> Iterator[None]:
    """Explains an unbound axis name in the trace for plain `jit`, where no axis is bound."""
    try:
        yield
    except NameError as error:
        if f"unbound axis name: {AXIS}." in f"{error}." and why.__cause__:
            raise why.__cause__ from None  # The function has collectives, and its error stands.
        if "unbound axis name" in str(error):
            error.add_note(
                "In a step the devices' axis is ctx.axis. Leave the model's axis_name unset."
            )
        raise


def notice(
    why: CannotSplit,
    count: int,
    rows: int,
    devices: int,
    options: Sequence[str],
    accumulate: int = 1,
) -> tuple[str, ...]:
    """The warning for a program of `count` real `rows`. It refuses the `options` that are set."""
    parts = devices * accumulate
    # Such a batch costs no more whole than a micro-batch does, and must not end a run.
    if count == 1 or (parts > 1 and count <= rows // parts):
        return ()
    if options:
        raise Refusal(
            f"{' and '.join(options)} cannot be used with this function, which must run under "
            f"plain jit: {why.reason}. {why.advice} Or leave out {' and '.join(options)}, or pass "
            f"{PER_PART}."
        ) from why.__cause__
    warning = (
        f"this function runs under plain jit with a sharded batch, because {why.reason}. The "
        "result is exact. But XLA may repeat work on every device, gradients do not travel in "
        f"dpjax's buckets, and each new number of real rows compiles again. {why.advice}"
    )
    return (warning,) if devices > 1 else ()
