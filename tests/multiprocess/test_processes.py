"""The tests marked `everywhere`, again on real processes."""

import re

import pytest

from tests.flax_nnx import need_nnx
from tests.jobs import DPJAX, ROOT, finish, start

pytestmark = pytest.mark.drill
JOBS = [(2, 2, name) for name in ("all_reduce", "step", "host", "ragged", "checkpoints")]
JOBS += [(2, 2, "nnx"), (2, 1, "options"), (2, 2, "training"), (2, 2, "owners")]
JOBS += [(2, 2, name) for name in ("models", "data", "testing", "evaluate", "sparse")]
JOBS += [(2, 2, name) for name in ("sharded", "compression", "overlap", "schedule")]
JOBS += [(2, 1, name) for name in ("backward_rules", "own_collectives")]
JOBS += [(2, 2, name) for name in ("global_batch", "state", "tables", "sampling", "on_devices")]
JOBS += [(2, 2, name) for name in ("frozen", "per_row", "loaders")]
JOBS += [(2, 2, name) for name in ("fallback", "kernels", "random_numbers", "row_counts")]
JOBS += [(2, 2, name) for name in ("fitting", "rewrites")]
JOBS += [(2, 1, "libraries"), (2, 1, "mnist"), (2, 2, "recipes"), (2, 1, "progress")]
JOBS += [(2, 2, name) for name in ("positions", "choosing", "keeping", "loops", "statistics")]
JOBS += [(3, 1, name) for name in ("data", "host", "evaluate")]
JOBS += [(2, 2, "safetensors"), (3, 1, "safetensors")]
# Above four processes, host collectives take other programs, and above eight a gather does too.
JOBS += [(5, 1, "host")]
JOBS += [(5, 1, "data"), (5, 1, "evaluate"), (9, 1, "host")]


@pytest.mark.parametrize(
    ("processes", "devices", "name"),
    JOBS,
)
def test_on_real_processes(processes, devices, name):
    if name == "nnx":
        need_nnx()
    job = ["-n", processes, "--devices-per-process", devices, "tests/scripts/in_job.py"]
    (tests,) = (x for x in ROOT.glob(f"tests/*/test_{name}.py") if x.parent.name != "released")
    # dpjax itself must not depend on the order of a set. NumPyro does, so it gets the default.
    env = {} if name == "libraries" else {"PYTHONHASHSEED": "random"}
    job = start(*DPJAX, "run", *job, tests, cwd=ROOT, **env)
    status, output = finish(job, timeout=900)
    assert status == 0 and len(re.findall(r"\d+ passed", output)) == processes, output


@pytest.mark.parametrize("test", ["test_padded", "test_accumulated"])
def test_every_loss_on_two_processes(test):
    job = ["run", "-n", 2, "tests/scripts/in_job.py", f"tests/loss/test_losses.py::{test}"]
    status, output = finish(start(*DPJAX, *job, cwd=ROOT), timeout=900)
    assert status == 0 and len(re.findall(r"\d\d passed", output)) == 2, output


@pytest.mark.parametrize(("processes", "devices"), [(2, 1), (2, 2), (1, 3)])
def test_replicas_at_the_default_optimisation_level(processes, devices):
    job = ["run", "-n", processes, "--devices-per-process", devices, "tests/scripts/in_job.py"]
    job = start(*DPJAX, *job, "tests/multiprocess/test_replicas.py", cwd=ROOT, XLA_FLAGS="")
    status, output = finish(job, timeout=600)
    assert status == 0 and len(re.findall(r"\d+ passed", output)) == processes, output
