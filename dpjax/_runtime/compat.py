"""Every use of JAX's private API, and everything that differs between JAX versions."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import backend, core
from jax.interpreters import batching

CALLBACK_LOGGERS = ("jax._src.callback", "jax._src.debugging")
"""The modules that run host callbacks, and log their errors."""

EXECUTING_FRAME = ("jax._src.interpreters.pxla", "__call__", "args")
"""The module and the function that make a compiled program's first call, and its arguments."""

INLINE_WHILE_TRACING: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
"""The value of `jax.jit`'s `inline` that inlines while tracing.

Where `jax.Inline` exists, True inlines only when the program is lowered.
"""

_CUDNN_VERSION = 91500
_VMAPPED = "dpjax_vmapped"
Factors = list[list[Any]]
"""For each of some arrays, a name for each axis along which a kernel may be split, or None."""


def distributed_client() -> Any:
    """The client of the coordinator, which holds its key-value store."""
    from jax._src import distributed

    return distributed.global_state.client


def backends_started() -> bool:
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def bind_gloo(address: str) -> None:
    """Makes Gloo listen on `address`. Left alone, it takes whatever the hostname resolves to."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        gloo = _jax.make_gloo_tcp_collectives(distributed_client(), hostname=address)
        factory = functools.partial(xla_bridge.make_cpu_client, gloo)
        backend.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def has_mutual_tls() -> bool:
    return "mtls_cert_file" in inspect.signature(jax.distributed.initialize).parameters


def cublas_version() -> int | None:
    """The version of the cuBLAS that JAX has loaded, as 130200 for 13.2.0, or None without CUDA."""
    from jax._src.lib import cuda_versions

    return cuda_versions.cublas_get_version() if cuda_versions else None


@functools.cache
def has_compiler_option(name: str, value: Any) -> bool:
    """Whether XLA has this compiler option.

    It renames its options between versions, and refuses those that it does not know.
    """
    try:
        with jax.core.eval_context(), jax.set_mesh(None):
            jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError as error:
        if "No such compile option" not in str(error):
            raise
        return False
    return True


def barriers_stop_fusion() -> bool:
    """Whether an `optimization_barrier` stops fusion on the CPU.

    Older versions remove it before they fuse.
    """
    return jax.__version_info__ >= (0, 12, 1)


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `scan` or another transformation."""
    return type(core.find_top_trace(())).__name__ != "EvalTrace"


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    """Whether the equation has effects, apart from using a mesh axis.

    JAX counts that among the effects, and has no public name for that kind.
    """
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def computes_on_host(eqn: core.JaxprEqn) -> bool:
    """Whether `compute_on` puts the equation on the host.

    jax 0.10 records that in an equation's context.
    """
    return "device_host" in (eqn.params.get("compute_type"), getattr(eqn.ctx, "compute_type", None))


def scan_layout(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def remat_params(eqn: core.JaxprEqn) -> dict[str, Any] | None:
    """The jaxpr and options of a `jax.checkpoint`, which `JAX_REMAT3=1` traces to another form."""
    if eqn.primitive is core.primitives.remat_p:
        return eqn.params
    params = high_level_params(eqn, "RematTraced")
    return params and {"prevent_cse": True} | params  # jax 0.10.2 has no such option.


def custom_call(eqn: core.JaxprEqn) -> tuple[str, Any] | None:
    """For a function with a custom derivative, "jvp" or "vjp", and its primal's jaxpr.

    `JAX_CUSTOM_JVP3=1` and `JAX_CUSTOM_VJP3=1` trace it to another form.
    """
    for kind in ("jvp", "vjp"):
        if eqn.primitive is getattr(core.primitives, f"custom_{kind}_call_p"):
            return kind, eqn.params["call_jaxpr"]
        if params := high_level_params(eqn, f"Custom{kind.upper()}Traced"):
            return kind, params["traced"].jaxpr
    return None


def high_level_params(eqn: core.JaxprEqn, name: str) -> dict[str, Any] | None:
    """The equation's parameters if it is the high-level primitive `name`, or else None.

    JAX traces all of those to one primitive.
    """
    inner: Any = eqn.params.get("_prim")
    return inner.params if type(inner).__name__ == name else None


def hidden_jaxprs(eqn: core.JaxprEqn) -> list[Any]:
    """The jaxprs of a high-level primitive, which `jaxprs_in_params` does not find."""
    params = getattr(eqn.params.get("_prim"), "params", {})
    found = (getattr(value, "jaxpr", value) for value in params.values())
    return [jaxpr for jaxpr in found if hasattr(jaxpr, "eqns")]


def expansion(eqn: core.JaxprEqn) -> Any:
    """The jaxpr of a high-level primitive that stands for a function such as `jnp.ldexp`."""
    inner: Any = eqn.params.get("_prim")
    if type(inner).__name__ not in ("CustomRoot", "Einsum", "Frexp", "Ldexp"):
        return None

    def expand(*args: Any) -> list[Any]:
        return jax.tree.leaves(inner.expand(*inner.in_tree.unflatten(args)))

    return jax.make_jaxpr(expand)(*(v.aval for v in eqn.invars))


def callback_vmaps(eqn: core.JaxprEqn) -> int:
    """How many `vmap`s gave a callback or an FFI call a leading axis, under `tracing_a_loss`."""
    # A sequential one is inside a loop, where it has gained no axis.
    if eqn.params.get("vmap_method") not in ("expand_dims", "broadcast_all"):
        return 0
    return str(eqn.source_info.name_stack).count(_VMAPPED)


def pallas_vmapped_axes(eqn: core.JaxprEqn) -> tuple[Factors, Factors]:
    """For a Pallas kernel's operands and results, the axis of its grid that `vmap` maps them to."""
    grid = eqn.params["grid_mapping"]

    def axes(mapping: Any) -> list[Any]:
        index_map = getattr(mapping.index_map_jaxpr, "jaxpr", mapping.index_map_jaxpr)
        mapped = {id(index_map.invars[axis]): axis for axis in grid.vmapped_dims}
        return [mapped.get(id(index)) for index in index_map.outvars]

    blocks = list(map(axes, grid.block_mappings))
    # The bounds of a dynamic grid and the prefetched scalars come first, and have no blocks.
    scalars = [[None] * v.aval.ndim for v in eqn.invars[: len(eqn.invars) - grid.num_inputs]]  # type: ignore[attr-defined]
    return scalars + blocks[: grid.num_inputs], blocks[grid.num_inputs :]


def partitioning_factors(eqn: core.JaxprEqn) -> tuple[Factors, Factors] | None:
    """The axes along which a `custom_partitioning` may be split, from its `sharding_rule`.

    It is None if that rule is absent or a function.
    """
    rule: Any = eqn.params.get("sharding_rule")
    if not hasattr(rule, "operand_mappings"):
        return None
    mixed = {*rule.need_replication_factors, *rule.permutation_factors}

    def factors(mapping: Any, atom: Any) -> list[Any]:
        names = [x if isinstance(x, str) and x not in mixed else None for x in mapping]
        if not (mapping and mapping[0][0] == "…"):
            return names
        # An ellipsis stands for any number of leading axes.
        return [(mapping[0], i) for i in range(atom.aval.ndim - len(names) + 1)] + names[1:]

    operands = list(map(factors, rule.operand_mappings, eqn.invars))
    return operands, list(map(factors, rule.result_mappings, eqn.outvars))


@contextlib.contextmanager
def replacing(module: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """In this thread, the module's function `name` becomes `replacement(original, ...)`."""
    original, threads = getattr(module, name), {threading.get_ident()}

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(module, name, wrapper)
    try:
        yield
    finally:
        threads.clear()  # Another thread may put the wrapper back, and it must then do nothing.
        setattr(module, name, original)


@contextlib.contextmanager
def absent_cudnn(compute_capability: tuple[int, int]) -> Iterator[None]:
    """In this thread, cuDNN's attention traces and compiles for a GPU that is not there.

    JAX would ask the driver about the GPU, and XLA would ask cuDNN to plan any kernel that it knows
    by name. So the kernel's name gets a prefix, and the program can be read and not run.
    """
    from jax._src.cudnn import fused_attention_stablehlo as fused

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    answers: dict[str, Callable[..., Any]] = {
        "check_cudnn_version": lambda _: _CUDNN_VERSION,
        "check_compute_capability": lambda _, least: version(least) <= compute_capability,
        "is_cuda_compute_capability_equal": lambda _, own: version(own) == compute_capability,
        "get_custom_call_name": lambda name_of, *args, **named: "absent" + name_of(*args, **named),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(replacing(fused, name, answer))
        yield


def lowering_with_two_meshes() -> contextlib.AbstractContextManager[None]:
    """In this thread, a program on two meshes may have callbacks and kernels inside `shard_map`.

    JAX looks for one mesh to partition such operations over, and refuses a program that has two, as
    under hybrid sharding. Inside `shard_map` there is nothing left to partition.
    """
    from jax._src import dispatch, shard_map

    def outside_shard_map(needs_devices: Callable[[Any], bool], jaxpr: Any) -> bool:
        eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive is not shard_map.shard_map_p]
        return needs_devices(jaxpr.replace(eqns=eqns))

    return replacing(dispatch, "jaxpr_has_prim_requiring_devices", outside_shard_map)


@contextlib.contextmanager
def tracing_a_loss(axis: str) -> Iterator[None]:
    """Two changes to JAX for which it has no switch. They change nothing for other code.

    Where `axis` is mapped, `lax.with_sharding_constraint` returns its argument. JAX would refuse it
    there before it reaches the trace, from which it could be removed. Under plain `jit`, it does so
    for a constraint that does not fit dpjax's mesh.

    `vmap` puts callbacks and FFI calls in a named scope. Nothing else in a trace tells such a call
    from one that was written for the whole batch, and may mix its rows.
    """
    batchers = batching.fancy_primitive_batchers
    callbacks = "ffi_call", "io_callback", "pure_callback"
    rules = {x: rule for x, rule in batchers.items() if x.name in callbacks}

    def unless_mapped(constrain: Any, x: Any, shardings: Any) -> Any:
        with contextlib.suppress(NameError):
            jax.lax.axis_size(axis)
            return x
        with contextlib.suppress(ValueError):
            return constrain(x, shardings)
        return x

    def in_scope(rule: Any, axis_data: Any, args: Any, dims: Any, **params: Any) -> Any:
        adds_axis = any(dim is not None for dim in dims)
        with jax.named_scope(_VMAPPED) if adds_axis else contextlib.nullcontext():
            return rule(axis_data, args, dims, **params)

    # A second scope would count as a second `vmap`, so a rule that has one is left alone.
    plain = {x: rule for x, rule in rules.items() if getattr(rule, "__name__", "") != _VMAPPED}
    for primitive, rule in plain.items():
        batchers[primitive] = scoped = functools.partial(in_scope, rule)
        scoped.__name__ = _VMAPPED  # type: ignore[attr-defined]
    try:
        with replacing(jax.lax, "with_sharding_constraint", unless_mapped):
            yield
    finally:
        batchers.update(plain)
