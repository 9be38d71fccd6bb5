"""The command for a host with GPUs, rehearsed without one."""

import re
import sys

import pytest

from benchmarks.gpu.__main__ import run
from tests.jobs import ROOT, finish, start

COMMAND = [sys.executable, "-m", "benchmarks.gpu", "--quick", "--torch", "none"]


@pytest.mark.drill
def test_a_rehearsal_writes_one_report(tmp_path):
    status, output = finish(start(*COMMAND, cwd=ROOT))
    assert status and "found no GPU" in output
    status, output = finish(start(*COMMAND, "--rehearse", "--out", tmp_path, cwd=ROOT), timeout=300)
    report = (tmp_path / "gpu-report.md").read_text()
    assert status == 0 and report.count("Succeeded") == 2, output + report
    assert re.search(r"\| jit, jax \| [\d.]+ \(.*\) \| [\d.]+ \| [\d.]+ \(", report)


def test_a_part_that_fails_or_overruns_is_reported():
    text, succeeded = run(["-c", "print('so far'); import time; time.sleep(60)"], 1)
    assert not succeeded and "time limit" in text and "so far" in text
    text, succeeded = run(["-c", "raise SystemExit(3)"], 60)
    assert not succeeded and "status 3" in text
