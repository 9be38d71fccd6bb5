"""No GPU is lost in silence. The driver and the plugin are stand-ins, so this needs no GPU."""

import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest

from dpjax._doctor.examine import traps
from dpjax._launch import resources, visible_gpus
from dpjax._runtime.gpus import View, hidden_peers, own_view, share_out
from tests.jobs import DPJAX, finish, start, write

LISTING = "#!/bin/sh\n" + "".join(f"echo 'GPU {i}: H100'\n" for i in range(4))


@pytest.fixture
def four_gpus(tmp_path, monkeypatch, request):
    visible_gpus.installed_gpus.cache_clear()
    request.addfinalizer(visible_gpus.installed_gpus.cache_clear)
    write(tmp_path, LISTING, "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    plugin = importlib.metadata.EntryPoint("xla_cuda12", "", "jax_plugins")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])


def test_dpjax_run_shares_out_gpus_without_cpu_settings(four_gpus, monkeypatch, capfd):
    def ids(*args):
        shares = resources.share_out(*args)
        assert all(len(s.environment) == 1 and not s.cores and not s.batch_policy for s in shares)
        return [share.environment["JAX_LOCAL_DEVICE_IDS"] for share in shares]

    assert ids(None, None) == ["0", "1", "2", "3"]
    assert ids(2, None) == ids(None, 2) == ["0,1", "2,3"] and not capfd.readouterr().err
    assert ids(3, None) == ["0", "1", "2"] and "1 of 4 GPUs idle" in capfd.readouterr().err
    monkeypatch.setenv("JAX_CUDA_VISIBLE_DEVICES", "1, 3")
    assert ids(None, None) == ["1", "3"]
    monkeypatch.delenv("JAX_CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert ids(None, None) == ["0", "1"]
    with pytest.raises(ValueError, match="need 3 GPUs.*JAX_PLATFORMS=cpu"):
        ids(3, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resources.usable_gpus(os.environ) == 0


def shares(hosts, **env):
    return [list(own) for own in share_out([own_view(env)._replace(host=x) for x in hosts])]


def test_other_launchers_processes_share_the_gpus_that_they_see(four_gpus):
    assert shares("ab") == [[0, 1, 2, 3]] * 2  # One task for each node uses them all.
    assert shares("abab") == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert shares("aa", CUDA_VISIBLE_DEVICES="3,1") == [[0], [1]]
    assert shares("aa", JAX_CUDA_VISIBLE_DEVICES="3,1") == [[3], [1]]
    assert share_out([own_view({"JAX_CUDA_VISIBLE_DEVICES": x}) for x in "20"]) == [[2], [0]]
    assert shares("aa", JAX_PLATFORMS="cpu") == [[], []]


def test_uneven_and_overlapping_shares_are_refused(four_gpus):
    with pytest.raises(RuntimeError, match="3 processes on a share 4 GPUs"):
        shares("aaa")
    with pytest.raises(RuntimeError, match="2 processes on a share 1 GPUs"):
        shares("aa", CUDA_VISIBLE_DEVICES="3")
    with pytest.raises(ValueError, match="GPUs: 2 on ranks 0, 1; 4 on rank 2"):
        shares("aab")
    with pytest.raises(ValueError, match="GPUs: 4 on rank 0; 0 on rank 1"):
        share_out([own_view({}), View("b", "", "", None)])
    with pytest.raises(RuntimeError, match="ranks 0 and 1 on a would both take GPU 0"):
        shares("aa", JAX_LOCAL_DEVICE_IDS="0")


def test_with_no_list_of_gpus_each_rank_takes_one(four_gpus, tmp_path, monkeypatch):
    write(tmp_path, "#!/bin/sh\nexit 9", "nvidia-smi")
    monkeypatch.setattr(visible_gpus, "_has_driver", lambda: False)
    assert shares("aaab") == [[0], [1], [2], []]


def test_peers_that_are_hidden_from_each_other_are_named():
    assert not hidden_peers([View("a", "x", "0", [0]), View("a", "x", "1", [0])])
    assert not hidden_peers([View("a", "x", "", [0]), View("b", "y", "", [0])])
    assert "--gpus-per-node" in hidden_peers([View("a", x, "0", [0]) for x in "xy"])


def test_doctor_notices_a_gpu_without_cuda(four_gpus, monkeypatch):
    assert not list(traps({}))
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    assert [fault for fault, text in traps({}) if "CPU-only" in text] == [True]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_without_nvidia_smi_the_driver_is_asked(tmp_path):
    source = """
        #include <stdio.h>
        int cuInit(int flags) { return 0; }
        int cuDeviceGetCount(int *count) { *count = 2; return 0; }
        int cuDeviceGetPCIBusId(char *id, int n, int i) { snprintf(id, n, "bus%d", i); return 0; }
    """
    library = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*library, write(tmp_path, source, "cuda.c")], check=True)
    code = "from dpjax._launch.visible_gpus import installed_gpus; print(installed_gpus())"
    found = start(sys.executable, "-c", code, PATH=str(tmp_path), LD_LIBRARY_PATH=str(tmp_path))
    assert finish(found) == (0, "['GPU 0: bus0', 'GPU 1: bus1']\n")


@pytest.fixture
def broken_plugin(tmp_path):
    """The environment of a host with GPUs, whose plugin fails as it does without cuDNN."""
    write(tmp_path, LISTING, "nvidia-smi").chmod(0o755)
    write(tmp_path, "def initialize(): raise RuntimeError('no cuDNN')", "broken_cuda.py")
    (metadata := tmp_path / "broken_cuda-1.dist-info").mkdir()
    write(metadata, "Name: broken_cuda\nVersion: 1", "METADATA")
    write(metadata, "[jax_plugins]\nxla_cuda12 = broken_cuda", "entry_points.txt")
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "JAX_PLATFORMS": ""}
    return path | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [[sys.executable, "script.py"], [*DPJAX, "run", "-n", 2, "script.py"], [*DPJAX, "doctor"]],
    ids=["python", "run", "doctor"],
)
def test_a_plugin_that_fails_is_an_error(tmp_path, broken_plugin, command):
    write(tmp_path, "import dpjax; dpjax.init()")
    status, output = finish(start(*command, cwd=tmp_path, **broken_plugin))
    assert status == 1 and "CUDA plugin failed" in output.splitlines()[-1], output
    assert "no cuDNN" in output, output


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    ["jax.config.update('jax_platforms', 'cpu')", "os.environ['CUDA_VISIBLE_DEVICES'] = ''"],
)
def test_a_script_may_choose_the_cpu(broken_plugin, choice):
    code = f"import dpjax, jax, os; {choice}; dpjax.init()"
    status, output = finish(start(sys.executable, "-c", code, **broken_plugin))
    assert status == 0, output
