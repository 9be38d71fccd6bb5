"""Whoever lacks a job's secret is turned away, and harms nothing. All of it stays on loopback."""

import contextlib
import queue
import re
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpjax._host import objects, signatures
from dpjax._launch import channel, gate, secret
from dpjax._launch.credentials import Credentials
from dpjax._launch.job import Job
from dpjax._launch.network import free_port, listen
from dpjax._runtime.compat import has_mutual_tls
from tests.jobs import DPJAX, finish, read_until, start, succeed, write

drill = pytest.mark.drill
LOCAL = "127.0.0.1"
UNTIL_TOLD = """
    import dpjax, os, time
    world = dpjax.init()
    print("running", flush=True)
    while not dpjax.host.broadcast_object(os.path.exists("end")):
        time.sleep(0.1)
    print("ranks", dpjax.host.all_gather_object(world.rank))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DPJAX_SECRET")
    return tmp_path


def test_processes_that_start_together_make_one_private_file(home):
    with ThreadPoolExecutor(16) as pool:
        (found,) = set(pool.map(lambda _: secret.find(), range(16)))
    (file,) = (home / ".dpjax").iterdir()
    assert len(found) == 64 and file.read_text() == found + "\n"
    assert file.stat().st_mode & 0o777 == 0o600


def test_the_secret_as_people_save_it(home, monkeypatch):
    secret.find()
    (file := home / ".dpjax/secret").write_bytes("\ufeffsésame \r\n".encode())
    monkeypatch.setenv("DPJAX_SECRET", "")
    assert secret.find() == "sésame"
    file.write_text("\n")
    with pytest.raises(RuntimeError, match="is empty"):
        secret.find()
    file.chmod(0o644)
    with pytest.raises(RuntimeError, match="chmod 600"):
        secret.find()
    monkeypatch.setenv("DPJAX_SECRET", " sésame\n")
    assert secret.find() == "sésame"


def test_a_user_without_a_home_gets_a_private_temporary_file(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home / "missing"))
    monkeypatch.setattr(secret.tempfile, "tempdir", str(home))
    assert secret.find() == secret.find()
    (file,) = home.glob("dpjax-*/secret")
    assert file.read_text().strip() == secret.find()
    file.parent.chmod(0o777)
    with pytest.raises(RuntimeError, match="other users.*Set DPJAX_SECRET"):
        secret.find()


def test_the_wait_for_a_pod_is_announced_and_ends(monkeypatch, capfd):
    def no_route(host):
        raise RuntimeError("no route")

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    monkeypatch.setattr(channel, "QUIET_SECONDS", 0)
    monkeypatch.setattr(channel.network, "route_to", no_route)
    with pytest.raises(RuntimeError, match="no route"):
        channel.await_route("train-0", 0.5)
    assert "for the pod train-0" in capfd.readouterr().err


def test_a_one_host_job_makes_up_a_secret(home):
    script = write(home, "import os; print(os.environ['DPJAX_SECRET'])")
    first, second = (set(re.findall(r"\w{64}", succeed("-n", 2, script))) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second
    assert not (home / ".dpjax").exists()


def knock(port):
    """Sends a greeting with no TLS, with no certificate, and with that of another secret."""
    bare = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (None, bare, Credentials("wrong").client):
        link = socket.create_connection((LOCAL, port), timeout=10)
        if context:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            link = context.wrap_socket(link)
        with link, contextlib.suppress(ssl.SSLError, ConnectionError):
            link.sendall(b'{"kind": "hello", "node": 0}\n')
            assert link.recv(1) in (b"", b"\x15")  # Nothing, or a TLS alert.


def test_a_listener_admits_only_those_who_know_the_secret(capfd):
    server, admitted = listen(LOCAL, 0), queue.Queue()
    port = server.getsockname()[1]
    with contextlib.closing(channel.Listener(server, Credentials("right").server, admitted.put)):
        knock(port)
        with pytest.raises(RuntimeError, match="another secret.*DPJAX_SECRET"):
            channel.dial(LOCAL, port, Credentials("wrong").client)
        with socket.create_connection((LOCAL, port)):  # One that stays silent holds up nobody.
            link = channel.dial(LOCAL, port, Credentials("right").client)
            link.send("hello", text="x" * 100_000)
            messages = admitted.get(timeout=5).messages(silence=0.5)
    assert next(messages) == {"kind": "hello", "text": "x" * 100_000}
    assert next(messages) == {"kind": "lost", "how": "has been silent for 0.5 s"}
    assert admitted.empty() and "was turned away" in capfd.readouterr().err
    link.close()


def test_all_ranks_learn_why_one_with_another_secret_is_missing(monkeypatch):
    monkeypatch.setattr(channel, "_PATIENCE_SECONDS", 1)
    address = f"{LOCAL}:{free_port(LOCAL)}"

    def meet(rank):
        time.sleep(0.5 * rank)
        with pytest.raises((RuntimeError, TimeoutError), match="DPJAX_SECRET") as error:
            gate.meet(Job(rank, 3, address, "job", 20), Credentials(str(rank == 2)))
        return str(error.value)

    with ThreadPoolExecutor(3) as pool:
        first, second, _ = pool.map(meet, range(3))
    assert first == second and first.startswith("rank 2 did not join")


@given(st.data())
def test_a_payload_with_any_byte_of_its_pickle_changed_is_not_unpickled(data):
    payload = np.concatenate(objects.encode({"a": data.draw(st.binary())}))
    payload[data.draw(st.integers(0, payload.size - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(RuntimeError, match="not signed with this job's secret"):
        objects.decode(payload)


@pytest.mark.parametrize("size", [100_000, 20_000])
@pytest.mark.parametrize("kind", [bytes, bytearray, lambda size: "é" * size, lambda n: [1.5] * n])
def test_a_large_pickle_is_signed_in_pieces(monkeypatch, kind, size):
    monkeypatch.setattr(signatures, "_PIECE", 1000)
    payload = np.concatenate(objects.encode(kind(size)))
    assert objects.decode(payload) == kind(size)
    for place in (1, 950, size, -1, -signatures.SIZE):
        changed = payload.copy()
        changed[place] ^= 1
        with pytest.raises(RuntimeError, match="not signed"):
            objects.decode(changed)


@drill
def test_a_payload_of_another_secret_runs_no_code_and_the_job_goes_on(tmp_path):
    source = """
        import dpjax, os, pytest
        from unittest import mock
        from dpjax._host import signatures
        class MakesAFolder:
            def __reduce__(self):
                return os.mkdir, ("made",)
        if dpjax.init().rank == 1:
            with mock.patch.object(signatures, "payload_key", lambda: bytes(32)):
                dpjax.host.gather_object(MakesAFolder())
        else:
            with pytest.raises(RuntimeError, match="not signed"):
                dpjax.host.gather_object(None)
        print(dpjax.host.all_gather_object("fine"))
    """
    output = succeed("-n", 2, write(tmp_path, source), cwd=tmp_path)
    assert output.count("['fine', 'fine']") == 2 and not (tmp_path / "made").exists()


@pytest.fixture
def member(tmp_path):
    """Starts one of a job's two nodes or ranks."""
    port, started = free_port(LOCAL), []

    def launch(kind, rank, source=UNTIL_TOLD, **env):
        script = tmp_path / "script.py"
        if not started:
            write(tmp_path, source)
        place = ["--nodes", 2, "--node-rank", rank, "--coordinator", f"{LOCAL}:{port}"]
        if kind == "rank":
            env |= {"RANK": str(rank), "WORLD_SIZE": "2", "DPJAX_COORDINATOR": f"{LOCAL}:{port}"}
        command = [*DPJAX, "run", *place] if kind == "node" else [sys.executable]
        started.append(start(*command, script, cwd=tmp_path, **env))
        return started[-1]

    launch.port = port
    yield launch
    for process in started:
        process.kill()


@drill
@pytest.mark.parametrize("kind", ["node", "rank"])
def test_strangers_are_turned_away_before_and_while_the_job_runs(home, member, kind):
    def stranger():
        status, output = finish(member(kind, 1, DPJAX_SECRET="wrong"), timeout=30)
        assert status == 1 and "another secret" in output and "DPJAX_SECRET" in output, output

    first = member(kind, 0)
    stranger()
    second = member(kind, 1)
    seen = read_until(first, "running")
    stranger()
    knock(member.port)
    if kind == "rank":
        assert "already has a rank 1" in finish(member(kind, 1))[1]
    family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
    seen += str([(process.cmdline(), process.environ()) for process in family])
    (home / "end").touch()
    for status, output in map(finish, (first, second)):
        assert status == 0 and "ranks [0, 1]" in output, output
        seen += output
    assert "turned away" in seen and secret.find() not in seen


@drill
@pytest.mark.parametrize("kind", ["node", "rank"])
def test_hosts_with_homes_of_their_own_end_within_a_minute(home, member, kind):
    for rank in "01":
        (home / rank).mkdir()
    for process in [member(kind, rank, HOME=str(home / rank)) for rank in "01"]:
        status, output = finish(process, timeout=60)
        assert status != 0 and "DPJAX_SECRET" in output.splitlines()[-1], output


@drill
@pytest.mark.skipif(not has_mutual_tls(), reason="this JAX has no mutual TLS")
def test_jaxs_coordinator_admits_no_client_without_a_certificate(tmp_path, member):
    source = UNTIL_TOLD.replace(
        '"running"', '"running at", jax._src.distributed.global_state.coordinator_address'
    ).replace("import dpjax,", "import dpjax, jax,")
    ranks = [member("rank", rank, source) for rank in (0, 1)]
    address = read_until(ranks[0], "running at").split()[-1]
    code = f"import jax; jax.distributed.initialize({address!r}, 2, 1, initialization_timeout=3)"
    assert finish(start(sys.executable, "-c", code))[0] != 0
    (tmp_path / "end").touch()
    assert [finish(own)[0] for own in ranks] == [0, 0]


@drill
def test_a_job_that_has_joined_by_itself_compares_secrets(member):
    source = """
        import dpjax, jax, os
        address, rank = os.environ["DPJAX_COORDINATOR"], int(os.environ["RANK"])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        dpjax.init()
    """
    for status, output in map(finish, [member("rank", r, source, DPJAX_SECRET=r) for r in "01"]):
        assert status == 1 and "the secret of rank 1 is not rank 0's" in output, output


@drill
def test_a_job_that_turns_out_to_be_on_one_host_listens_on_loopback_alone(tmp_path):
    source = """
        import dpjax, os, psutil
        dpjax.init()
        sockets = [s for s in psutil.Process().net_connections() if s.status == "LISTEN"]
        print({s.laddr.ip.removeprefix("::ffff:") for s in sockets})
        print(os.environ["NCCL_SOCKET_IFNAME"])
    """
    both = 'ip link set lo up; ip address add 192.0.2.1/32 dev lo; RANK=1 "$@" & RANK=0 "$@"; wait'
    if finish(start("unshare", "-rn", "ip", "link"))[0]:
        pytest.skip("needs iproute2 and network namespaces")
    command = ["unshare", "-rn", "sh", "-c", both, "-", sys.executable, write(tmp_path, source)]
    _, output = finish(start(*command, WORLD_SIZE="2", MASTER_ADDR="192.0.2.1"))
    assert output.count("{'127.0.0.1'}") == output.count("lo\n") == 2, output


@drill
@pytest.mark.parametrize(("kind", "expected"), [("node", 1), ("rank", 124)])
def test_a_coordinator_that_accepts_and_stays_silent(member, kind, expected):
    with listen(LOCAL, member.port):
        status, output = finish(member(kind, 1, DPJAX_TIMEOUT="2"), timeout=30)
    assert status == expected and re.search("did not (answer|join)", output), output


@drill
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_launcher_ends_a_job_of_a_fixed_size(member, frozen):
    source = "import time; print('running'); time.sleep(300)"
    nodes = [member("node", rank, source, DPJAX_TIMEOUT="1") for rank in (0, 1)]
    read_until(nodes[frozen], "running")
    nodes[frozen].send_signal(signal.SIGSTOP)
    status, output = finish(nodes[1 - frozen], timeout=40)
    assert status == 1 and re.search(f"node {frozen}.* has been silent for 18 s", output), output
