"""`dpjax run --nodes MIN:MAX`."""

import contextlib
import signal
import time

import psutil
import pytest

from benchmarks.faults import elastic
from dpjax._launch.network import free_port
from tests.jobs import DPJAX, alive, eventually, finish, read_until, start, write
from tests.system.test_clusters import need

pytestmark = pytest.mark.drill

# Without JAX, so that it starts at once. It acts as a script with open checkpoints does.
SCRIPT = """
    import os, pathlib, signal, sys, time
    from dpjax._launch.job import claim_job, own_note
    job = claim_job()
    stop = pathlib.Path(job.identity)
    signal.signal(signal.SIGTERM, lambda *_: stop.touch())
    print("rank", job.rank, "of", job.size)
    while not os.path.exists("end"):
        own_note("catching").write_text("" if os.path.exists("closed") else "yes")
        if stop.exists():
            sys.exit(75)
        if job.rank == 1 and os.path.exists("fail"):
            sys.exit(3)
        time.sleep(0.1)
"""


@pytest.fixture
def node(tmp_path):
    script, address = write(tmp_path, SCRIPT), f"127.0.0.1:{free_port('127.0.0.1')}"
    started = []

    def launch(rank, nodes="2:3", *options):
        place = ["--nodes", nodes, "--node-rank", rank, "--coordinator", address]
        started.append(start(*DPJAX, "run", *place, *options, script, cwd=tmp_path))
        return started[-1]

    yield launch
    for launcher in started:
        launcher.kill()
        launcher.communicate()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_job_shrinks_and_grows_without_using_a_restart(tmp_path, node, number):
    nodes = [node(rank) for rank in range(3)]
    read_until(nodes[2], "rank 2 of 3")
    nodes[1].send_signal(number)
    assert "node 1 on" in read_until(nodes[2], "rank 1 of 2")
    assert (
        finish(nodes[1])[0] == {signal.SIGKILL: -9, signal.SIGTERM: 75, signal.SIGINT: 130}[number]
    )
    nodes[1] = node(1)
    assert "growing" in read_until(nodes[2], "rank 2 of 3")
    (tmp_path / "end").touch()
    assert [finish(own)[0] for own in nodes] == [0, 0, 0]


def test_a_frozen_node_is_dropped_and_comes_back_by_itself(tmp_path, node):
    nodes = [node(rank, "1:2") for rank in range(2)]
    read_until(nodes[1], "rank 1 of 2")
    family = psutil.Process(nodes[1].pid).children()
    nodes[1].send_signal(signal.SIGSTOP)
    read_until(nodes[0], "rank 0 of 1")
    nodes[1].send_signal(signal.SIGCONT)
    read_until(nodes[1], "rank 1 of 2")
    eventually(lambda: not any(map(alive, family)))
    (tmp_path / "end").touch()
    assert [finish(own)[0] for own in nodes] == [0, 0]


def test_a_node_that_restarts_before_it_is_missed_takes_its_own_place(tmp_path, node):
    nodes = [node(rank, "1:2") for rank in range(2)]
    read_until(nodes[1], "rank 1 of 2")
    nodes[1].send_signal(signal.SIGSTOP)
    read_until(again := node(1, "1:2"), "rank 1 of 2")
    (tmp_path / "end").touch()
    assert [finish(own)[0] for own in (nodes[0], again)] == [0, 0]


def test_two_launchers_with_one_number_are_refused(node):
    nodes = [node(rank, "1:2") for rank in range(2)]
    read_until(nodes[1], "rank 1 of 2")
    status, output = finish(node(1, "1:2"))
    assert status == 1 and "two launchers claim to be node 1" in output


def test_a_job_grows_only_when_it_can_save(tmp_path, node):
    (tmp_path / "closed").touch()
    read_until(first := node(0, "1:2", "--timeout", 1), "rank 0 of 1")
    second = node(1, "1:2")
    time.sleep(3)
    (tmp_path / "end").touch()
    for status, output in map(finish, (first, second)):
        assert status == 0 and "a node is waiting" in output and "] rank" not in output, output


def test_a_node_with_other_devices_is_refused_alone(tmp_path, node):
    read_until(first := node(0, "1:2", "--timeout", 1), "rank 0 of 1")
    status, output = finish(node(1, "1:2", "--devices-per-process", 2))
    assert status == 1 and "have 2 devices each, and node 0's 1" in output, output
    (tmp_path / "end").touch()
    assert finish(first) == (0, "")


def test_sigterm_below_the_minimum_is_a_preemption(node):
    nodes = [node(rank, "2:2") for rank in range(2)]
    read_until(nodes[1], "rank 1 of 2")
    nodes[1].kill()
    assert "for node 1, as the job needs 2" in read_until(nodes[0], "waiting up to")
    time.sleep(1)
    nodes[0].terminate()
    assert finish(nodes[0])[0] == 75


def test_a_node_that_comes_after_the_last_step_repeats_nothing(tmp_path, node):
    source = """
        import dpjax, grain, time
        from dpjax._runtime.preemption import preemption
        loader = grain.MapDataset.range(4).batch(2).to_iter_dataset()
        with dpjax.Checkpoints("run", data=dpjax.shard_batches(loader)):
            print("trained")
            while not preemption.requested:
                time.sleep(0.1)
        print("evaluated")
    """
    write(tmp_path, source)
    first = node(0, "1:2")
    assert "will fail when its size changes" in read_until(first, "trained")
    second = node(1, "1:2")
    status, output = finish(first)
    assert status == 0 and "evaluated" in output and "trained" not in output, output
    assert finish(second)[0] == 0


def test_below_the_minimum_the_missing_nodes_are_named(node):
    nodes = [node(rank, "2:3", "--timeout", 1) for rank in range(3)]
    read_until(nodes[0], "of 3")
    nodes[1].kill()
    nodes[2].kill()
    status, output = finish(nodes[0])
    assert status == 1 and "nodes 1, 2 did not join within 10 s" in output.splitlines()[-1], output


def test_failures_of_the_script_still_use_restarts(tmp_path, node):
    (tmp_path / "fail").touch()
    for status, output in map(finish, [node(r, "1:2", "--max-restarts", 1) for r in range(2)]):
        assert status == 3 and output.count("restart 1 of 1") == 1, output


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGTERM, 75), (signal.SIGKILL, 1)])
def test_the_job_ends_with_node_0(node, number, expected):
    nodes = [node(rank, "1:2") for rank in range(2)]
    for own in nodes:
        read_until(own, "] rank")
    nodes[0].send_signal(number)
    assert finish(nodes[1], timeout=20)[0] == expected


def test_training_survives_a_lost_node_with_the_one_device_result(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    options = "--nodes", "1:2", "--coordinator", f"127.0.0.1:{free_port('127.0.0.1')}"
    with contextlib.closing(elastic.Drill(tmp_path, [[], []], lambda *_: None, *options)) as job:
        job.start(0)
        job.start(1)
        job.await_training()
        time.sleep(2)
        job.lose(1, "killed")
        job.await_training()
        job.bring_back(1)
        job.await_training()
        assert "saved step" in job.output() and job.finish()["largest difference"] < 1e-6


@pytest.mark.system
def test_three_hosts_lose_power_and_cables(tmp_path, monkeypatch):
    need("ip", root=True)
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    assert elastic.run(tmp_path, events=4, seed=0)["Result"]["value"]["largest difference"] < 1e-6
