"""Several processes on NCCL, which need only one GPU: `pytest -m gpu`.

NCCL refuses two ranks on one GPU of one host. With different NCCL_HOSTIDs it takes them for two
hosts, and connects them by sockets.
"""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from dpjax._launch.network import free_port
from tests.gpu.test_gpu import ON_GPUS, pytestmark  # noqa: F401
from tests.jobs import DPJAX, ROOT, finish, start, write
from tests.multiprocess.test_faults import (
    ENDLESS,
    FAULTS_IN_A_STEP,
    HOST,
    OWN_COLLECTIVE,
    START,
    STEP,
)

SHARED = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1",
}


def on_hosts(count, *args, timeout=120):
    """The status, and the output of all nodes, with node 0's last."""
    coordinator = f"127.0.0.1:{free_port('127.0.0.1')}"
    run = [*DPJAX, "run", "-n", 1, "--devices-per-process", 1, "--timeout", timeout]
    run += ["--nodes", count, "--coordinator", coordinator]
    nodes = [
        start(*run, "--node-rank", i, *args, cwd=ROOT, NCCL_HOSTID=f"host{i}", **ON_GPUS, **SHARED)
        for i in reversed(range(count))
    ]
    with ThreadPoolExecutor(count) as readers:  # A node whose output nobody reads would block.
        statuses, outputs = zip(*readers.map(finish, nodes, [600] * count), strict=True)
    assert len(set(statuses)) == 1, "".join(outputs)
    return statuses[0], "".join(outputs)


def test_the_doctor_finds_every_collective_right():
    status, output = on_hosts(2, "-m", "dpjax", "doctor")
    assert status == 0 and "collectives by NCCL" in output, output


@pytest.mark.parametrize(
    "name",
    [
        *("step", "options", "schedule", "sharded", "sparse", "compression", "global_batch"),
        *("all_reduce", "ragged", "evaluate", "checkpoints"),
    ],
)
def test_the_one_device_result(name):
    (tests,) = (x for x in ROOT.glob(f"tests/*/test_{name}.py") if x.parent.name != "released")
    status, output = on_hosts(4, "tests/scripts/in_job.py", tests)
    assert status == 0 and len(re.findall(r"\d+ passed", output)) == 4, output


@pytest.mark.parametrize("fault", FAULTS_IN_A_STEP)
def test_a_fault_in_a_step_is_shown_as_itself(fault):
    rank = list(FAULTS_IN_A_STEP).index(fault) % 2
    expected, message = FAULTS_IN_A_STEP[fault]
    message = message.format(device=rank).replace("6 s", "20 s")
    status, output = on_hosts(2, "benchmarks/faults/faulty_job.py", fault, rank, timeout=20)
    last = output.splitlines()[-1]
    assert status == expected and re.search(message, last) and "was donated" not in output, output
    assert fault == "full buffer" or f"rank {rank} on {HOST} " in last, output


PRODUCT = "jax.jit(lambda x: x @ x)(np.ones((512, 512), jax.numpy.bfloat16))"
COMPILES_ALONE = """
wide = dpjax.shard(np.ones((512, 512), jax.numpy.bfloat16))
if world.rank: jax.jit(lambda x: x.T @ x).lower(wide.data).compile()
"""
HANGS = {
    "none finishes": (ENDLESS, "none has finished it for 20 s"),
    "one skips a step": (f"if world.rank: dawdle(){STEP}", f"rank 1 on {HOST} did not enter"),
    "one skips a jit": (
        OWN_COLLECTIVE + "if world.rank: dawdle()\nprint(jax.jit(total)(batch.data))",
        f"rank 1 on {HOST} has left rank 0 waiting",
    ),
    "one compiles alone": (COMPILES_ALONE + STEP, f"rank 1 on {HOST} has compiled alone"),
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_hang_ends(tmp_path, hang):
    source, message = HANGS[hang]
    status, output = on_hosts(2, write(tmp_path, START + source), timeout=20)
    assert status == 124 and message in output.splitlines()[-1], output


def test_one_rank_may_explain_a_step_and_compile_for_its_own_gpu(tmp_path):
    source = f"""
init, wide = dpjax.make_train_step(lambda w, x: (x @ w @ w).mean(1), optax.sgd(1.0))
arguments = init(np.eye(512, dtype=jax.numpy.bfloat16)), dpjax.shard(np.ones((512, 512)))
if world.is_main:
    print(wide.explain(*arguments), {PRODUCT}[0, 0])
jax.block_until_ready(wide(*arguments))
"""
    status, output = on_hosts(2, write(tmp_path, START + source), timeout=60)
    assert status == 0 and "all-reduce" in output, output
