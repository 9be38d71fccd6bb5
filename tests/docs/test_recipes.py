"""Each recipe's two sides train alike, and differ by little."""

import re

import jax
import numpy as np
import pytest

from tests.docs.test_docs import snippets
from tests.jobs import ROOT
from tests.oracle import assert_close

PAGE = ROOT / "docs/recipes.md"
FOUND = re.findall(r"^## ([^\n]*)\n.*?^```diff\n(.*?)^```", PAGE.read_text(), re.S | re.M)
RECIPES = {title: diff.splitlines() for title, diff in FOUND}


def documented_keys(step, rows):
    """From the seed, the step and the row's place."""
    key = jax.random.key(0)
    for number in 0, step, np.uint32(2**32 - 1):
        key = jax.random.fold_in(key, number)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(rows))


def run(lines, sign):
    source = "\n".join(line[1:] for line in lines if line[:1] in ("", " ", sign))
    source = source.replace("jax.random.split(jax.random.key(i), len(x))", "keys_of(i, len(x))")
    names = {"__name__": "recipe", "keys_of": documented_keys}
    exec(snippets(PAGE)[0] + source, names)
    return names


def test_no_recipe_needs_more_than_five_more_lines_or_anything_private():
    assert len(RECIPES) == 9
    for lines in RECIPES.values():
        signs = [line[:1] for line in lines]
        assert signs.count("+") - signs.count("-") <= 5
        assert not re.search(r"opt_state|\._|dataclasses", "".join(lines))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("title", RECIPES)
def test_both_sides_train_alike(title):
    plain, ours = run(RECIPES[title], "-"), run(RECIPES[title], "+")
    assert_close(ours["state"].params, plain["params"])
    if "average" in plain:
        assert_close(ours["average"], plain["average"])
    if "hidden" in plain:
        assert_close(ours["state"].model_state.values, plain["hidden"])
