"""On this host's GPUs, one process for each: `pytest -m gpu`."""

import os
import re
import sys

import pytest

from dpjax._launch.resources import usable_gpus
from tests.jobs import DPJAX, ROOT, finish, start, succeed

GPUS = usable_gpus({**os.environ, "JAX_PLATFORMS": "cuda"})
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU and dpjax[cuda]")]
ON_GPUS = {"JAX_PLATFORMS": "cuda,cpu", "XLA_FLAGS": "", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}


def test_the_doctor_finds_every_collective_right():
    status, output = finish(start(*DPJAX, "doctor", **ON_GPUS))
    assert status == 0, output


@pytest.mark.parametrize("name", ["options", "schedule", "models"])
def test_steps_give_the_one_device_result(name):
    if name == "schedule" and GPUS < 2:
        pytest.skip("needs two GPUs")
    output = succeed("tests/scripts/in_job.py", f"tests/step/test_{name}.py", cwd=ROOT, **ON_GPUS)
    assert len(re.findall(r"\d+ passed", output)) == GPUS, output


def test_mnist_learns():
    output = succeed("examples/mnist.py", cwd=ROOT, **ON_GPUS)
    assert float(re.findall(r"([\d.]+)%", output)[-1]) >= 97


JOIN = [sys.executable, "-c", "import dpjax; print('on', dpjax.init().mesh.devices[0].platform)"]


def test_cuda_that_fails_to_start_is_an_error():
    broken = {"JAX_PLATFORMS": "", "CUDA_VISIBLE_DEVICES": "99"}
    for command in (JOIN, [*DPJAX, "doctor"]):
        status, output = finish(start(*command, **broken))
        assert status == 1 and "CUDA plugin failed to start" in output, output


def test_gpus_are_found_without_nvidia_smi(tmp_path):
    status, output = finish(start(*DPJAX, "doctor", **ON_GPUS, PATH=str(tmp_path)))
    assert status == 0 and "nvidia-smi is missing" in output and "back end: gpu" in output, output
