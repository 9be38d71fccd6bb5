"""Choosing leaves of the parameters, by the paths that users write or by a tree of booleans."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from dpjax._core.trees import Path, PyTree, by_path, listing


@dataclasses.dataclass(frozen=True, eq=False)
class PartlyFrozenLoss:
    """A loss function that does not train all of its parameters."""

    fn: Callable[..., Any]
    frozen: frozenset[Path]

    def __call__(self, params: PyTree, batch: PyTree, ctx: Any) -> Any:
        return self.fn(params, batch, ctx)


def frozen_by(loss_fn: Any) -> frozenset[Path]:
    """The parameters that a loss does not train, seen through `functools.partial` and `wraps`."""
    loss_fn = inspect.unwrap(loss_fn)
    if isinstance(loss_fn, functools.partial):
        return frozen_by(loss_fn.func)
    return loss_fn.frozen if isinstance(loss_fn, PartlyFrozenLoss) else frozenset()


def slash_names(params: PyTree) -> dict[Path, str]:
    """Each leaf's keys as users write them: `embed/embedding`, without the box that Flax adds."""

    def name(keys: Sequence[Any]) -> str:
        boxed = keys and str(keys[-1]) in (".value", "[.value]", "['.value']")
        return jax.tree_util.keystr(tuple(keys[:-1] if boxed else keys), simple=True, separator="/")

    return {jax.tree_util.keystr(keys): name(keys) for keys, _ in jax.tree.leaves_with_path(params)}


def spellings(name: str) -> tuple[str, str]:
    return name.strip("/"), name.removesuffix("/value")


def no_such_path(option: str, name: str, known: Collection[str], advice: str) -> ValueError:
    # A path that only lacks its first keys is the likeliest one, however long those are.
    within = [own for own in known if name.strip("*/") in own]
    nearest = within[:5] or difflib.get_close_matches(name, known, n=5, cutoff=0)
    return ValueError(
        f"{option} names {name!r}, which is no array in params. The nearest paths are:"
        f"{listing(nearest)}{advice}"
    )


def chosen(params: PyTree, choice: Any, option: str, frozen: Collection[Path]) -> set[Path]:
    """The leaves in `choice`, which is paths, or a prefix of `params` that holds booleans."""
    patterns = [choice] if isinstance(choice, str) else choice
    is_list = isinstance(patterns, list | tuple | set | frozenset)
    if is_list and all(isinstance(x, str) for x in patterns):
        names = slash_names(params)
        found = {x: set(_matching(names, x, option)) for x in sorted(patterns)}
        if idle := [x for x, paths in found.items() if paths.issubset(frozen)]:
            raise ValueError(
                f"{option} names {idle[0]!r}, which dpjax.nnx.split(wrt=...) has frozen. Add it to "
                "that filter."
            )
        return set().union(*found.values())
    forms = "Pass paths like ['head', '*/lora_*'], or a pytree prefix of params with booleans."
    if wrong := [x for x in jax.tree.leaves(choice) if not isinstance(x, bool | np.bool_)]:
        raise TypeError(f"{option} holds a {type(wrong[0]).__name__}. {forms}")
    try:
        flags = jax.tree.broadcast(choice, params)
    except ValueError as error:
        raise ValueError(f"{option} does not have the structure of params. {forms}") from error
    return {path for path, flag in by_path(flags).items() if flag}


def _matching(names: dict[Path, str], pattern: str, option: str) -> list[Path]:
    for text in spellings(pattern):
        regex = re.compile(".*".join(map(re.escape, text.split("*"))) + "(/.*)?", re.DOTALL)
        if found := [path for path, name in names.items() if regex.fullmatch(name)]:
            return found
    advice = "Name a leaf or a subtree by its keys, joined with '/'. A * stands for any text."
    raise no_such_path(option, pattern, names.values(), advice)
