"""The same script under every launcher, and on two hosts."""

import queue
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.hosts import ADDRESSES, two_hosts
from dpjax._launch.network import free_port
from dpjax._launch.nodes.client import Link
from dpjax._launch.nodes.cluster import Cluster
from dpjax._runtime.compat import has_mutual_tls
from tests.jobs import DPJAX, ROOT, finish, read_until, run, start, write

pytestmark = pytest.mark.drill

system = pytest.mark.system
SCRIPT = """
    import dpjax, numpy as np, optax, os, sys
    world = dpjax.init()
    if world.rank == 1 and os.path.exists("fail"):
        os.remove("fail")
        raise KeyError("boom")
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1.0))
    state, _ = step(init(0.0), np.full(1 + world.rank, 3.0 * world.rank))
    tags = dpjax.host.all_gather_object(os.environ.get("TAG", ""))
    os.write(1, f"result {state.params} of {world.size} {''.join(tags)}\\n".encode())
"""


def need(*programs, root=False):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    if root and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs root, for namespaces")


def check_launcher(tmp_path, *command):
    write(tmp_path, SCRIPT)
    status, output = finish(start(*command, cwd=tmp_path))
    assert status == 0 and output.count("result -2.0 of 2") == 2, output
    (tmp_path / "fail").touch()
    status, output = finish(start(*command, cwd=tmp_path))
    assert status != 0 and "failed first, with KeyError: 'boom'" in output, output
    assert "dpjax: rank 1 on" in output and "dpjax: rank 0 on" not in output, output


@system
def test_open_mpi(tmp_path):
    need("mpirun")
    options = ["--allow-run-as-root", "--oversubscribe", "-n", 2]
    check_launcher(tmp_path, "mpirun", *options, sys.executable, "script.py")


@system
def test_mpich(tmp_path):
    need("mpiexec.hydra")
    check_launcher(tmp_path, "mpiexec.hydra", "-n", 2, sys.executable, "script.py")


@pytest.mark.parametrize(
    "variables",
    [
        "RANK={rank} WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT={port}",
        "JAX_PROCESS_ID={rank} JAX_NUM_PROCESSES=2 JAX_COORDINATOR_ADDRESS=127.0.0.1:{port}",
        "JOB_COMPLETION_INDEX={rank} WORLD_SIZE=2 DPJAX_COORDINATOR=127.0.0.1:{port}",
    ],
)
@pytest.mark.parametrize("launcher", [[sys.executable], [*DPJAX, "run"]], ids=["python", "run"])
def test_pods_make_one_job(tmp_path, variables, launcher):
    shown = "    import os; print('rank', os.environ['RANK'], 'of', os.environ['WORLD_SIZE'])"
    script, port = write(tmp_path, SCRIPT + shown), free_port("127.0.0.1")
    envs = [variables.format(rank=rank, port=port).split() for rank in (0, 1)]
    pods = [start("env", *env, *launcher, script) for env in envs]
    for rank, (status, output) in enumerate(map(finish, pods)):
        assert status == 0 and "result -2.0 of 2" in output and f"rank {rank} of 2" in output, (
            output
        )


@system
def test_slurm_requeues_four_preempted_tasks(tmp_path):
    need("slurmd", "slurmctld", "ip", root=True)
    drill = [sys.executable, "-m", "benchmarks.faults.slurm", "--quick", "--out", tmp_path]
    _, output = finish(start(*drill, cwd=ROOT))
    assert "| saved, status 75, requeued | 2 |" in output, output


@system
def test_torchrun(tmp_path):
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    options = ["--master-port", free_port("127.0.0.1"), "--nproc-per-node", 2]
    check_launcher(tmp_path, *torchrun, *options, "script.py")


WITH_A_CHILD = """
    import dpjax, optax, pathlib, subprocess
    loader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1))
    with dpjax.Checkpoints("run") as checkpoints:
        state = checkpoints.restore(init(0.0))
        while loader.poll() is None:
            state, _ = step(state, [1.0])
            pathlib.Path("running").touch()
"""


@system
def test_slurm(tmp_path):
    need("slurmd", "slurmctld", "ip", root=True)
    (tmp_path / "slurm").mkdir()
    # The shipped file, less the GPUs that this node lacks.
    lines = (ROOT / "examples/train.sbatch").read_text().splitlines(keepends=True)
    write(
        tmp_path,
        "".join(line for line in lines if not re.search("--(gpus|cpus)", line)),
        "train.sbatch",
    )
    write(tmp_path, SCRIPT)
    write(tmp_path, WITH_A_CHILD, "endless.py")
    script = f"""
        export PATH={Path(sys.executable).parent}:$PATH
        sbatch --wait -N 1 --ntasks-per-node=2 -o job.out train.sbatch script.py; cat job.out
        job=$(sbatch --parsable -N 1 --ntasks-per-node=2 -o long.out train.sbatch endless.py)
        until [ -e running ]; do sleep 0.2; done
        scancel --batch --signal=TERM "$job"  # As --signal=B:TERM does, near the time limit.
        until scontrol show job "$job" | grep -q Restarts=1; do sleep 0.2; done
        scancel "$job"; cat long.out
        salloc -n 2 python script.py
        srun -n 2 python -m dpjax run script.py
        srun --mpi=pmi2 -n 2 python script.py
        touch fail; srun -n 2 python script.py; echo status $?
    """
    slurm = ["sh", ROOT / "benchmarks/harness/with_slurm.sh", tmp_path / "slurm"]
    _, output = finish(start(*slurm, "sh", "-c", script, cwd=tmp_path))
    assert output.count("result -2.0 of 2") == 6 and output.count("result 0.0 of 1") == 1, output
    assert "rank 1 on localhost failed first" in output and "status 1" in output, output
    assert "SIGTERM: saved step" in output, output


def node(rank, coordinator, *command, prefix=(), **options):
    nodes = ["--nodes", 2, "--node-rank", rank, "--coordinator", coordinator]
    return start(*prefix, *DPJAX, "run", *nodes, *command, **options)


@system
def test_two_hosts_whose_names_do_not_help_restart_together(tmp_path):
    need("ip", root=True)
    folders = [tmp_path / "here", tmp_path / "else where"]
    for folder in folders:
        folder.mkdir()
        write(folder, SCRIPT)
    (folders[1] / "fail").touch()
    with two_hosts(("localhost", "unresolvable")) as hosts:
        jobs = [
            node(
                i,
                f"{ADDRESSES[0]}:29400",
                "--max-restarts",
                1,
                f / "script.py",
                prefix=hosts[i],
                cwd=f,
            )
            for i, f in enumerate(folders)
        ]
        for status, output in map(finish, jobs):
            assert status == 0 and "result -2.0 of 2" in output, output
            assert "rank 1 on unresolvable failed first" in output and "restart 1" in output


@system
def test_two_hosts_overlap_and_compress_to_the_one_device_result():
    need("ip", root=True)
    tests = ["tests/scripts/in_job.py", "tests/step/test_options.py", "-k", "sparse and not fp16"]
    with two_hosts(megabits=100) as hosts:
        jobs = [node(i, f"{ADDRESSES[0]}:29400", *tests, prefix=hosts[i], cwd=ROOT) for i in (0, 1)]
        for status, output in map(finish, jobs):
            assert status == 0 and "3 passed" in output, output


def test_processes_with_unequal_devices_are_told_that_they_cannot_save(tmp_path):
    source = SCRIPT + "    dpjax.Checkpoints('run').save(state)"
    script, address = write(tmp_path, source), f"127.0.0.1:{free_port('127.0.0.1')}"
    jobs = [node(i, address, "--devices-per-process", i + 1, script, cwd=tmp_path) for i in (0, 1)]
    (status, output), _ = map(finish, jobs)
    assert status == 1 and "same --devices-per-process" in output.splitlines()[-1], output
    assert "UserWarning: this job cannot save" in output, output


def test_a_lost_launcher_ends_the_other_node(tmp_path):
    script = write(tmp_path, "import time; print('ready'); time.sleep(300)")
    for lost in (0, 1):
        address = f"127.0.0.1:{free_port('127.0.0.1')}"
        jobs = [node(rank, address, script) for rank in (0, 1)]
        read_until(jobs[lost], "ready")
        jobs[lost].kill()
        finish(jobs[lost])
        status, output = finish(jobs[1 - lost])
        assert status == 1 and f"launcher of node {lost}" in output


@pytest.mark.parametrize("identical", [False, True])
def test_two_jobs_with_one_coordinator_never_mix(tmp_path, identical):
    script, address = write(tmp_path, SCRIPT), f"127.0.0.1:{free_port('127.0.0.1')}"
    jobs = [
        (tag, node(rank, address, "--timeout", 10, script, *[tag][identical:], TAG=tag))
        for rank, tag in [(0, "a"), (1, "b"), (0, "b"), (1, "a")]
    ]
    results = [(tag, *finish(job)) for tag, job in jobs]
    for tag, status, output in results:
        assert f"of 2 {tag}{tag}" in output if status == 0 else "dpjax: " in output, output
    assert sum("its own port" in output for _, _, output in results) >= 2


def test_a_twin_that_greets_the_rendezvous_server_first_ends_node_0():
    cluster = Cluster(2, 0, "127.0.0.1", free_port("127.0.0.1"), "job", 0, 10)
    Link(cluster, 1, (messages := queue.Queue()).put)
    with pytest.raises(RuntimeError, match="its own port"):
        Link(cluster, 1, print)
    assert "two launchers claim to be node 0" in str(messages.get(timeout=20))


def test_a_rendezvous_server_that_fails_says_so():
    link = Link(Cluster(1, 0, "127.0.0.1", 0, "job", 0, 10), 1, (messages := queue.Queue()).put)
    assert messages.get(timeout=20)["kind"] == "start"
    link.send("result")
    assert "launcher failed: KeyError" in str(messages.get(timeout=20))


def test_processes_of_two_jobs_refuse_each_other(tmp_path):
    shared = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost"}
    shared["DPJAX_COORDINATOR"] = f"127.0.0.1:{free_port('127.0.0.1')}"
    script = write(tmp_path, SCRIPT)

    def task(rank, job):
        return start(sys.executable, script, **shared, SLURM_PROCID=rank, SLURM_JOB_ID=job)

    first = task("0", "1")
    for rank, text in [("1", "two jobs have met"), ("0", "its own port")]:
        status, output = finish(task(rank, "2"))
        assert status == 1 and text in output and "result" not in output, output
    for status, output in map(finish, [task("1", "1"), first]):
        assert status == 0 and "result -2.0 of 2" in output, output


@system
def test_certificates_of_the_users_own(tmp_path):
    need("openssl")
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=job -addext"
    command = ["openssl", *request.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    files = {"CERT": "cert", "KEY": "key", "CA": "cert"}
    env = {f"JAX_MTLS_{kind}_FILE": str(tmp_path / name) for kind, name in files.items()}
    env["JAX_DISTRIBUTED_VERIFY_SECURE_CREDENTIALS"] = "1"  # JAX refuses to run without TLS.
    _, output = run("-n", 2, write(tmp_path, SCRIPT), **env)
    assert ("result -2.0 of 2" if has_mutual_tls() else "has no mutual TLS") in output, output
