"""The manual's diff from a one-device script is short, and its two sides train alike."""

import itertools
import re
import sys

import numpy as np
import pytest

from tests.jobs import ROOT, finish, start, succeed, write

PAGE = (ROOT / "docs" / "migrating.md").read_text()
DIFF = re.search(r"^```diff\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1].splitlines()
SAVE = """
leaves = jax.tree.leaves(jax.device_get(state.params))
np.save(f"{jax.process_index()}-of-{jax.process_count()}.npy", np.concatenate(leaves, axis=None))
"""


def side(sign):
    return "".join(f"{line[1:]}\n" for line in DIFF if line[:1] in ("", " ", sign))


def losses(output, prefix=""):
    return [float(x) for x in re.findall(rf"^{prefix}epoch \d: loss (\S+)", output, re.MULTILINE)]


def test_at_most_five_lines_change_and_none_in_the_loss():
    """A line that is replaced, added or deleted counts as one."""
    assert "dpjax" not in side("-")
    marks = [line[:1] or " " for line in DIFF]
    assert set(marks) == {" ", "-", "+"}
    runs = [list(run) for _, run in itertools.groupby(marks, " ".__eq__)]
    assert sum(max(run.count("-"), run.count("+")) for run in runs) <= 5
    old, new = (re.search(r"def loss_fn.*?\n\n", side(sign), re.DOTALL)[0] for sign in "-+")
    assert old == new and old.endswith(".mean()\n\n")


@pytest.mark.drill
def test_both_sides_train_alike(tmp_path):
    old = write(tmp_path, side("-") + SAVE, "old.py")
    new = write(tmp_path, side("+") + SAVE, "new.py")
    status, alone = finish(start(sys.executable, old, cwd=tmp_path))
    assert status == 0, alone
    together = succeed("-n", 2, new, cwd=tmp_path)
    expected = losses(alone)
    assert len(expected) == 3 and expected[-1] < expected[0]
    for rank in range(2):
        # They are printed to four decimals.
        np.testing.assert_allclose(losses(together, rf"\[{rank}\] "), expected, atol=1.5e-4)
        params = np.load(tmp_path / f"{rank}-of-2.npy")
        np.testing.assert_allclose(params, np.load(tmp_path / "0-of-1.npy"), rtol=0, atol=1e-5)
