"""The router of a mixture of experts, as both of the mixture's paths compute it.

The router multiplies the residual stream before that is divided by its root mean square, and its
logits are divided instead. So each of its programs needs only its own slice of the stream, and with
few tokens it adds up that slice itself. Its sum is always split, because it has few outputs.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import MixtureWeights
from mtp_jax.ops.pallas import matmul, mosaic, multiply
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, IN_EVERY_WARP, THREADS, Ref, load
from mtp_jax.ops.pallas.weights import kernel_weight
from mtp_jax.ops.residual import LazyResidual, SplitK
from mtp_jax.quant import Layered, one_layer

_LARGEST = 2**31 - 1


class Scored(NamedTuple):
    """The residual stream, and the partial sums of the router and of the shared expert's gate."""

    stream: Float32[Array, "T H"]
    logits: Float32[Array, "splits T padded"]
    gate: Float32[Array, "splits T 1"]


class Placement(NamedTuple):
    """Which choices a device runs."""

    live: Int32[Array, " T"]  # 0 for a padding token.
    first: Int32[Array, " 1"]  # The id of its first expert.


def score(
    stream: LazyResidual, weights: MixtureWeights, numerics: Numerics, interpret: bool
) -> Scored:
    matrices = weights.router, weights.shared_gate
    tokens, width = jax.eval_shape(stream.materialize).shape
    step = min(kernel_weight(matrix).step for matrix in matrices)
    splits = matmul.splits_to_fill(width // step, [matrix.shape[0] for matrix in matrices])
    is_plain = all(isinstance(term, SplitK) and term.scale is None for term in stream.terms)
    if tokens <= mosaic.MIN_TOKENS and is_plain and width // splits % THREADS == 0:
        written = jax.new_ref(lax.empty((tokens, width), jnp.float32))
        x = matmul.Computed((tokens, width), (stream, Layered.of(weights.norm), written), _add_up)
        logits, gate = matmul.project(x, matrices, numerics, splits=splits, interpret=interpret)
        summed = jax.freeze(written)
    else:
        summed = stream.materialize()
        scaled = summed * (1 + one_layer(weights.norm))
        logits, gate = matmul.project(
            scaled, matrices, numerics, splits=splits, interpret=interpret
        )
    padding = (0, 0), (0, 0), (0, -logits.shape[2] % THREADS)
    return Scored(summed, jnp.pad(logits, padding, constant_values=-jnp.inf), gate)


def _add_up(operands: tuple[Ref, ...], tile: Ref, start: Array, is_first: Array) -> None:
    """Fill a program's tile with its slice of the stream. The first to do so also stores that."""
    stream, norm, summed = operands
    columns = pl.ds(start, tile.shape[2])

    def load_term(term: SplitK) -> Array:
        parts = mosaic.planes(term.values)
        return reduce(jnp.add, (load(part.at[:, columns], BY_CHANNEL) for part in parts))

    x = reduce(jnp.add, map(load_term, stream.terms))
    gain = 1 + mosaic.for_each_token(mosaic.layer_of(norm).at[columns], len(x))
    multiply.put(tile, 0, x * gain)

    @pl.when(is_first)
    def _() -> None:
        summed[:, columns] = x


def choose(
    scored: Scored,
    placement: Placement,
    token: Array,
    scale: Float32[Array, ""],
    local_experts: int,
    router: Router,
) -> tuple[list[Array], Callable[[], list[Array]]]:
    """In a kernel, return a token's experts, and a function that gives their routing weights.

    `scale` is the factor of the token's norm. An expert is given by its index among this device's.
    It is -1 if another device holds it, or if the token is padding. The shared expert's weight
    comes last.
    """

    def logits_in(layout: Any) -> Float32[Array, " padded"]:
        parts = (load(part.at[token], layout) for part in mosaic.planes(scored.logits))
        return no_fma(reduce(jnp.add, parts) * scale)

    # Each warp finds the experts by itself. It then waits at no barrier, and one instruction takes
    # the maximum of its integers.
    logits = logits_in(IN_EVERY_WARP)
    padded = len(logits)
    ids = mosaic.plgpu.broadcasted_iota(jnp.int32, (padded,), 0, layout=IN_EVERY_WARP)
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0.0, logits), jnp.int32)
    # These integers sort as the floats do, and a NaN comes first.
    remaining = jnp.where(logits == logits, bits ^ (bits >> 31 & _LARGEST), _LARGEST)
    best = []
    for _ in range(router.count):
        # Mosaic does not use that instruction for a minimum.
        best.append(-jnp.where(remaining == remaining.max(), -ids, -padded).max())
        remaining = jnp.where(ids == best[-1], ~_LARGEST, remaining)

    def local(expert: Array) -> Array:
        local_id = expert - placement.first[0]
        is_local = (placement.live[token] > 0) & (local_id >= 0) & (local_id < local_experts)
        return jnp.where(is_local, local_id, -1)

    def routing_weights() -> list[Array]:
        tops = [jnp.where(ids == expert, logits, -jnp.inf).max() for expert in best]
        weights = [no_fma(jnp.exp(logit - tops[0])) for logit in tops]
        total = sum(weights)
        if not router.renormalise:
            total = no_fma(jnp.exp(logits_in(mosaic.strided(padded)) - tops[0])).sum()
        gate = reduce(jnp.add, (part[token, 0] for part in mosaic.planes(scored.gate)))
        # A NaN must reach the output, even if another device holds its experts.
        shared = jnp.where(total > 0, mosaic.sigmoid(no_fma(gate * scale)), jnp.nan)
        return [*(weight / total for weight in weights), shared]

    return list(map(local, best)), routing_weights
