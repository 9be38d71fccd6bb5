"""Jobs that go wrong end, and say why. Jobs that are only slow do not."""

import re
import socket

import pytest

from tests.jobs import ROOT, run, succeed, write

pytestmark = pytest.mark.drill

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
def test_a_process_that_never_joins_is_named(tmp_path, rest, message):
    source = f"""
        import dpjax, sys, time
        from dpjax._launch.job import claim_job
        if claim_job().rank == 1: {rest}
        dpjax.init()
    """
    status, output = run("-n", 2, "--timeout", 2, write(tmp_path, source))
    assert status == 124 and f"rank 1 on {HOST} {message}" in output, output


def test_an_uneven_compile_and_late_work_are_not_stalls(tmp_path):
    source = """
def slow_trace(w, x):
    time.sleep(3 * world.rank)  # It is traced twice.
    return w * x
init, step = dpjax.make_train_step(slow_trace, optax.sgd(1.0))
state, _ = step(init(0.0), batch)
if world.is_main:
    time.sleep(7)
    print("written", state.params)
"""
    assert "written -1.0" in succeed("-n", 2, "--timeout", 4, write(tmp_path, START + source))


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
def test_a_failing_script_keeps_what_it_wrote(tmp_path, processes):
    source = "log = open('log', 'a'); log.write('kept'); raise ConnectionResetError('by peer')"
    assert run("-n", processes, write(tmp_path, source), cwd=tmp_path)[0] == 1
    assert "kept" in (tmp_path / "log").read_text()


def test_restarts_are_counted(tmp_path):
    script = write(tmp_path, "print('tried'); raise SystemExit(5)")
    status, output = run("--max-restarts", 2, script)
    assert status == 5 and output.count("tried") == 3 and "restart 2 of 2" in output


FAULTS_IN_A_STEP = {
    "pure_callback": (1, "failed first, with KeyError: 'no such label'"),
    "io_callback": (1, "failed first, with KeyError: 'no such label'"),
    "debug.callback": (1, "failed first, with KeyError: 'no such label'"),
    "error_if": (1, "failed first, with .*a label is out of range"),
    "full buffer": (1, "failed first, with ValueError: .*more than capacity.*Device {device} has"),
    "out of memory": (1, "failed first, with .*Out of memory"),
    "killed": (137, "was ended by SIGKILL"),
    "crashed": (139, "was ended by SIGSEGV"),
    "frozen": (124, "has been silent for 6 s"),
    "endless callback": (124, "has held up a step in a callback for 6 s"),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("fault", FAULTS_IN_A_STEP)
def test_a_fault_in_a_step_is_shown_as_itself(fault, devices):
    rank = (list(FAULTS_IN_A_STEP).index(fault) + devices) % 2
    expected, message = FAULTS_IN_A_STEP[fault]
    options = [
        "-n",
        2,
        "--devices-per-process",
        devices,
        "--timeout",
        6 if "6 s" in message else 60,
    ]
    status, output = run(*options, ROOT / "benchmarks/faults/faulty_job.py", fault, rank)
    last, message = output.splitlines()[-1], message.format(device=(rank + 1) * devices - 1)
    assert status == expected and re.search(message, last) and "was donated" not in output, output
    if fault != "full buffer":  # There every rank raises, and names the device.
        assert last.startswith(f"dpjax: rank {rank} on {HOST} "), output
        assert f"\n[{1 - rank}]" not in f"\n{output}", output


def test_an_error_that_all_ranks_catch_ends_nothing(tmp_path):
    source = """
def check(x):
    if x.any(): raise KeyError("too large")
    time.sleep(6)
    return x
def loss(w, x):
    return w * jax.pure_callback(check, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
init, step = dpjax.make_train_step(loss, optax.sgd(1.0), global_batch=False)
for value in (1.0, 0.0):
    try:
        print("loss", float(step(init(0.0), np.full(1, value))[1]["loss"]))
    except Exception as error:
        print("caught", "too large" in str(error))
"""
    output = succeed("-n", 2, write(tmp_path, START + source))
    assert output.count("caught True") == 2 and output.count("loss 0.0") == 2, output


def test_an_error_that_one_rank_catches_outside_a_step_ends_nothing(tmp_path):
    source = """
if world.is_main:
    try:
        jax.jit(lambda: jax.debug.callback(lambda: 1 / 0))()
        jax.effects_barrier()
    except Exception:
        print("caught")
    time.sleep(7)
"""
    assert "caught" in succeed("-n", 2, write(tmp_path, START + source + STEP))


def test_rank_0_may_compile_after_the_others_have_ended(tmp_path):
    source = "if world.is_main: print('exported', jax.jit(lambda: time.sleep(14))())"
    assert "exported" in succeed("-n", 2, "--timeout", 3, write(tmp_path, START + source))


OWN_COLLECTIVE = """
total = jax.shard_map(lambda x: jax.lax.psum(x, "data"), mesh=world.mesh, in_specs=jax.P("data"),
                      out_specs=jax.P())
"""


@pytest.mark.parametrize("rows", [1, 10_000])  # The CPU runs a tiny program in the calling thread.
def test_a_collective_in_the_users_own_jit_that_one_rank_skips(tmp_path, rows):
    source = f"x = dpjax.shard(np.ones({rows})).data\nif world.rank: dawdle()\n"
    source += "print(jax.jit(lambda x: total(x * x))(x))"
    status, output = run("-n", 2, "--timeout", 4, write(tmp_path, START + OWN_COLLECTIVE + source))
    assert status == 124 and f"rank 1 on {HOST} has left rank 0 waiting" in output, output
    assert "in dawdle" in last_lines(output), output


ENDLESS = """
endless = lambda x: jax.lax.while_loop(lambda x: x.sum() > 0, jax.numpy.abs, x)
init, step = dpjax.make_train_step(lambda w, x: w * endless(x), optax.sgd(1.0), global_batch=False)
print(step(init(0.0), np.full(1, world.rank))[0].params)
"""


def test_a_step_that_all_have_entered_and_none_finishes(tmp_path):
    status, output = run("-n", 2, "--timeout", 4, write(tmp_path, START + ENDLESS))
    assert status == 124 and "none has finished it for 4 s" in output.splitlines()[-1], output


def test_a_rank_that_compiles_alone_is_named(tmp_path):
    source = """
if world.rank == 1:
    dpjax.make_train_step(lambda w, x: dawdle(), optax.sgd(1.0))[1].explain(state, batch)
"""
    status, output = run("-n", 2, "--timeout", 4, write(tmp_path, START + source + STEP))
    assert status == 124 and f"rank 1 on {HOST} has compiled alone" in output, output


def test_a_long_compile_that_all_share_is_only_reported(tmp_path):
    source = "jax.jit(lambda: time.sleep(14))()"
    output = succeed("-n", 2, "--timeout", 3, write(tmp_path, START + source + STEP))
    assert output.count("ranks 0, 1: still compiling after 3 s") == 1, output


def test_gloo_waits_longer_than_the_timeout(tmp_path):
    source = "import dpjax, os\ndpjax.init()\nprint(os.environ['XLA_FLAGS'])"
    output = succeed("-n", 2, "--timeout", 7200, write(tmp_path, source))
    assert output.count("--xla_cpu_collective_timeout_seconds=14400") == 2


@pytest.mark.parametrize("cause", ["loader", "step", "one pause"])
def test_a_slow_loader_is_named_and_nothing_else(tmp_path, cause):
    source = f"""
def pause(x, kind="step", seconds=0.1):
    time.sleep(seconds if kind == {cause!r} and world.rank == 1 else 0.01)
    return x
def loss(w, x):
    return w * jax.pure_callback(pause, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
init, step = dpjax.make_train_step(loss, optax.sgd(1.0), global_batch=False)
for number in range(80):
    if number == 20:
        pause(None, "one pause", 7)
    state, metrics = step(state, dpjax.shard(pause(np.ones(1), "loader")))
    float(metrics["loss"])
"""
    output = succeed("-n", 2, write(tmp_path, START + source))
    named = f"dpjax: rank 1 on {HOST} keeps the others waiting: its loader"
    assert output.count("waiting") == output.count(named) == (cause == "loader"), output
