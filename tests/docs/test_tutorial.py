"""The tutorial's scripts, edits and commands, taken from the page, print what the page shows."""

import re
import shlex
import sys
from typing import NamedTuple

import numpy as np
import pytest

from tests.jobs import DPJAX, ROOT, finish, start, write

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
PROGRAMS = {"python": [sys.executable], "dpjax": DPJAX, "ls": ["ls"]}
LOSS = r"step (\d+): loss (\S+)"
VARYING = {
    r"Python \d.*": "versions",
    r"(rank \d on) [\w.-]+(: 1 x| failed)": r"\1 host\2",
    r"127\.0\.0\.1:\d+": "address",
    r"[\d,.]+ (us|GB/s|KiB|MiB)": r"some \1",
    r"\b[0-9a-f]{12}\b": "hash",
    r"^dpjax: rank \d": "dpjax: some rank",
    LOSS: r"step \1: loss",  # Compared as numbers, since the last digit may round either way.
}
SAVE = """
import jax
leaves = jax.tree.leaves(jax.device_get({}))
np.save(f"{{jax.process_index()}}-of-{{jax.process_count()}}.npy", np.concatenate(leaves, None))
"""


class Command(NamedTuple):
    line: str
    shown: str
    files: dict[str, str]
    """The scripts, as the reader has them by then."""


def side(hunk, sign):
    return "".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[0] in (" ", sign))


def commands():
    files = {}
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if kind == "py":
            files[re.match(r"# (\S+)\n", text)[1]] = text
        elif kind == "diff":
            for hunk in text.split("@@\n"):
                assert files["train.py"].count(side(hunk, "-")) == 1, hunk
                files["train.py"] = files["train.py"].replace(side(hunk, "-"), side(hunk, "+"))
        else:
            assert kind == "console"
            for entry in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                yield Command(*entry.split("\n", 1), dict(files))


def execute(command, folder):
    for name, source in command.files.items():
        write(folder, source, name)
    program, *args = shlex.split(command.line)
    return finish(start(*PROGRAMS[program], *args, cwd=folder))


def stable(output):
    """The lines without what varies, by rank: only each rank's own order is fixed."""
    for pattern, replacement in VARYING.items():
        output = re.sub(pattern, replacement, output, flags=re.MULTILINE)
    # The doctor's notes depend on the version of JAX, and on what else the machine does.
    lines = [line.rstrip() for line in output.splitlines() if not line.startswith("[0] note: ")]
    return sorted(lines, key=lambda line: re.match(r"(\[\d\])?", line)[0])


def losses(output):
    return [(int(step), float(loss)) for step, loss in re.findall(LOSS, output)]


def test_the_page_shows_one_loss_function_and_one_loss_for_each_step():
    scripts = {source for command in commands() for source in command.files.values()}
    for source in scripts:
        compile(source, "tutorial.md", "exec")
    assert len({re.search(r"def loss_fn.*?\n\n", s, re.DOTALL)[0] for s in scripts}) == 1
    shown = {pair for command in commands() for pair in losses(command.shown)}
    assert sorted(step for step, _ in shown) == [16, 32, 48]


@pytest.mark.drill
def test_the_commands_print_what_the_page_shows(tmp_path):
    expected = dict(losses(next(commands()).shown))
    for command in commands():
        status, output = execute(command, tmp_path)
        assert status == int("failed first" in command.shown), output
        if command.shown.startswith("...\n"):
            printed = iter(stable(output))
            for line in stable(command.shown.removeprefix("...\n")):
                assert line in printed, f"{line!r} is missing from:\n{output}"
        else:
            assert stable(output) == stable(command.shown)
        for step, loss in losses(output):
            assert loss == pytest.approx(expected[step], abs=1.5e-4)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"16", "32", "48"}


@pytest.mark.drill
def test_two_processes_end_with_the_parameters_of_the_plain_script(tmp_path):
    for line, params in ("python plain.py", "params"), ("dpjax run -n 2 train.py", "state.params"):
        command = next(command for command in commands() if command.line == line)
        files = {name: source + SAVE.format(params) for name, source in command.files.items()}
        status, output = execute(command._replace(files=files), tmp_path)
        assert status == 0, output
    for rank in range(2):
        params = np.load(tmp_path / f"{rank}-of-2.npy")
        np.testing.assert_allclose(params, np.load(tmp_path / "0-of-1.npy"), rtol=0, atol=1e-5)
