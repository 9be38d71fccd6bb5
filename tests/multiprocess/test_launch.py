import importlib.metadata
import json
import os
import re
import signal
import sys

import psutil
import pytest

from dpjax._launch import resources
from tests.jobs import (
    DPJAX,
    ROOT,
    alive,
    eventually,
    finish,
    read_until,
    run,
    start,
    succeed,
    write,
)

JOINED = "import dpjax, os, sys, time\nworld = dpjax.init()\n"


@pytest.mark.slow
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
@pytest.mark.newest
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


@pytest.mark.slow
def test_two_jobs_at_once_keep_to_themselves_on_loopback(tmp_path):
    source = """
        import dpjax, psutil, sys
        world = dpjax.init()
        print(dpjax.host.all_gather_object(sys.argv[1]), world.device_count)
        sockets = psutil.Process().net_connections()
        assert {s.laddr.ip.removeprefix("::ffff:") for s in sockets} == {"127.0.0.1"}, sockets
    """
    script = write(tmp_path, source)
    command = [*DPJAX, "run", "-n", 2, "--devices-per-process", 3, script]
    jobs = {name: start(*command, name, http_proxy="http://127.0.0.1:9") for name in "ab"}
    for name, job in jobs.items():
        status, output = finish(job)
        assert status == 0, output
        assert sorted(output.splitlines()) == [f"[{r}] {[name, name]} 6" for r in (0, 1)]


@pytest.mark.slow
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


@pytest.mark.slow
def test_processes_with_different_numbers_of_cores(tmp_path):
    source = """
        import dpjax, numpy as np, optax, os, sys
        from dpjax._launch.job import claim_job
        os.environ["PJRT_NPROC"] = sys.argv[1 + claim_job().rank]
        init, step = dpjax.make_train_step(lambda w, x: (w * x[0])[None], optax.sgd(2**20))
        print("moved", step(init(np.zeros(2**20)), np.ones(1))[0].params.mean())
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for cores in ([1, 4], [4, 4]):
        assert succeed("-n", 2, write(tmp_path, source), *cores, **cache).count("moved -1.0") == 2


@pytest.mark.slow
def test_a_workers_children_are_not_ranks(tmp_path):
    child = "import dpjax; print('child', dpjax.init().size)"
    source = f"{JOINED}import subprocess\nsubprocess.run([sys.executable, '-c', {child!r}])"
    assert succeed("-n", 2, write(tmp_path, source)).count("child 1") == 2


def test_computing_before_init_is_explained(tmp_path):
    status, output = run("-n", 2, write(tmp_path, "import jax\njax.random.key(0)\n" + JOINED))
    assert status == 1 and "Call dpjax.init() first" in output


@pytest.mark.slow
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
        (["--timeout", "0", __file__], "number of seconds"),
        (["--coordinator", "host", __file__], "not HOST:PORT"),
    ],
)
def test_bad_command_lines(args, message):
    status, output = run(*args)
    assert status == 2 and message in output


@pytest.fixture
def four_gpus(tmp_path, monkeypatch, request):
    resources.installed_gpus.cache_clear()
    request.addfinalizer(resources.installed_gpus.cache_clear)
    listing = "".join(f"echo 'GPU {i}: H100'\n" for i in range(4))
    write(tmp_path, f"#!/bin/sh\n{listing}", "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plugin = importlib.metadata.EntryPoint("xla_cuda12", "", "jax_plugins")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])


def test_gpus_are_shared_out_without_cpu_settings(four_gpus, monkeypatch):
    def ids(*args):
        shares = resources.share_out(*args)
        assert all(len(s.environment) == 1 and not s.cores and not s.batch_policy for s in shares)
        return [share.environment["JAX_LOCAL_DEVICE_IDS"] for share in shares]

    assert ids(None, None) == ["0", "1", "2", "3"]
    assert ids(2, None) == ids(None, 2) == ["0,1", "2,3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert ids(None, None) == ["0", "1"]
    with pytest.raises(ValueError, match="need 3 GPUs.*JAX_PLATFORMS=cpu"):
        ids(3, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resources.usable_gpus(os.environ) == 0


@pytest.mark.newest
def test_the_mnist_example_learns_and_resumes(tmp_path):
    command = ["examples/mnist.py", "--checkpoint-dir", tmp_path, "--epochs"]
    assert "epoch 1" in succeed("-n", 2, *command, 1, cwd=ROOT, XLA_FLAGS="")
    output = succeed(*command, 2, cwd=ROOT, XLA_FLAGS="")
    assert "epoch 1" not in output and float(re.findall(r"accuracy ([\d.]+)%", output)[0]) > 90


@pytest.mark.newest
def test_doctor():
    output = succeed("-n", 2, "-m", "dpjax", "doctor", http_proxy="http://127.0.0.1:9")
    assert output.count(": ok") == 12 and "Gloo" in output and "GB/s" in output
    assert "http_proxy is set" in output
    status, output = finish(start(*DPJAX, "doctor", NCCL_SOCKET_IFNAME="nowhere7"))
    assert status == 1 and "nowhere7 is no interface" in output and output.count(": ok") == 12


def test_doctor_notices_a_gpu_without_cuda(four_gpus, monkeypatch):
    from dpjax._doctor import traps

    assert not list(traps({}))
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    assert [fault for fault, text in traps({}) if "CPU-only" in text] == [True]


def test_other_launchers_processes_share_the_gpus_that_they_see(four_gpus):
    from dpjax._runtime.rendezvous import Entry, own_gpus

    def shares(views, env):
        entries = [Entry("", {}, (), view) for view in views]
        return [own_gpus(entries, rank, env) for rank in range(len(views))]

    assert shares("ab", {}) == [[0, 1, 2, 3]] * 2  # One task for each node uses them all.
    assert shares("abab", {}) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert shares("aa", {"CUDA_VISIBLE_DEVICES": "3,1"}) == [[0], [1]]
    with pytest.raises(RuntimeError, match="2 processes .* share 1 GPUs"):
        shares("aa", {"CUDA_VISIBLE_DEVICES": "3"})
