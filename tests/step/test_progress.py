"""The progress bar, and the names in a profile."""

import contextlib
import dataclasses
import io
import os
import pty
import re
import subprocess
import sys
import termios
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jupyter_client import KernelManager

import dpjax
from dpjax import _progress
from tests.jobs import DPJAX, environment, finish, succeed, write
from tests.oracle import mesh_of, normal, train_plainly

# The loop stays in its last step until the test has seen the bar move, and made the file $SEEN.
LOOP = """
import os, time, dpjax, jax, numpy as np, optax
init, step = dpjax.make_train_step(lambda w, x: w * 0 + x, optax.sgd(0.1))
state = init(0.0)
bar = dpjax.progress(dpjax.batches(np.arange(10.0), 4))
for batch in bar:
    state, metrics = step(state, batch)
    bar.show(jax.block_until_ready(metrics))
    time.sleep(0.2)  # Longer than the bar waits between draws.
    while state.step == 3 and not os.path.exists(os.environ.get("SEEN", ".")):
        time.sleep(0.01)
bar.write("done")
"""
FINISHED = r"100%\|.+\| 3/3, 00:00 left, [\d.]+k? examples/s, loss 8\.5"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def line(self):
        return self.getvalue().split("\r")[-1]


@contextlib.contextmanager
def terminal():
    with contextlib.redirect_stderr(Terminal()) as screen:
        yield screen


@pytest.fixture(autouse=True)
def every_step_is_drawn(monkeypatch):
    monkeypatch.setattr(_progress, "_DRAW_SECONDS", 0)


class Result:
    """An array that is ready when the test says so. A real step cannot be held on a CPU."""

    __class__, ndim, dtype, waits = jax.Array, 0, np.dtype(int), False

    def __init__(self, value):
        self.value, self.ready = value, threading.Event()
        self.is_ready, self.is_deleted = self.ready.is_set, bool

    def __array__(self, *_, **__):
        assert self.is_ready() or self.waits, "reading it would have waited for the device"
        return np.array(self.value)

    def block_until_ready(self):
        raise AssertionError("the bar waited for the device")


@pytest.mark.parametrize(
    ("batches", "count", "rate"),
    [
        (lambda: dpjax.batches(np.ones(16), 4), "{}/4", "2.00 examples/s"),
        (lambda: dpjax.shard_batches(np.ones(9) for _ in range(4)), "step {}", "4.50 examples/s"),
        (lambda: [np.ones(3)] * 4, "{}/4", "0.50 steps/s"),
    ],
)
def test_the_loop_runs_ahead_and_the_bar_follows_the_device(batches, count, rate, monkeypatch):
    now = 0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    losses = [Result(value) for value in range(4)]
    with terminal() as screen:
        bar = dpjax.progress(batches())
        loop = iter(bar)
        for loss in losses[:2]:
            next(loop)
            bar.show({"loss": loss})
        assert count.format(0) in screen.line()
        # The first step compiles for long, which must not lower the rate.
        for step, now in ((1, 100), (2, 102)):  # noqa: B007
            losses[step - 1].ready.set()
            next(loop)
            bar.show({"loss": losses[step + 1]})
            assert count.format(step) in screen.line() and f"loss {step - 1}" in screen.line()
        now = 104
        losses[2].ready.set()
        losses[3].waits = True
        assert next(loop, None) is None
        assert f"{rate}, loss 2" in screen.getvalue()
        assert count.format(4) in screen.line() and "loss 3" in screen.line()


def test_the_rate_is_right_from_the_start_and_the_last_loss_stays(monkeypatch):
    now = 0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    monkeypatch.setattr(_progress, "_DRAW_SECONDS", 0.1)
    with terminal() as screen:
        bar = dpjax.progress(dpjax.batches(np.ones(33), 8))
        for number, _ in enumerate(bar):
            now += 1 if number else 100
            if number == 1:
                bar.show({"loss": 0.5})
    assert set(re.findall(r"([\d.]+) examples/s", screen.getvalue())) == {"8.00", "6.60"}
    assert "5/5" in screen.line() and "loss 0.5" in screen.line()


def test_scalars_are_shown_and_a_break_closes_the_bar():
    gone = jnp.ones(())
    gone.delete()
    with terminal() as screen:
        bar = dpjax.progress(range(5))
        for _ in bar:
            bar.show({"a": 3, "rows": jnp.ones(2), "gone": gone, "loss": jnp.bfloat16(0.5)})
            bar.show({"key": jax.random.key(0)})
            break
    assert screen.getvalue().rstrip(" ").endswith(" left, loss 0.5, a 3\n")
    assert "1/5" in screen.line()
    with pytest.raises(TypeError, match="metrics is a float. Pass a dict"):
        bar.show(0.5)


def test_a_metric_is_shown_as_a_rate(monkeypatch):
    now = 0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    with terminal() as screen:
        bar = dpjax.progress(range(5), count="tokens")
        for number in bar:
            now += 2 if number else 100
            bar.show({"accuracy": 1})
            if number % 2 == 0:
                bar.show({"loss": 0.5, "tokens": jnp.int32(3000)})
    assert screen.line().rstrip().endswith("1.50k tokens/s, loss 0.5, accuracy 1")


def test_the_rate_counts_each_step_of_a_batch_and_no_evaluation(monkeypatch):
    now = 0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(0.1), mesh=mesh_of(2))
    state = init(0.0)
    with terminal() as screen:
        bar = dpjax.progress(range(3), count="tokens")
        for number in bar:
            now += 2 if number else 100
            for tokens in (10, 30):
                state, _ = step(state, np.ones(2))
                bar.show({"tokens": tokens})
            bar.show({"tokens": 5000})
    assert "20.0 tokens/s" in screen.line()


def products(w, x):
    return (jnp.tanh(x @ w[0]) @ w[1]).mean()


def convolutions(w, x):
    h = jax.lax.conv(x.reshape(-1, 1, 8), w[0].reshape(16, 1, 4), (2,), "SAME")
    return jnp.tanh(h).mean()


def experts(w, x):
    def ragged(w, x):
        return jax.lax.ragged_dot(x, w, jnp.array([1, len(x) - 1]))

    return jnp.tanh(dpjax.rowwise(ragged, (None, 0))(w, x)).mean()


@pytest.mark.parametrize(
    ("loss_fn", "for_each_row", "options"),
    [
        (products, 5 * 64, {}),  # Two products, their weights' gradients, and one more backward.
        (products, 5 * 64, {"accumulate": 2, "shard_params": True}),
        (convolutions, 2 * 4 * 64, {}),
        (experts, 2 * 64, {}),
    ],
)
def test_a_known_gpu_shows_its_utilisation(loss_fn, for_each_row, options, monkeypatch):
    now, rows = 0, 16
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), mesh=mesh_of(2), **options)
    state = init(normal(0, 2, 8, 8))
    for peak in (None, 2 * for_each_row * rows):
        monkeypatch.setitem(_progress._PEAK_FLOPS, "cpu", peak)
        with terminal() as screen:
            for number in dpjax.progress(range(3)):
                now += 2 if number else 100
                state, _ = step(state, normal(1, rows, 8))
        # One device would take a second, and two have taken two.
        assert re.findall(r"(\d+)% utilisation", screen.line()) == (["25"] if peak else [])


def test_the_log_gets_each_step_when_it_is_ready():
    logged, losses = [], [Result(value) for value in range(3)]
    bar = dpjax.progress(losses, log=lambda *entry: logged.append(entry))
    for number, loss in enumerate(bar):
        assert logged == [(1, {"loss": 0})][: number // 2]
        bar.show({"loss": loss})
        if number == 1:
            losses[0].ready.set()
        loss.waits = losses[1].waits = number == 2
    assert logged == [(number + 1, {"loss": number}) for number in range(3)]


@pytest.mark.parametrize("way_out", ["break", ValueError, KeyboardInterrupt, SystemExit, "loader"])
def test_no_step_is_lost_when_the_loop_is_left(way_out):
    def loader():
        yield from range(3)
        raise OSError

    logged, losses = [], [Result(value) for value in range(3)]
    bar = dpjax.progress(loader(), log=lambda *entry: logged.append(entry))
    with contextlib.suppress(ValueError, KeyboardInterrupt, SystemExit, OSError):
        for number in bar:
            losses[number].waits = True
            bar.show({"loss": losses[number]})
            if number == 2 and way_out == "break":
                break
            if number == 2 and way_out != "loader":
                raise way_out
    assert logged == [(number + 1, {"loss": number}) for number in range(3)]


@pytest.mark.everywhere
def test_the_log_has_plain_numbers_and_the_steps_of_a_resumed_state():
    def loss_fn(w, x):
        return ((w - x) ** 2).mean(), {"seen": {"rows": (x > -9).sum()}, "pair": w * jnp.ones(2)}

    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), mesh=mesh_of(2))
    state, x, logged = init(0.0), normal(0, 13), []
    state = dataclasses.replace(state, step=state.step + 40)
    bar = dpjax.progress(dpjax.batches(x, 8, mesh=mesh_of(2)), log=lambda *x: logged.append(x))
    for _ in range(2):
        for batch in bar:
            state, metrics = step(state, batch)
            # The state's own array is donated while the one after it is still awaited.
            (late := Result(0)).waits = True
            bar.show({**metrics, "own": state.step, "late": late})
    bar.show({"accuracy": np.float32(0.5)})
    if not dpjax.init().is_main:
        assert not logged
        return
    _, losses = train_plainly(lambda *x: loss_fn(*x)[0], optax.sgd(0.1), 0.0, [x[:8], x[8:]] * 2)
    assert logged.pop() == (44, {"accuracy": 0.5})
    assert logged == [
        (step, {"loss": pytest.approx(float(loss)), "seen/rows": rows, "own": step, "late": 0})
        for step, loss, rows in zip(range(41, 45), losses, [8, 5] * 2, strict=True)
    ]
    assert {type(x) for step, own in logged for x in (step, *own.values())} == {int, float}


@pytest.mark.everywhere
def test_bad_options_are_named():
    with pytest.raises(TypeError, match="count is 5. Pass the name of a metric"):
        dpjax.progress([], count=5)
    with pytest.raises(TypeError, match="log is 'runs'. Pass a function"):
        dpjax.progress([], log="runs")
    bar = dpjax.progress(range(9), count="tokens")
    with pytest.raises(ValueError, match="count='tokens' is not among .*: loss, words. Return it"):
        for number in bar:
            assert number == 0
            bar.show({"loss": 1.0, "words": 3})


@pytest.mark.slow
def test_it_is_quiet_without_a_terminal(capsys, tmp_path):
    assert list(dpjax.progress(range(3))) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")
    assert succeed("-n", 2, write(tmp_path, LOOP)) == "[0] done\n"


@pytest.mark.drill
def test_one_bar_moves_on_the_terminal_of_a_job(tmp_path):
    seen, script = tmp_path / "seen", write(tmp_path, LOOP)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 72))
    command = [*DPJAX, "run", "-n", "2", script]
    env = environment(TERM="xterm", SEEN=str(seen))
    job = subprocess.Popen(command, env=env, stdout=theirs, stderr=theirs)
    os.close(theirs)
    chunks = []

    def watch():
        with contextlib.suppress(OSError):  # Linux's end of file.
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
                if b"2/3" in b"".join(chunks):
                    seen.touch()

    watcher = threading.Thread(target=watch)
    watcher.start()
    status, _ = finish(job, 90)
    watcher.join()
    os.close(ours)
    output = b"".join(chunks).decode()
    assert status == 0 and re.search(FINISHED, output), output
    assert "[1]" not in output and output.count("\x1b[K[0] done") == 1
    assert max(map(len, output.replace("\x1b[K", "").splitlines())) == 71


@pytest.mark.drill
def test_in_a_notebook(tmp_path):
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=environment(IPYTHONDIR=str(tmp_path), SEEN=str(tmp_path / "seen")))
    client, streams = manager.client(), {"stdout": "", "stderr": ""}

    def collect(message):
        if message["msg_type"] == "stream":
            streams[message["content"]["name"]] += message["content"]["text"]
        if "2/3" in streams["stderr"]:
            (tmp_path / "seen").touch()

    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute_interactive(LOOP, output_hook=collect, timeout=90)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", reply
    assert re.search(FINISHED, streams["stderr"]) and streams["stdout"] == "done\n", streams


def test_the_profiler_can_tell_the_parts_of_a_step_apart():
    def loss_fn(params, ids, ctx):
        mine = params["table"][ids] @ params["w"]
        everyone = dpjax.all_gather_ragged(mine, ctx.mask.sum(), ctx.axis).values
        return (mine @ everyone.T).sum(1)

    init, step = dpjax.make_train_step(
        loss_fn, optax.sgd(0.1), mesh=mesh_of(2), bucket_bytes=64, sparse=["table"]
    )
    state = init({"table": np.ones((1000, 4)), "w": np.ones((4, 4))})
    program = step.lower(state, np.arange(4)).compile().as_text()
    scopes = {"bucket_0", "bucket_1", "optimizer", "sparse", "gather"}
    assert scopes <= set(re.findall(r"dpjax_(\w+)", program))
    assert "transpose(jvp(dpjax_gather))" in program
