import json
import os
import re
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.jobs import (
    DPJAX,
    ROOT,
    alive,
    environment,
    eventually,
    finish,
    read_until,
    run,
    start,
    succeed,
    write,
)

JOINED = "import dpjax, os, sys, time\nworld = dpjax.init()\n"


def test_import_starts_nothing():
    code = """if True:
        import sys, dpjax, dpjax._cli, os
        assert "jax" not in sys.modules
        import jax
        before = dict(jax.config.values), dict(os.environ)
        from dpjax import *
        assert all(jax.config.values[k] == v for k, v in before[0].items())
        assert before[1] == dict(os.environ) and not dpjax._runtime.compat.backends_started()
    """
    assert finish(start(sys.executable, "-c", code)) == (0, "")


def test_arguments_output_and_settings(tmp_path):
    write(tmp_path, "", "neighbour.py")
    source = """
        import json, os, sys, neighbour
        settings = [os.environ["MALLOC_ARENA_MAX"], os.environ["MALLOC_MMAP_MAX_"]]
        cores = [*os.sched_getaffinity(0)]
        print(json.dumps([sys.argv[1:], settings, os.sched_getscheduler(0), cores]))
        sys.stderr.write("no newline")
    """
    args = ["-n", "5", "a b; $x", "--", "--help"]
    output = succeed("-n", 2, write(tmp_path, source, "my script.py"), *args, MALLOC_ARENA_MAX="3")
    assert "[0] no newline\n" in output and "[1] no newline\n" in output
    first, second = (json.loads(line) for line in re.findall(r"\[\d\] (\[.*)", output))
    assert first[:3] == [args, ["3", "0"], os.SCHED_BATCH]
    assert len(os.sched_getaffinity(0)) < 2 or not {*first[3]} & {*second[3]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.drill
def test_no_process_outlives_the_launcher(tmp_path, number):
    source = """
        import signal, subprocess, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        subprocess.Popen(["sleep", "300"])
        print("ready")
        time.sleep(300)
    """
    launcher = start(*DPJAX, "run", "-n", 2, write(tmp_path, source))
    read_until(launcher, "ready", 2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(number)
    assert finish(launcher)[0] in (128 + number, -signal.SIGKILL) and len(family) >= 4
    eventually(lambda: not any(map(alive, family)))


@pytest.mark.drill
def test_two_jobs_at_once_keep_to_themselves_on_loopback(tmp_path):
    source = """
        import dpjax, os, psutil, sys
        world = dpjax.init()
        print(dpjax.host.all_gather_object(sys.argv[1]), world.device_count)
        sockets = psutil.Process().net_connections()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}, sockets
        assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"
    """
    script = write(tmp_path, source)
    command = [*DPJAX, "run", "-n", 2, "--devices-per-process", 3, script]
    jobs = {name: start(*command, name, http_proxy="http://127.0.0.1:9") for name in "ab"}
    for name, job in jobs.items():
        status, output = finish(job)
        assert status == 0, output
        assert sorted(output.splitlines()) == [f"[{r}] {[name, name]} 6" for r in (0, 1)]


@pytest.mark.drill
def test_call_sites_and_the_compilation_cache_do_not_matter(tmp_path):
    source = """
        import dpjax, numpy as np, optax
        world = dpjax.init()
        init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
        if world.rank == 0:
            print(dpjax.host.all_gather_object("a"), step(init(0.0), np.ones(1))[0].params)
        else:
            print(dpjax.host.all_gather_object("b"), step(init(0.0), np.zeros(1))[0].params)
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for _ in range(2):
        assert succeed("-n", 2, write(tmp_path, source), **cache).count("['a', 'b'] -0.5") == 2


@pytest.mark.drill
def test_processes_with_different_numbers_of_cores(tmp_path):
    source = """
        import dpjax, numpy as np, optax, os, sys
        from dpjax._launch.job import claim_job
        os.environ["PJRT_NPROC"] = sys.argv[1 + claim_job().rank]
        init, step = dpjax.make_train_step(lambda w, x: w * x[:, None], optax.sgd(2**20))
        print("moved", step(init(np.zeros(2**20)), np.ones(1))[0].params.mean())
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for cores in ([1, 4], [4, 4]):
        assert succeed("-n", 2, write(tmp_path, source), *cores, **cache).count("moved -1.0") == 2


@pytest.mark.drill
@pytest.mark.parametrize("call", ["dpjax.value_and_grad(loss)(w, batch)", "step(state(w), batch)"])
def test_parameters_that_differ_inside_the_users_jit_end_the_job(tmp_path, call):
    source = f"""
        import dataclasses, dpjax, jax, numpy as np, optax
        loss = lambda w, x: (w * x).sum(1)
        init, step = dpjax.make_train_step(loss, optax.sgd(1))
        state = lambda w: dataclasses.replace(init(np.ones(3)), params=w)
        own, batch = jax.jit(lambda w, batch: {call}), dpjax.shard(np.ones((2, 3)))
        for seed in (0, dpjax.init().rank):
            jax.block_until_ready(own(np.random.default_rng(seed).normal(size=3), batch))
            print("stepped")
    """
    status, output = run("-n", 2, write(tmp_path, source))
    assert status == 1 and "differ between processes" in output, output
    assert output.count("] stepped") == 2


@pytest.mark.drill
def test_a_workers_children_are_not_ranks(tmp_path):
    child = "import dpjax; print('child', dpjax.init().size)"
    source = f"{JOINED}import subprocess\nsubprocess.run([sys.executable, '-c', {child!r}])"
    assert succeed("-n", 2, write(tmp_path, source)).count("child 1") == 2


@pytest.mark.drill
def test_computing_before_init_is_explained(tmp_path):
    status, output = run("-n", 2, write(tmp_path, "import jax\njax.random.key(0)\n" + JOINED))
    assert status == 1 and "Call dpjax.init() first" in output


@pytest.mark.drill
def test_a_users_own_jax_distributed_is_adopted(tmp_path):
    source = """
        import dpjax, jax, sys
        from dpjax._launch.job import claim_job
        job = claim_job()
        jax.distributed.initialize(
            job.coordinator, 2, 1 - job.rank, None, "deactivate",
            coordinator_bind_address=job.coordinator,
        )
        print(dpjax.host.all_gather_object(job.rank))
    """
    assert succeed("-n", 2, write(tmp_path, source)).count("[1, 0]") == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["-n", "0", "x.py"], "at least 1"),
        (["nope.py"], "no file 'nope.py'"),
        (["--nodes", 2, __file__], "needs --node-rank"),
        (["--nodes", "3:2", __file__], "not MIN:MAX"),
        (["--nodes", "2:", __file__], "not a whole number"),
        (["--nodes", "1:2", "--node-rank", 2, "--coordinator", "a:1", __file__], "not below"),
        (["--nodes", 10**9, __file__], "above the limit"),
        (["-n", 10**6, __file__], "above the limit"),
        (["-n", 2, "--devices-per-process", 4096, __file__], "sockets for Gloo"),
        (["--timeout", "0", __file__], "number of seconds"),
        (["--coordinator", "host", __file__], "not HOST:PORT"),
        (["--coordinator", "::1", __file__], "needs brackets and a port"),
        (["--coordinator", "[::1]", __file__], "needs brackets and a port"),
    ],
)
def test_bad_command_lines(args, message):
    status, output = run(*args)
    assert status == 2 and message in output


@pytest.mark.drill
def test_the_mnist_example_learns_as_on_one_device_and_resumes(tmp_path):
    command = ["examples/mnist.py", "--checkpoint-dir", tmp_path, "--epochs"]
    two = succeed("-n", 2, *command, 1, cwd=ROOT, XLA_FLAGS="")
    one = succeed("examples/mnist.py", "--epochs", 1, cwd=ROOT, XLA_FLAGS="")
    losses = [float(re.findall(r"epoch 1: loss ([\d.]+)", text)[0]) for text in (two, one)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-2)  # Adam amplifies rounding.
    output = succeed(*command, 2, cwd=ROOT, XLA_FLAGS="")
    assert "epoch 1" not in output and float(re.findall(r"accuracy ([\d.]+)%", output)[0]) > 90


@pytest.mark.drill
def test_doctor():
    output = succeed("-n", 2, "-m", "dpjax", "doctor", http_proxy="http://127.0.0.1:9")
    assert output.count(": ok") == 16 and "Gloo" in output and "GB/s" in output
    assert "http_proxy is set" in output
    status, output = finish(start(*DPJAX, "doctor", NCCL_SOCKET_IFNAME="nowhere7"))
    assert status == 1 and "nowhere7 is no interface" in output and output.count(": ok") == 16


@pytest.mark.drill
def test_a_job_ends_when_the_reader_of_its_output_has(tmp_path):
    script = write(tmp_path, "import time\nwhile True: print('line'); time.sleep(0.01)")
    pipeline = 'set -o pipefail; "$@" | head -n 1'
    status, output = finish(start("bash", "-c", pipeline, "-", *DPJAX, "run", script), timeout=30)
    assert status == 128 + signal.SIGPIPE and "Traceback" not in output, output


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_job_runs_with_its_streams_closed(tmp_path, closed):
    source = "import os; os.write(1, b'out\\n'); os.write(2, b'err\\n'); open('ran', 'w')"
    command = ["sh", "-c", f'"$@" {closed}', "-", *DPJAX, "run", write(tmp_path, source)]
    status, output = finish(start(*command, cwd=tmp_path))
    assert status == 0 and (tmp_path / "ran").exists() and "Traceback" not in output, output


def on_a_terminal(command, dialogue):
    """Types each answer once its prompt has appeared. Returns the status and the screen."""
    ours, theirs = os.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command = ["setsid", "--ctty", "--wait", *map(str, command)]
    process, screen = subprocess.Popen(command, env=environment(), **streams), b""
    os.close(theirs)
    try:
        for prompt, answer in [*dialogue, (None, b"")]:
            seen = len(screen)
            while prompt is None or prompt not in screen[seen:]:
                assert select.select([ours], [], [], 60)[0], screen
                try:
                    screen += os.read(ours, 4096)
                except OSError:  # The terminal has closed.
                    return process.wait(), screen.decode()
            time.sleep(answer if isinstance(answer, int) else 0)
            os.write(ours, b"c\n" if isinstance(answer, int) else answer)
    finally:
        process.kill()
        os.close(ours)


@pytest.mark.parametrize("processes", [1, 2])
def test_breakpoint_gives_rank_0_a_debugger(tmp_path, processes):
    script = write(tmp_path, "answer = 6\nbreakpoint()\nprint('went on with', answer)")
    dialogue = [(b"(Pdb) ", b"p answer * 7\n"), (b"(Pdb) ", b"answer = 1\n"), (b"(Pdb) ", b"c\n")]
    status, screen = on_a_terminal([*DPJAX, "run", "-n", processes, script], dialogue)
    assert status == 0 and "[0] 42" in screen and "[0] went on with 1" in screen, screen
    assert ("rank 1 skips the breakpoint()" in screen) == (processes == 2), screen


@pytest.mark.drill
def test_time_in_the_debugger_is_no_stall(tmp_path):
    script = write(tmp_path, f"{JOINED}breakpoint()\ndpjax.host.barrier()")
    command = [*DPJAX, "run", "-n", 2, "--timeout", 3, script]
    status, screen = on_a_terminal(command, [(b"(Pdb) ", 7)])
    assert status == 0, screen


def test_breakpoint_without_a_terminal_says_how(tmp_path):
    script = write(tmp_path, "for _ in range(3): breakpoint()\nprint('went on')")
    command = ["sh", "-c", '"$@" </dev/null', "-", *DPJAX, "run", script]
    status, output = finish(start(*command))
    assert status == 0 and output.count("on a terminal") == 1 and "went on" in output, output
