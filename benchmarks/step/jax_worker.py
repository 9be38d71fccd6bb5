"""The JAX variants of the step benchmarks."""

import dataclasses
import functools
import os
import socket
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import dpjax
from benchmarks.harness import worker
from benchmarks.harness.jax_job import join, version  # noqa: F401
from benchmarks.harness.worker import memory  # noqa: F401
from benchmarks.workloads import models, networks_jax
from dpjax._core.cards import CARDS
from dpjax._inspect.compiled import peak_bytes
from dpjax._inspect.hlo import parse
from dpjax._inspect.links import Cluster
from dpjax._inspect.timeline import play

runners: dict[str, Callable[[int], object]] = {}
lowerers: dict[str, Callable[[], Any]] = {}
first_seconds: dict[str, float] = {}
# All variants take turns on one (params, opt_state), or the largest model would not fit.
shared: list[Any] = []


def build(model: str, variant: str, options: dict[str, Any] | None = None) -> np.ndarray:
    """Compiles a variant, and returns how its first steps move the parameters."""
    world = dpjax.init()
    batch = dpjax.shard(models.rows(model, world.rank, jax.default_backend() != "cpu"))
    shared.clear()
    init, step = networks_jax.ours(model, **options or {})
    state = init(models.parameters(model))
    shared.extend([state.params, state.opt_state])
    if variant == "sockets":
        runners[variant] = bare_exchange(sum(x.nbytes for x in state.params))
    elif variant.startswith("dpjax"):
        sharded = (options or {}).get("shard_optimizer")
        rest = dataclasses.replace(
            state, params=None, opt_state=state.opt_state if sharded else None
        )
        runners[variant] = functools.partial(run_ours, step, [rest], batch)
        lowerers[variant] = lambda: step.lower(with_shared(rest), batch)
        if sharded:
            shared[1] = networks_jax.optimizer(model).init(state.params)
    elif variant in ("forward", "gradient"):
        runners[variant] = functools.partial(run_part, alone(model, variant), batch.data)
    else:
        step = networks_jax.plain(model, variant, world.mesh)
        runners[variant] = functools.partial(run_plain, step, batch.data)
        lowerers[variant] = lambda: step.lower(tuple(shared), batch.data)
    del state
    start = perf_counter()
    runners[variant](models.first_steps(model))
    first_seconds[variant] = perf_counter() - start
    return models.movement(model, [np.array(x) for x in shared[0]])


def with_shared(rest: dpjax.TrainState) -> dpjax.TrainState:
    return dataclasses.replace(rest, params=shared[0], opt_state=rest.opt_state or shared[1])


def run_ours(step: Any, rest: list[dpjax.TrainState], batch: Any, count: int) -> None:
    state = with_shared(rest[0])
    for _ in range(count):
        state, _ = step(state, batch)
    shared[0] = jax.block_until_ready(state).params
    if not rest[0].opt_state:
        shared[1], state = state.opt_state, dataclasses.replace(state, opt_state=None)
    rest[0] = dataclasses.replace(state, params=None)


def run_plain(step: Any, batch: Any, count: int) -> None:
    state = tuple(shared)
    for _ in range(count):
        state, _ = step(state, batch)
    shared[:] = jax.block_until_ready(state)


def run_part(part: Any, batch: Any, count: int) -> None:
    for _ in range(count):
        jax.block_until_ready(part(shared[0], batch))


def alone(model: str, part: str) -> Any:
    """The forward pass, or that and the backward pass, on each device by itself."""
    norm = networks_jax.batch_norm(nn.BatchNorm(False))

    def loss(params: Any, batch: Any) -> jax.Array:
        return networks_jax.losses(model, norm, params, batch).mean()

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P(), "check_vma": False}
    fn = loss if part == "forward" else jax.grad(loss)
    return jax.jit(jax.shard_map(fn, mesh=dpjax.init().mesh, **specs))


def bare_exchange(nbytes: int) -> Callable[[int], None]:
    """Two processes send each other `nbytes` at once, over one TCP connection."""
    main = dpjax.init().is_main
    with socket.create_server((os.environ["MASTER_ADDR"] if main else "127.0.0.1", 0)) as server:
        address = dpjax.host.broadcast_object(server.getsockname())
        link = server.accept()[0] if main else socket.create_connection(address)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    given, received = np.ones((2, nbytes), np.uint8)

    def run(count: int) -> None:
        for _ in range(count):
            sender = threading.Thread(target=link.sendall, args=(given,))
            sender.start()
            link.recv_into(received, nbytes, socket.MSG_WAITALL)
            sender.join()

    return run


def start_up(variant: str) -> float:
    """Seconds for the first steps, with tracing and compiling."""
    return first_seconds[variant]


def forget() -> None:
    runners.clear()
    lowerers.clear()
    shared.clear()


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(runners[variant], dpjax.host.barrier, count)


def program(variant: str) -> str:
    return lowerers[variant]().as_text()


def peak(variant: str) -> float:
    """The compiled step's arguments, results and temporaries, in MB."""
    return peak_bytes(lowerers[variant]().compile()) / 1e6


def modelled(variant: str) -> float:
    """The timeline's milliseconds, for H100s on NVLink."""
    module, devices = parse(lowerers[variant]().compile().as_text()), jax.device_count()
    return 1e3 * play(module, Cluster(CARDS["H100"], devices, devices)).step
