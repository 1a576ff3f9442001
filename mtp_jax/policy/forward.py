"""The policy's forward pass. Layers of one kind share a loop, and are recomputed for the gradient.

The engine's loops index one stack of all the layers' weights, for which JAX would add up a gradient
of the whole stack at every turn. Here each loop scans over its own weights instead.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.checkpoint.place import weight_spec
from mtp_jax.config import ModelConfig
from mtp_jax.engine.custom_programs import Setup
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Weights, assemble_part
from mtp_jax.model.stacks import LayerCursor, longest_repeat
from mtp_jax.policy import engine_ops
from mtp_jax.policy.batch import Blocks
from mtp_jax.policy.scores import Scored, scores
from mtp_jax.quant.trainable import LowRank


class Loop(NamedTuple):
    """The layers of `body`, and then those that are a `period` later, so many `times` in all."""

    period: int
    times: int
    body: "Plan"


Plan = tuple[int | Loop, ...]
"""The layers in order. A number stands for that layer in the first turn of every loop around it."""


def plan_of(kinds: Sequence[Any], first: int = 0) -> Plan:
    if not kinds:
        return ()
    period, times = longest_repeat(kinds)
    head = Loop(period, times, plan_of(kinds[:period], first)) if times > 1 else first
    return head, *plan_of(kinds[period * times :], first + period * times)


def in_loops(plan: Plan, weights: Mapping[str, Any], stack: Callable[..., Any]) -> dict[str, Any]:
    """Put each layer's weight under the path of its first turn, with an axis for each loop.

    `stack(entries, shape)` makes one value of the weights of all the turns.
    """
    grouped = {path: x for path, x in weights.items() if not path.startswith("layers.")}
    for first, (layers, shape) in _turns(plan).items():
        for name in _within(weights, first):
            entries = [weights[f"layers.{layer}.{name}"] for layer in layers]
            grouped[f"layers.{first}.{name}"] = stack(entries, shape) if shape else entries[0]
    return grouped


def stacked(entries: Sequence[Any], shape: tuple[int, ...]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs).reshape(*shape, *xs[0].shape), *entries)


def places_in_loops(plan: Plan) -> dict[int, tuple[int, int]]:
    """For each layer, the first of its loops' layers, and its own index among them."""
    turns = _turns(plan).items()
    return {one: (first, at) for first, (layers, _) in turns for at, one in enumerate(layers)}


def _turns(plan: Plan) -> dict[int, tuple[list[int], tuple[int, ...]]]:
    """For each layer in the plan, all the layers that it stands for, and the sizes of its loops."""
    found: dict[int, tuple[list[int], tuple[int, ...]]] = {}
    for part in plan:
        if isinstance(part, int):
            found[part] = [part], ()
            continue
        for first, (layers, shape) in _turns(part.body).items():
            every = [one + turn * part.period for turn in range(part.times) for one in layers]
            found[first] = every, (part.times, *shape)
    return found


def _within(weights: Mapping[str, Any], layer: int) -> dict[str, Any]:
    prefix = f"layers.{layer}."
    return {path.removeprefix(prefix): x for path, x in weights.items() if path.startswith(prefix)}


def loop_spec(plan: Plan, path: str) -> jax.P:
    """How a weight is partitioned once it has the axes of its loops."""
    layer = int(path.split(".")[1]) if path.startswith("layers.") else None
    depth = 0 if layer is None else len(_turns(plan)[layer][1])
    return jax.P(*[None] * depth, *weight_spec(path)) if weight_spec(path) else jax.P()


def forward(
    setup: Setup,
    plan: Plan,
    prepare: Callable[[Any], Any],
    weights: Weights,
    blocks: Blocks,
    most_blocks: int,
    temperature: Float32[Array, ""] | None,
    with_entropy: bool,
) -> tuple[Scored, Float32[Array, "T H"]]:
    """Score the token after each, and also return the hidden states.

    `weights` are `in_loops`. `prepare` finishes one, when its layer is about to run.
    """

    def on_device(weights: Weights, blocks: Blocks, temperature: Any) -> tuple[Scored, Array]:
        context = partial(engine_ops.context, setup, most_blocks=most_blocks)
        ctx = context(blocks)
        outer = {path: prepare(x) for path, x in weights.items() if not path.startswith("layers.")}
        model = assemble_part(setup.config, outer)
        tokens = blocks.tokens.ravel()
        layers = _Layers(setup.config, prepare, context)
        stream = layers.run(plan, weights, model.embed(tokens, ctx), blocks)
        hidden = model.norm(stream, ctx)
        table: Any = model.output_matrix
        following = jnp.roll(jnp.where(blocks.is_live.ravel(), tokens, -1), -1)
        return scores(setup, with_entropy, hidden, table, following, temperature), hidden

    if setup.mesh is None:
        return on_device(weights, blocks, temperature)
    specs = {path: _specs(loop_spec(plan, path), weight) for path, weight in weights.items()}
    return jax.shard_map(
        on_device,
        mesh=setup.mesh,
        in_specs=(specs, jax.P(), jax.P()),
        out_specs=jax.P(),
        check_vma=False,
    )(weights, blocks, temperature)


def _specs(spec: jax.P, weight: Any) -> Any:
    """One factor of an adapter is partitioned as its matrix is, and the other is replicated."""

    def of_part(part: Any) -> Any:
        if not isinstance(part, LowRank):
            return spec
        by_output = len(spec) == part.a.ndim - 1
        nothing: Any = jax.P()
        return LowRank(nothing, spec) if by_output else LowRank(spec, nothing)  # type: ignore[arg-type]

    return jax.tree.map(of_part, weight, is_leaf=lambda part: isinstance(part, LowRank))


class _Layers(NamedTuple):
    """Runs the layers of a plan on one device."""

    config: ModelConfig
    prepare: Callable[[Any], Any]
    context: Callable[[Blocks], ForwardContext]

    def run(
        self,
        plan: Plan,
        weights: Weights,
        stream: Float32[Array, "T H"],
        blocks: Blocks,
        loops: tuple[tuple[int, Array], ...] = (),
    ) -> Float32[Array, "T H"]:
        def one_turn(loop: Loop, stream: Array, scanned: Any) -> tuple[Array, None]:
            turn, own = scanned
            return self.run(loop.body, own, stream, blocks, (*loops, (loop.period, turn))), None

        for part in plan:
            prefixes = tuple(f"layers.{first}." for first in _turns((part,)))
            own = {path: weight for path, weight in weights.items() if path.startswith(prefixes)}
            if isinstance(part, int):
                layer = partial(self._layer, part, [period for period, _ in loops])
                stream = _recomputed(layer, own, stream, blocks, [turn for _, turn in loops])
            else:
                stream, _ = lax.scan(partial(one_turn, part), stream, (jnp.arange(part.times), own))
        return stream

    def _layer(
        self,
        number: int,
        periods: list[int],
        weights: Weights,
        stream: Float32[Array, "T H"],
        blocks: Blocks,
        turns: list[Array],
    ) -> Any:
        model = assemble_part(self.config, {path: self.prepare(x) for path, x in weights.items()})
        cursor = LayerCursor(number, tuple(zip(periods, turns, strict=True)))
        return model.layers[number](stream, replace(self.context(blocks), layer=cursor))


def _recomputed(
    layer: Callable[..., Array], weights: Weights, stream: Array, blocks: Blocks, turns: list[Array]
) -> Array:
    """Like `jax.checkpoint`, which refuses the callbacks with which kernels are interpreted."""

    def first_pass(weights: Weights, stream: Array, blocks: Blocks, turns: list[Array]) -> Array:
        # JAX moves whatever is constant out of a differentiated loop, and fails if that is a
        # kernel's mutable array. It leaves a branch whole, so the layer is one that always runs.
        run = partial(layer, weights, stream, blocks, turns)
        return lax.cond(sum(turns) >= 0, run, lambda: stream) if turns else run()

    def backward(inputs: Any, cotangent: Array) -> Any:
        # The barrier keeps XLA from reusing the first pass's values, and so from holding them.
        weights, stream, *rest = inputs
        stream, cotangent = lax.optimization_barrier((stream, cotangent))
        return jax.vjp(layer, weights, stream, *rest)[1](cotangent)

    run = jax.custom_vjp(layer)
    run.defvjp(lambda *inputs: (first_pass(*inputs), inputs), backward)
    return run(weights, stream, blocks, turns)
