"""Routed experts, a tile of one expert's tokens at a time, in both directions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.gradients.matmul import Matmuls, linear
from mtp_jax.quant import Matrix
from mtp_jax.quant.trainable import Trainable

_HEIGHTS = 32, 64, 128, 256, 512


def routed_experts(
    matmuls: Matmuls,
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
) -> Float32[Array, "T H"]:
    """A choice outside the stacks, as of another device's expert, adds nothing."""
    experts = Trainable.of(gate_up), Trainable.of(down)
    return _experts(matmuls, x, experts, routing_weights, chosen)


def _expert(matmuls: Matmuls, rows: Array, own: tuple[Trainable, Trainable], scale: Array) -> Array:
    gate, up = jnp.split(linear(matmuls, rows, own[0]), 2, axis=-1)
    return linear(matmuls, jax.nn.silu(gate) * up * scale[:, None], own[1])


def _over_tiles(experts: Any, chosen: Array, step: Callable[..., Any], start: Any) -> Any:
    """Fold `step(expert, its weights, choices, carry)` over tiles of choices.

    The choices index `chosen.ravel()`. Those that only fill a tile are past its end.
    """
    count = experts[0].shape[0]
    height = next((size for size in _HEIGHTS if size * count >= chosen.size), _HEIGHTS[-1])
    wanted = jnp.where((chosen >= 0) & (chosen < count), chosen, count).ravel()
    wanted, order = lax.sort_key_val(wanted, jnp.arange(chosen.size))
    wanted, order = jnp.pad(wanted, (0, height), constant_values=count), jnp.pad(order, (0, height))

    def one_tile(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        at, so_far = carry
        expert = wanted[at]
        is_own = lax.dynamic_slice_in_dim(wanted, at, height) == expert
        choices = jnp.where(is_own, lax.dynamic_slice_in_dim(order, at, height), chosen.size)
        own = jax.tree.map(lambda stack: stack[expert], experts)
        return at + is_own.sum(), step(expert, own, choices, so_far)

    return lax.while_loop(lambda carry: wanted[carry[0]] < count, one_tile, (jnp.int32(0), start))[
        1
    ]


def _rows(x: Array, indices: Array) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _experts(matmuls: Matmuls, x: Array, experts: Any, weights: Array, chosen: Array) -> Array:
    def add(_: Array, own: Any, choices: Array, out: Array) -> Array:
        tokens = choices // chosen.shape[1]
        result = _expert(matmuls, _rows(x, tokens), own, _rows(weights.ravel(), choices))
        return out.at[tokens].add(result, mode="drop")

    return _over_tiles(experts, chosen, add, jnp.zeros_like(x))


def _forward(matmuls: Matmuls, *inputs: Any) -> tuple[Array, Any]:
    return _experts(matmuls, *inputs), inputs


def _backward(matmuls: Matmuls, saved: Any, cotangent: Array) -> tuple[Any, ...]:
    x, experts, weights, chosen = saved

    def add(expert: Array, own: Any, choices: Array, carry: Any) -> Any:
        of_x, of_sources, of_weights = carry
        tokens = choices // chosen.shape[1]
        inputs = _rows(x, tokens), own, _rows(weights.ravel(), choices)
        _, pull = jax.vjp(partial(_expert, matmuls), *inputs)
        of_rows, of_own, of_scale = pull(_rows(cotangent, tokens))
        more = [one.source for one in of_own]
        return (
            of_x.at[tokens].add(of_rows, mode="drop"),
            jax.tree.map(lambda total, part: total.at[expert].add(part), of_sources, more),
            of_weights.at[choices].set(of_scale, mode="drop"),
        )

    zeros = jax.tree.map(jnp.zeros_like, (x, [one.source for one in experts], weights.ravel()))
    of_x, of_sources, of_weights = _over_tiles(experts, chosen, add, zeros)
    nothing: Any = None
    of_experts = tuple(Trainable(nothing, source) for source in of_sources)
    return of_x, of_experts, of_weights.reshape(weights.shape), None


_experts.defvjp(_forward, _backward)
