"""Defaults that keep GPUs from corrupting results. Cards and drivers are stand-ins here."""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.compute_on import compute_on

import dpjax
from dpjax._doctor import speed, training
from dpjax._execute import xla_options
from dpjax._runtime import compat, gpus
from tests.jobs import finish, start, succeed, write

LIMIT = "xla_gpu_experimental_parallel_collective_overlap_limit"
DOUBLE_BUFFERING = "xla_gpu_enable_while_loop_double_buffering"


def test_faulty_cublas_is_refused_on_blackwell_alone(monkeypatch):
    def is_refused(capability, version):
        monkeypatch.setattr(compat, "cublas_version", lambda: version)
        card = SimpleNamespace(compute_capability=capability, device_kind="card")
        try:
            gpus.refuse_faulty_cublas([card])
        except RuntimeError as error:
            return "cuBLAS 13.2 or later" in str(error)
        return False

    assert not is_refused("10.0", None)
    assert all(is_refused(c, v) for c in ("10.0", "10.3", "11.0") for v in (120800, 130199))
    assert not any(is_refused("10.0", version) for version in (120604, 130200))
    assert not any(is_refused(capability, 120901) for capability in ("8.0", "9.0", "12.0"))


def layers(w, x, layer=lambda x, w: jnp.tanh(checkpoint_name(x @ w, "product"))):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0] ** 2


def offloaded(w, x):
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["product"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    return layers(w, x, jax.checkpoint(layers.__defaults__[0], policy=policy))


@pytest.fixture
def gpu_options(monkeypatch):
    """Steps get the options of GPUs. The list holds those that each new program was given."""
    given, jit = [], jax.jit
    for_gpus = lambda _, *args: xla_options.compiler_options("gpu", *args)  # noqa: E731
    for module in ("_step.options", "_execute.spmd_function"):
        monkeypatch.setattr(f"dpjax.{module}.compiler_options", for_gpus)

    def recording(fn, **options):
        if getattr(fn, "__name__", "") == "dpjax_step":
            given.append(options["compiler_options"])
        return jit(fn, **options)

    monkeypatch.setattr(jax, "jit", recording)
    return given


def step_of(loss_fn, **options):
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(0.1), **options)
    return step, init(np.ones((2, 8, 8), np.float32)), dpjax.shard(np.ones((16, 8), np.float32))


@pytest.mark.parametrize("shard_params", [True, False])
def test_a_step_that_offloads_gets_one_collective_in_flight(gpu_options, shard_params):
    step, *args = step_of(layers, shard_params=shard_params)
    usual = step.compiler_options
    step.lower(*args)
    assert gpu_options[-1].items() >= usual.items()
    assert usual.get(DOUBLE_BUFFERING, False) == shard_params
    step, *args = step_of(offloaded, shard_params=shard_params)
    step.lower(*args)
    assert (gpu_options[-1][LIMIT], gpu_options[-1][DOUBLE_BUFFERING]) == (1, False)


def test_the_users_own_jit_gets_no_unsafe_options(gpu_options):
    step, *args = step_of(offloaded)
    with pytest.raises(ValueError, match="Call step.lower"):
        jax.jit(step, compiler_options=step.compiler_options).trace(*args)
    assert step.compiler_options[LIMIT] == 1
    jax.jit(step, compiler_options=step.compiler_options).trace(*args)


def test_so_do_ragged_all_to_alls_and_computing_on_the_host():
    def ragged(x):
        return lax.ragged_all_to_all(x, x, *[jnp.zeros(2, int)] * 4, axis_name="i")

    try:
        on_host = compute_on("device_host")(jax.jit(jnp.sin))
    except TypeError:  # Its signature changed after jax 0.10.
        device = jax.memory.Space.Device
        on_host = compute_on(jnp.sin, compute_type="device_host", out_memory_spaces=device)
    options = xla_options.compiler_options("gpu", 8)
    for fn in (ragged, on_host, jnp.sin):
        jaxpr = jax.make_jaxpr(fn, axis_env=[("i", 2)])(np.ones(4))
        assert xla_options.safe_for(options, jaxpr)[DOUBLE_BUFFERING] == (fn is jnp.sin)


def test_so_does_a_sharding_that_names_the_hosts_memory():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
    options = xla_options.compiler_options("gpu", 8)
    for kind in ("pinned_host", "unpinned_host", "device"):
        place = jax.NamedSharding(mesh, jax.P(), memory_kind=kind)
        for fn in (
            jax.jit(jnp.sin, out_shardings=place),
            lambda x, place=place: lax.with_sharding_constraint(x, place),
            lambda x, place=place: jax.device_put(x, place),
        ):
            jaxpr = jax.make_jaxpr(fn)(np.ones(4))
            assert xla_options.safe_for(options, jaxpr)[DOUBLE_BUFFERING] == (kind == "device")


@pytest.mark.drill
def test_the_doctor_on_devices_that_do_not_divide_its_model():
    assert "No faults were found" in succeed("--devices-per-process", 3, "-m", "dpjax", "doctor")


@pytest.mark.slow
def test_the_doctor_finds_gradients_that_only_the_scheduling_spoils(monkeypatch):
    loss = training._loss

    def spoiled(params, x):
        is_on = os.environ.get("DPJAX_SCHEDULING") == "1"
        return loss(params, x) + 0.01 * is_on * params["unrolled"][2][0, 0]

    monkeypatch.setattr(training, "_loss", spoiled)
    found = dict(training.checks())
    assert len(found) == 4 and all(ok == name.endswith("off") for name, ok in found.items())


@pytest.mark.slow
def test_the_doctor_names_a_slow_device():
    seconds = speed.device_seconds(jax.devices()[0])
    (text,) = speed.slow_devices({"a": seconds, "b": 1.5 * seconds, "c": 1.1 * seconds})
    assert text.startswith("b is slow")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_worker_is_bound_to_the_cores_of_its_card(tmp_path):
    source = """
        #include <stdio.h>
        int cuInit(int flags) { return 0; }
        int cuDeviceGetPCIBusId(char *id, int n, int i) { snprintf(id, n, "B%d", i); return 0; }
    """
    library = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run([*library, write(tmp_path, source, "cuda.c")], check=True)
    cores = sorted(os.sched_getaffinity(0))
    # Card 0's node is mostly outside the allocation, card 1's is half inside, and card 2's unknown.
    for card, listed in enumerate([f"{cores[0]},9000-9007", f"{cores[-1]},9008"]):
        (tmp_path / f"b{card}").mkdir()
        write(tmp_path / f"b{card}", listed + "\n", "local_cpulist")
    code = """if True:
        import os, pathlib, sys
        from dpjax._runtime import numa
        numa._PCI = pathlib.Path(sys.argv[1])
        for cards in ([], [2], [0], [1]):
            numa.bind_to(cards)
            print(sorted(os.sched_getaffinity(0)))
    """
    _, output = finish(start(sys.executable, "-c", code, tmp_path, LD_LIBRARY_PATH=str(tmp_path)))
    assert output.splitlines() == [str(cores)] * 3 + [str(cores[-1:])]
