"""Starting real jobs from tests."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
DPJAX = [sys.executable, "-m", "dpjax"]


def environment(**extra):
    env = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    return env | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"} | extra


def write(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def start(*command, cwd=None, **env):
    return subprocess.Popen(
        [str(word) for word in command],
        env=environment(**env),
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, timeout=240):
    """The exit status and the output."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.Error):
                member.kill()
        raise AssertionError(f"the job hung:\n{process.communicate()[0]}") from None
    return process.returncode, output


def run(*args, cwd=None, **env):
    return finish(start(*DPJAX, "run", *args, cwd=cwd, **env))


def succeed(*args, cwd=None, **env):
    status, output = run(*args, cwd=cwd, **env)
    assert status == 0, output
    return output


def read_until(process, text, times=1):
    lines = []
    while sum(text in line for line in lines) < times:
        lines.append(process.stdout.readline())
        assert lines[-1], f"the job ended before printing {text!r}:\n{''.join(lines)}"
    return "".join(lines)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
