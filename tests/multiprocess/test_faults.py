"""Jobs that go wrong end, and say why. Jobs that are only slow do not."""

import re
import socket

import pytest

from dpjax._runtime.stalls import StallDetector, Status
from tests.jobs import run, succeed, write

pytestmark = pytest.mark.slow

HOST = socket.gethostname()
START = """
import dpjax, jax, numpy as np, optax, os, signal, sys, time
world = dpjax.init()
init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
batch = dpjax.shard(np.ones(1))
state, _ = jax.block_until_ready(step(init(0.0), batch))
def dawdle():
    time.sleep(300)
"""
STEP = "\njax.block_until_ready(step(state, batch))"


def last_lines(output):
    """What the launcher itself printed at the end."""
    return re.split(r"(?m)^\[\d\] .*\n", output)[-1]


@pytest.mark.parametrize(
    ("rank", "fault", "status", "message"),
    [
        (1, "sys.exit(3)", 3, "exited with status 3"),
        (0, "raise KeyError('boom')", 1, "(?s)script.py.*KeyError: 'boom'"),
        (1, "os.kill(os.getpid(), 9)", 137, "SIGKILL"),
        (0, "os.kill(os.getpid(), 11)", 139, "SIGSEGV"),
        (1, "sys.exit()", 124, "ended without entering the step that rank 0 entered"),
        (1, "dawdle()", 124, "(?s)in dawdle.*did not enter, within 4 s, the step"),
        (1, "os.kill(os.getpid(), signal.SIGSTOP)", 124, "(?s)script.py.*silent for 4 s"),
        (0, "__import__('re').match('(a*)*b', 'a' * 99)", 124, "(?s)script.py.*silent for 4 s"),
    ],
)
def test_the_last_lines_name_the_rank_at_fault(tmp_path, rank, fault, status, message):
    script = write(tmp_path, f"{START}if world.rank == {rank}: {fault}{STEP}")
    result, output = run("-n", 2, "--timeout", 4 if "4 s" in message else 60, script)
    assert result == status and re.search(message, last_lines(output)), output
    assert f"dpjax: rank {rank} on {HOST}" in output.splitlines()[-1], output


def test_only_rank_zero_calls_a_collective(tmp_path):
    status, output = run("-n", 3, write(tmp_path, f"{START}if world.is_main: dpjax.host.barrier()"))
    assert status == 124 and re.search(r"ranks? [12].* ended without entering the host", output)


@pytest.mark.parametrize(
    ("rest", "message"),
    [("sys.exit()", "ended without calling dpjax.init"), ("time.sleep(300)", "did not join")],
)
@pytest.mark.newest
def test_a_process_that_never_joins_is_named(tmp_path, rest, message):
    source = f"""
        import dpjax, sys, time
        from dpjax._launch.job import claim_job
        if claim_job().rank == 1: {rest}
        dpjax.init()
    """
    status, output = run("-n", 2, "--timeout", 2, write(tmp_path, source))
    assert status == 124 and f"rank 1 on {HOST} {message}" in output, output


@pytest.mark.newest
def test_long_compiles_slow_steps_and_late_work_are_not_stalls(tmp_path):
    source = """
def slow_trace(w, x):
    time.sleep(7 * world.rank)
    return w * x
init, step = dpjax.make_train_step(slow_trace, optax.sgd(1.0))
state, _ = step(init(0.0), batch)
if world.is_main:
    time.sleep(7)
    print("written", state.params)
"""
    assert "written -1.0" in succeed("-n", 2, "--timeout", 4, write(tmp_path, START + source))


@pytest.mark.newest
def test_a_process_may_reach_its_first_step_40_seconds_late(tmp_path):
    source = """
        import dpjax, jax, time
        world = dpjax.init()
        time.sleep(40 * world.rank)
        total = jax.shard_map(lambda x: jax.lax.psum(x, "data"), mesh=world.mesh, out_specs=jax.P(),
                              in_specs=jax.P("data"))
        print(jax.jit(total)(dpjax.shard([1, 1], size=2).data))
        jax.distributed.shutdown()
    """
    assert succeed("-n", 2, "--devices-per-process", 2, write(tmp_path, source)).count("[4]") == 2


def test_one_step_too_many_does_not_hang(tmp_path):
    source = """
init, step = dpjax.make_train_step(lambda w, x: (x @ w @ w) ** 2, optax.sgd(1e-9))
state, batch = init(np.eye(512)), dpjax.shard(np.ones((256, 512)))
for _ in range(5 + world.is_main):
    state, _ = step(state, batch)
dpjax.host.barrier()
"""
    status, output = run("-n", 2, write(tmp_path, START + source))
    assert status == 124 and "different orders" in output, output


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.newest
def test_a_failing_script_keeps_what_it_wrote(tmp_path, processes):
    source = "log = open('log', 'a'); log.write('kept'); raise ConnectionResetError('by peer')"
    assert run("-n", processes, write(tmp_path, source), cwd=tmp_path)[0] == 1
    assert "kept" in (tmp_path / "log").read_text()


@pytest.mark.newest
def test_restarts_are_counted(tmp_path):
    script = write(tmp_path, "print('tried'); raise SystemExit(5)")
    status, output = run("--max-restarts", 2, script)
    assert status == 5 and output.count("tried") == 3 and "restart 2 of 2" in output


def verdict(*ranks, heartbeats=9):
    detector = StallDetector(timeout=5)
    for heartbeat in range(heartbeats):
        fault = detector({r: Status("h", heartbeat, **own) for r, own in enumerate(ranks)}, 1)
    return fault and fault.text


def test_the_stall_detector():
    ahead, behind = {"entered": {"step #a": 9}}, {"entered": {"step #a": 8}}
    assert verdict(ahead, ahead) is None
    waiting = {"busy": True, "last_exchange": [3, 8]}
    assert verdict(ahead | waiting, behind | waiting) is None
    assert "shard_batches" in verdict(ahead | {"last_exchange": [3, 9]}, behind | waiting)
    assert verdict(ahead, behind, heartbeats=5) is None
    assert verdict(ahead, behind | {"busy": True}) is None
    assert "rank 2 on h did not enter" in verdict(ahead, behind | {"busy": True}, behind)
    assert "different orders" in verdict(
        ahead, {"entered": {"step #a": 8, "step #b": 1}}, heartbeats=1
    )
