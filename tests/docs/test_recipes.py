"""Each recipe's two sides train alike, and differ by little."""

import re

import jax
import numpy as np
import pytest

from tests.docs.test_docs import snippets
from tests.flax_nnx import need_nnx
from tests.jobs import ROOT
from tests.oracle import assert_close

PAGE = ROOT / "docs/recipes.md"
FOUND = re.findall(r"^## ([^\n]*)\n.*?^```diff\n(.*?)^```", PAGE.read_text(), re.S | re.M)
RECIPES = {title: diff.splitlines() for title, diff in FOUND}
PPO, NNX = "PPO with environments on the devices", "Keeping `nnx.Optimizer` and `nnx.MultiMetric`"
UNFREEZING = "Unfreezing a backbone halfway"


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
    assert len(RECIPES) == 13
    for title, lines in RECIPES.items():
        signs = [line[:1] for line in lines]
        assert signs.count("+") - signs.count("-") <= 5
        private = r"opt_state|\._" if title == UNFREEZING else r"opt_state|\._|dataclasses"
        assert not re.search(private, "".join(lines))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "title",
    [pytest.param(x, marks=[pytest.mark.everywhere] * (x == PPO)) for x in RECIPES if x != NNX],
)
def test_both_sides_train_alike(title):
    plain, ours = run(RECIPES[title], "-"), run(RECIPES[title], "+")
    assert_close(ours["state"].params, plain["params"])
    if "average" in plain:
        assert_close(ours["average"], plain["average"])
    if "hidden" in plain:
        assert_close(ours["state"].model_state.values, plain["hidden"])
    if title == UNFREEZING:
        assert ours["state"].step == 6
    if "envs" in plain:
        assert not ours["envs"].is_fully_replicated
        for shard in ours["envs"].addressable_shards:
            assert_close(shard.data, plain["envs"][shard.index])


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_nnx_script_keeps_its_optimizer_and_its_metrics():
    nnx = need_nnx()
    plain, ours = (
        (nnx.state(x["model"]), nnx.state(x["optimizer"]), x["metrics"].compute())
        for x in (run(RECIPES[NNX], "-"), run(RECIPES[NNX], "+"))
    )
    assert_close(ours, plain)
