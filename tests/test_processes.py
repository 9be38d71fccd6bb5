"""The tests marked `everywhere`, again on real processes."""

import re

import pytest

from tests.flax_nnx import need_nnx
from tests.jobs import DPJAX, ROOT, finish, start, succeed, write

pytestmark = pytest.mark.slow
JOBS = [(2, 2, name) for name in ("all_reduce", "step", "host", "ragged", "checkpoints")]
JOBS += [(2, 2, "nnx"), (2, 1, "pair"), (2, 1, "options")]
MORE = [(2, 2, name) for name in ("models", "data", "testing", "evaluate", "sparse")]
MORE += [(2, 2, name) for name in ("sharded", "compression", "overlap")]
MORE += [(2, 1, name) for name in ("backward_rules", "own_collectives")]
MORE += [(2, 2, "global_batch")]
MORE += [(3, 1, name) for name in ("data", "host", "evaluate")]


@pytest.mark.parametrize(
    ("processes", "devices", "name"),
    JOBS + [pytest.param(*job, marks=pytest.mark.newest) for job in MORE],
)
def test_on_real_processes(processes, devices, name):
    if name == "nnx":
        need_nnx()
    job = ["-n", processes, "--devices-per-process", devices, "tests/scripts/in_job.py"]
    job = start(*DPJAX, "run", *job, f"tests/test_{name}.py", cwd=ROOT, PYTHONHASHSEED="random")
    status, output = finish(job, timeout=600)
    assert status == 0 and len(re.findall(r"\d+ passed", output)) == processes, output


@pytest.mark.newest
@pytest.mark.parametrize("test", ["test_even_and_padded", "test_accumulated"])
def test_every_loss_on_two_processes(test):
    job = ["run", "-n", 2, "tests/scripts/in_job.py", f"tests/test_losses.py::{test}"]
    status, output = finish(start(*DPJAX, *job, cwd=ROOT), timeout=900)
    assert status == 0 and len(re.findall(r"\d\d passed", output)) == 2, output


def test_two_processes_keep_the_same_bits_in_optimised_code(tmp_path):
    script = """
        import dpjax, jax, jax.numpy as jnp, numpy as np, optax

        w = np.random.default_rng(0).normal(size=(1024, 512)) / 32
        x = np.random.default_rng(1 + dpjax.init().rank).normal(size=(4, 1024))
        for compression in (None, "bf16", "fp16", dpjax.PowerSGD(2)):
            init, step = dpjax.make_train_step(
                lambda w, x: jnp.tanh(x @ (w * 0.3)) ** 2, optax.adam(1e-3), compression=compression
            )
            state, _ = step(init(w), x)
            assert np.array_equal(*dpjax.host.all_gather(state.opt_state[0].mu)), compression
        if dpjax.init().is_main:  # Shapes alone need no other process.
            jax.eval_shape(init, w)
        dpjax.host.barrier()
    """
    succeed("-n", 2, write(tmp_path, script), XLA_FLAGS="")
