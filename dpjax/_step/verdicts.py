"""What the user is told about a step's memory: what was chosen, or why nothing fits."""

import math
from typing import Any

from dpjax._core.sizes import readable
from dpjax._core.trees import PyTree, listing
from dpjax._inspect.explain import Explanation, described
from dpjax._inspect.hlo import collectives_of, parse
from dpjax._inspect.imagined import MOST_GPUS
from dpjax._inspect.kernel_time import total_flops
from dpjax._inspect.timeline import play
from dpjax._memory import estimate
from dpjax._step.candidates import Candidates
from dpjax._step.options import Choice, Options
from dpjax._step.plan import StepPlan, gradient_bytes, state_bytes, unsharded_bytes


def changes(options: Options, choice: Choice) -> str:
    """The keywords in which `choice` differs from the user's options, as Python."""
    own, chosen = options.keywords(), options.choosing(choice).keywords()
    text = ", ".join(f"{name}={x!r}" for name, x in chosen.items() if x != own[name])
    return text.replace("'", '"')


def refusal(candidates: Candidates, choice: Choice) -> str:
    """Why the leanest plan does not fit, and what would."""
    options, kinds = candidates.options, candidates.memory(choice)
    limit, devices = options.memory, options.mesh.size
    parts = ", ".join(f"{readable(size)} of {kind}" for kind, size in kinds.items() if size)
    buffers = ("{}, {}, at {}".format(*described(x)) for x in _largest(candidates, choice, 3))
    plan = f"Even with {chosen}, it" if (chosen := changes(options, choice)) else "It"
    return (
        f"this step does not fit in {readable(limit)} on each of {devices} devices. {plan} "
        f"needs {readable(sum(kinds.values()))}: {parts}. Its largest buffers are:"
        f"{listing(buffers)}{_advice(candidates, choice, kinds)}"
    )


def _advice(candidates: Candidates, choice: Choice, kinds: dict[str, int]) -> str:
    """How many GPUs would do for a step that needs these `kinds` of memory."""
    options = candidates.options
    devices, rows = options.mesh.size, -(-candidates.rows // choice.accumulate)
    plan = candidates.plan(choice.layout)
    weights = kinds["parameters"] + kinds["gradients"]
    total = unsharded_bytes(plan, weights, kinds["optimizer state"])

    def needs(count: int) -> float:
        share = max(1, rows * devices / count) / rows
        return total / count + share * kinds["activations"] + kinds["inputs"]

    doublings = range(plan.shards_params, (MOST_GPUS // devices).bit_length())
    counts = (devices << n for n in doublings)
    enough = next((n for n in counts if needs(n) <= options.memory), None)
    pinned = sorted(options.keywords().keys() - options.unset)
    more = f" dpjax may not choose {' or '.join(pinned)}, which you set." if pinned else ""
    if enough is None:
        return (
            "No number of GPUs would do, since one row's activations and the inputs are too "
            f"large. Use shorter rows, a narrower model or larger GPUs.{more}"
        )
    return f"With shard_params=True, about {enough} such GPUs would do.{more}"


def explanation(candidates: Candidates, choice: Choice) -> Explanation:
    """What `explain` returns for a choice."""
    options = candidates.options
    module, limit = parse(candidates.compiled(choice).as_text() or ""), options.memory
    timeline = play(module, candidates.cluster) if candidates.cluster else None
    kinds, mesh = candidates.memory(choice), options.mesh
    peak, fits = sum(kinds.values()), not limit or candidates.peak(choice) <= limit
    verdict = f"A step on {mesh.size} x {mesh.devices.flat[0].device_kind}"
    if not fits:
        verdict += f" does not fit. {_advice(candidates, choice, kinds)}"
    else:
        verdict += " fits." if limit else ", with no limit on its memory."
    verdict += f"\nPeak memory of each device: {readable(peak)}"
    verdict += f" of {readable(limit)}." if limit else "."
    if chosen := changes(options, choice):
        verdict += f"\ndpjax chose {chosen}." if fits else f"\nThat is with {chosen}."
    figures = fits, peak, kinds, total_flops(module), timeline.step if timeline else None
    return Explanation(
        *figures,
        options.choosing(choice).keywords(),
        verdict,
        tuple(_largest(candidates, choice, 5)),
        candidates.traced(choice)[1].summary,
        collectives_of(module),
        timeline,
    )


def state_too_large(options: Options, plan: StepPlan, optimizer: Any, params: PyTree) -> str:
    """Why `init` refuses a state that is too large by itself."""
    weights, moments = state_bytes(plan, optimizer, params)
    limit, whole = options.memory, unsharded_bytes(plan, weights + gradient_bytes(plan), moments)
    # A quarter of the memory is left for activations.
    enough = max(options.mesh.size, 1 << math.ceil(math.log2(whole / (0.75 * limit))))
    return (
        f"the state does not fit in {readable(limit)} on each of {options.mesh.size} devices. Each "
        f"would store {readable(weights)} of parameters and {readable(moments)} of optimizer "
        f"state. With shard_params=True, about {enough} such GPUs would do."
    )


def _largest(candidates: Candidates, choice: Choice, count: int) -> list[estimate.Buffer]:
    return sorted(candidates.buffers(choice), key=lambda x: -x.nbytes)[:count]
