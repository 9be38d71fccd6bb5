"""The tests marked `everywhere`, again on real processes."""

import re

import pytest

from tests.jobs import ROOT, succeed

TWO_BY_TWO = ["all_reduce", "step", "models", "data", "testing", "host", "evaluate", "ragged"]
TWO_BY_TWO += ["sparse", "checkpoints", "sharded", "compression", "overlap"]
THREE = ["data", "host", "evaluate"]


@pytest.mark.parametrize(
    ("processes", "devices", "name"),
    [(2, 2, name) for name in TWO_BY_TWO]
    + [(3, 1, name) for name in THREE]
    + [(2, 1, "pair"), (2, 1, "options")],
)
def test_on_real_processes(processes, devices, name):
    job = ["-n", processes, "--devices-per-process", devices, "tests/scripts/in_job.py"]
    output = succeed(*job, f"tests/test_{name}.py", cwd=ROOT, PYTHONHASHSEED="random")
    assert len(re.findall(r"\d+ passed", output)) == processes, output
