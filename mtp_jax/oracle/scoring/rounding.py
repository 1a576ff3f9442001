"""Imitates the rounding of a lower-precision engine, to show how far correct logits can stray.

It is the engine's float32 prefill, with values rounded wherever such an engine would store them or
feed them to a matmul.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.custom_programs import Cache, PrefillBatch, Setup, State, program
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import Routing, UnfusedOps
from mtp_jax.model.network import Weights, assemble
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import saturated
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, DeltaInputs, GatedNorm, Projections
from mtp_jax.ops.delta_rule import DeltaBlocks
from mtp_jax.ops.dense import look_up, tree_sum
from mtp_jax.ops.native import backend as native
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.oracle.scoring.precision import BLOCK_CACHES, PRECISIONS, Precision
from mtp_jax.oracle.scoring.routing import Follower
from mtp_jax.quant import Layered, Matrix, QuantizedWeight, one_layer
from mtp_jax.quant.panels import Halves, PanelWeight

# An error of 11% in a matmul's inputs moves its result as far as that error in its weights would,
# which is what 4 bits give. Rounding the inputs needs no second copy of the weights.
_COARSE_BITS = 1
_GRIDS = 1.0, 1.37
_NEAR_TIE = 2.0  # In standard deviations of a token's router logits, for each unit of rounding.
_LEAST_TIE = 3e-5
_BFLOAT16_BITS = 7
_BITS_IN_BLOCKS = {"int8": 5, "fp4": 2}  # Mantissa bits that would give about the same errors.
_GGML_BLOCK, _GGML_SUPERBLOCK, _NVFP4_BLOCK = 32, 256, 16

Result = TypeVar("Result")
States = tuple[Float32[Array, "Hv K V"], ...]


class Rounding(struct.PyTreeNode):
    """One way to round. Most fields are arrays, so that few programs serve all the ways."""

    stored: Int32[Array, ""]  # Mantissa bits of stored values.
    read: Int32[Array, ""]  # Mantissa bits of a matmul's inputs.
    last: Int32[Array, ""]  # The same for the output matrix.
    grid: Float32[Array, ""]  # Values are scaled by this to be rounded, which varies the errors.
    tie: Float32[Array, ""]  # Experts whose router logits are closer than this are nearly tied.
    fp8_cache: Bool[Array, ""]
    # Whether bfloat16 holds what a matmul reads, so that the faster matmul will do.
    is_narrow: bool = struct.field(pytree_node=False)
    blocks: str | None = struct.field(pytree_node=False)  # "int8" or "fp4", as in `PRECISIONS`.
    largest_cached: int | None = struct.field(pytree_node=False)  # From `BLOCK_CACHES`.

    def to(self, bits: Array, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Round `x` to this many bits of mantissa."""
        dropped = 23 - bits
        code = lax.bitcast_convert_type(x * self.grid, jnp.int32) + (1 << (dropped - 1))
        return lax.bitcast_convert_type(code & -1 << dropped, jnp.float32) * (1 / self.grid)

    def as_stored(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self.to(self.stored, x)

    def as_read(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T n"]:
        return self.to(self.read, self.as_quantised(x, weight))

    def as_quantised(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T n"]:
        """Quantise `x` in blocks, if the engine does that to the inputs of this matrix."""
        weight = weight.stack if isinstance(weight, Layered) else weight
        weight = weight.first if isinstance(weight, Halves) else weight
        if not self.blocks or not isinstance(weight, QuantizedWeight):
            return x
        if self.blocks == "fp4":
            return self._in_blocks(x, _NVFP4_BLOCK, 6, _nearest_e2m1)
        is_k_quant = isinstance(weight, PanelWeight) and "subscale" in weight.layout.places
        return self._in_blocks(x, _GGML_SUPERBLOCK if is_k_quant else _GGML_BLOCK, 127, jnp.round)

    def as_cached(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Round a key or a value. The scale of an FP8 cache is taken to be 1."""
        if self.largest_cached:
            return self._in_blocks(x, _GGML_BLOCK, self.largest_cached, jnp.round)
        in_fp8 = saturated(x * self.grid).astype(jnp.float8_e4m3fn).astype(jnp.float32) / self.grid
        return jnp.where(self.fp8_cache, in_fp8, self.as_stored(x))

    def _in_blocks(
        self, x: Array, width: int, largest: int, nearest: Callable[[Array], Array]
    ) -> Array:
        """Scale each block so that its largest value is about `largest`, and round it."""
        blocks = x.reshape(*x.shape[:-1], -1, math.gcd(width, x.shape[-1]))
        scale = jnp.abs(blocks).max(-1, keepdims=True) * self.grid**0.1 / largest + 1e-30
        return (nearest(blocks / scale) * scale).reshape(x.shape)

    def route(self, router_logits: Float32[Array, "T E"], count: int) -> Routing:
        """Choose the top-k experts, but give a nearly tied last place to a third expert.

        Giving it to the runner-up would change nothing where rounding has already swapped the two.
        """
        experts = router_logits.shape[1]
        best, chosen = lax.top_k(router_logits, min(count + 2, experts))
        if count < experts:
            tied = best[:, count - 1] - best[:, count] < self.tie * router_logits.std(1)
            last = jnp.where(tied, chosen[:, -1], chosen[:, count - 1])
            chosen = chosen.at[:, count - 1].set(last)
        return best[:, :count], chosen[:, :count]


def _nearest_e2m1(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    step = jnp.where(jnp.abs(x) < 2, 0.5, jnp.where(jnp.abs(x) < 4, 1, 2))
    return jnp.round(x / step) * step


def roundings(precision: Precision) -> list[Rounding]:
    """Two ways to round: plainly, and on another grid with every near-tie between experts upset."""
    stored, read = PRECISIONS[precision.dtype]
    blocks = precision.dtype if precision.dtype in _BITS_IN_BLOCKS else None
    ties = 0.0, max(_NEAR_TIE * 2.0 ** -_BITS_IN_BLOCKS.get(precision.dtype, read), _LEAST_TIE)
    bits = (
        (stored, _COARSE_BITS, _COARSE_BITS) if precision.coarse_weights else (stored, read, stored)
    )
    fixed = read <= _BFLOAT16_BITS, blocks, BLOCK_CACHES.get(precision.cache)
    fp8_cache = np.bool_(precision.cache == "fp8")
    ways: list[list[Any]] = [
        [*map(np.int32, bits), np.float32(grid), np.float32(tie), fp8_cache, *fixed]
        for grid, tie in zip(_GRIDS, ties, strict=True)
    ]
    return [Rounding(*way) for way in ways]


def finest_rounding() -> Rounding:
    """It changes the logits no more than another order of sums would."""
    return roundings(Precision("float32"))[0]


def run_rounded(
    cache: Cache,
    forward: Callable[[ForwardContext], Result],
    rounding: Rounding,
    decoded: Bool[Array, "N L"],
) -> tuple[Cache, Result]:
    """Like `cache.run`. `decoded` marks the tokens that the other engine would run in decode."""
    ops = rounded_ops(cache.setup, cache.rows.live, rounding)
    return cache.run(
        lambda ctx: forward(replace(ctx, ops=ops)),
        attention=partial(rounded_attention, rounding),
        deltanet=partial(_rounded_deltanet, rounding, decoded),
    )


def _rounded_prefill(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: PrefillBatch,
    rounding: Rounding,
    prompt_lengths: Int32[Array, " N"],
    routes: Int32[Array, "T layers R"] | None,
) -> tuple[State, tuple[Float32[Array, "N L H"], Float32[Array, "N L mixtures"] | None]]:
    """Return the hidden states under `rounding`, and the shortfalls of any `routes`.

    `prompt_lengths` has one entry for each block.
    """
    rows = batch.rows()
    model = assemble(setup.config, weights)
    follower = Follower(setup.config, routes)
    cache, hidden = run_rounded(
        Cache(setup, rows, state.pages, state.slots.deltanet),
        lambda ctx: model.hidden(batch.tokens.ravel(), follower.context(ctx)),
        rounding,
        decoded=rows.positions >= prompt_lengths[:, None] - 1,
    )
    hidden = rounding.to(rounding.last, rounding.as_quantised(hidden, model.output_matrix))
    return state.with_cache(cache), jax.tree.map(rows.by_row, (hidden, follower.shortfalls))


rounded_prefill = program(_rounded_prefill, stateful=True)


def delta_token(
    state: Float32[Array, "Hv K V"], x: DeltaInputs
) -> tuple[Float32[Array, "Hv K V"], Float32[Array, "Hv V"]]:
    """Apply the delta rule for one token. Return the new state, and what the token reads."""
    group = len(x.v) // len(x.k)
    q = jnp.repeat(x.q, group, axis=0)[:, :, None]
    k = jnp.repeat(x.k, group, axis=0)[:, :, None]
    state *= jnp.exp(x.log_decay)[:, None, None]
    state += k * (x.beta[:, None] * (x.v - (state * k).sum(1)))[:, None]
    return state, (state * q).sum(1)


def rounded_ops(setup: Setup, live: Bool[Array, "N L"], rounding: Rounding) -> UnfusedOps:
    numerics = Numerics(exact=not rounding.is_narrow)

    def linear(x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        on_grid = rounding.as_read(x, weight) * rounding.grid
        return rounding.as_stored(
            setup.kernels.linear(on_grid, weight, numerics) * (1 / rounding.grid)
        )

    def experts(
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        x = rounding.as_read(x, gate_up)
        routing_weights = rounding.as_stored(routing_weights)
        chosen, is_local = setup.collectives.local_rows(chosen, down.shape[0])
        wanted = is_local & live.reshape(-1, 1)
        out = setup.kernels.routed_experts(
            x, gate_up, down, chosen, routing_weights, wanted, setup.numerics
        )
        # Rounding the result stands in for rounding between an expert's two matmuls.
        return rounding.as_read(out, down)

    def add(stream: Float32[Array, "T H"], update: Residual) -> Float32[Array, "T H"]:
        return rounding.as_stored(stream + materialize(update))

    class Rounded(UnfusedOps):
        def delta_output(self, norm: GatedNorm, weight: Matrix) -> Float32[Array, "T H"]:
            gain = rounding.as_stored(one_layer(norm.gain))
            return super().delta_output(norm.replace(gain=gain), weight)

    return Rounded(tree_sum, look_up, linear, experts, rounding.route, add)


def rounded_attention(
    rounding: Rounding, cache: Cache, layer: LayerCursor, gates: AttentionGates, x: Heads
) -> tuple[Cache, Float32[Array, "T Hq D"]]:
    cached = rounding.as_cached
    q, k, v = gates.inputs(x, tree_sum)
    scale = q.shape[-1] ** -0.5
    rows = cache.rows
    cache = cache.with_kv(layer, cached(k), cached(v))
    out = cache.setup.kernels.paged_attention(
        rows.by_row(cached(q / scale) * scale),  # Some kernels multiply FP8 by FP8.
        cache.pages,
        cache.kv_index(layer),
        rows.tables,
        rows.starts,
        rows.lengths,
        0,
        cache.setup.numerics,
    )
    return cache, gates.output(rounding.as_stored(out.reshape(q.shape)), x)


def _rounded_deltanet(
    rounding: Rounding,
    decoded: Bool[Array, "N L"],
    cache: Cache,
    layer: LayerCursor,
    gates: DeltaGates,
    x: Projections,
) -> tuple[Cache, Float32[Array, "T Hv V"]]:
    """A decoding engine rounds its recurrent state after each token."""
    store = rounding.as_stored
    gates = gates.replace(
        log_rate=store(one_layer(gates.log_rate)), dt_bias=store(one_layer(gates.dt_bias))
    )
    x = jax.tree.map(cache.rows.by_row, x)
    deltanet, history = cache.deltanet.carry_conv(cache.rows, cache.state_index(layer), x.qkv)
    inputs = jax.tree.map(store, gates.inputs(history, x, tree_sum))

    if cache.setup.kernels.native and native.has_delta_kernels(deltanet.recurrent_state):
        rows = cache.rows
        state, out = native.rounded_delta_scan(
            deltanet.recurrent_state,
            cache.state_index(layer),
            DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots),
            inputs.replace(v=inputs.v * rounding.grid),  # That scales the state, and what is read.
            jnp.where(decoded, 23 - rounding.stored, 0),
        )
        cache = replace(cache, deltanet=deltanet.replace(recurrent_state=state))
        return cache, store(out.reshape(-1, *out.shape[2:]) * (1 / rounding.grid))

    def one_token(states: States, token: tuple[DeltaInputs, Array]) -> tuple[States, Array]:
        x, is_decoded = token
        state, read = delta_token(states[0], x)
        return (jnp.where(is_decoded, store(state), state),), read

    cache, out = scan_tokens(replace(cache, deltanet=deltanet), layer, one_token, inputs, decoded)
    return cache, store(out)


def scan_tokens(
    cache: Cache,
    layer: LayerCursor,
    one_token: Callable[..., Any],
    inputs: DeltaInputs,
    marks: Any,
    other_slots: tuple[int, ...] = (),
) -> tuple[Cache, Float32[Array, "T Hv V"]]:
    """Run a layer's delta rule over a prefill's blocks, in a way that `one_token` defines.

    It is the body of a `lax.scan`. It carries the recurrent states of the block's slot and of
    `other_slots`, and is given each token's `inputs` and `marks`.
    """
    rows = cache.rows
    place = cache.state_index(layer).value
    tokens = DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots).masked(inputs)

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        stored, out = carry
        slots = jnp.stack([rows.slots[index], *other_slots])
        own, *others = stored[slots, place].swapaxes(2, 3)
        own = jnp.where(rows.starts[index] > 0, own, 0)
        block = jax.tree.map(lambda x: x[index], (tokens, marks))
        states, block_out = lax.scan(one_token, (own, *others), block)
        stored = stored.at[slots, place].set(jnp.stack(states).swapaxes(2, 3))
        return stored, out.at[index].set(block_out)

    start = cache.deltanet.recurrent_state, tokens.v
    stored, out = lax.fori_loop(0, (rows.lengths > 0).sum(), one_block, start)
    deltanet = cache.deltanet.replace(recurrent_state=stored)
    return replace(cache, deltanet=deltanet), out.reshape(-1, *out.shape[2:])
