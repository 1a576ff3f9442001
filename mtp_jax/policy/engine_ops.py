"""The engine's operations, each with a backward pass.

Each forward pass is the kernel that prefill runs. Its backward pass is that of the same formula in
plain JAX, taken at the inputs that the kernel had and with the experts that it chose. So no error
builds up between the layers of the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.engine.custom_programs import FusedOps, Setup, pool_dtype
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.model import reference
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import UnfusedOps, route_top_k
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.attention import Pages, from_cache, to_cache
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_chunk import delta_chunk
from mtp_jax.ops.delta_gates import DeltaGates, GatedNorm, Projections
from mtp_jax.ops.delta_rule import DeltaBlocks
from mtp_jax.ops.dense import Gated, project
from mtp_jax.ops.experts import Router
from mtp_jax.ops.gradients.attention import causal_attention
from mtp_jax.ops.gradients.experts import routed_experts
from mtp_jax.ops.gradients.matmul import Matmuls, linear
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.policy.batch import Blocks
from mtp_jax.quant import Layered, LayerIndex, Matrix
from mtp_jax.quant.trainable import Trainable


def context(setup: Setup, blocks: Blocks, most_blocks: int) -> ForwardContext:
    """`most_blocks` is at least as many as any one sequence has."""
    mixers = _Mixers(setup, blocks, most_blocks)
    return ForwardContext(
        blocks.positions, EngineOps(setup), mixers.attention, mixers.deltanet, setup.collectives
    )


def matmuls_of(setup: Setup) -> Matmuls:
    return Matmuls(setup.numerics.exact, setup.kernels.native)


def _differentiable(kernel: Callable[..., Any], formula: Callable[..., Any], *inputs: Any) -> Any:
    """`kernel(*inputs)`, with the derivative of `formula(its result, *inputs)`.

    The kernel gets the value of each `Trainable`. Neither function may close over a traced array.
    """

    @jax.custom_vjp
    def run(*inputs: Any) -> Any:
        return kernel(*jax.tree.map(_value, inputs, is_leaf=lambda x: isinstance(x, Trainable)))

    def forward(*inputs: Any) -> tuple[Any, Any]:
        result = run(*inputs)
        return result, (result, inputs)

    def backward(saved: Any, cotangent: Any) -> Any:
        result, inputs = saved
        return jax.vjp(partial(formula, result), *inputs)[1](cotangent)

    run.defvjp(forward, backward)
    return run(*inputs)


def _value(weight: Any) -> Any:
    return weight.value if isinstance(weight, Trainable) else weight


@dataclass(frozen=True)
class EngineOps:
    """A `LayerOps` whose matrices are `Trainable`, and whose sums are never left for later."""

    setup: Setup

    def _fused(self, tokens: int) -> FusedOps:
        return FusedOps(self.setup, live=jnp.ones((1, tokens), bool))

    @property
    def _formulas(self) -> UnfusedOps:
        matmuls = matmuls_of(self.setup)
        return replace(reference.OPS, linear=partial(linear, matmuls))  # type: ignore[arg-type]

    def _summed(self, lazy: Residual) -> Float32[Array, "T H"]:
        """By the code that would add it up in the engine: on one device, that of the next norm."""
        if self.setup.mesh or not self.setup.kernels.pallas:
            return materialize(lazy)
        tokens, width = jax.eval_shape(materialize, lazy).shape
        return self._fused(tokens).norm(lazy, jnp.zeros(width), 1.0, for_matmuls=False)[0]

    def look_up(self, table: Matrix, rows: Int32[Array, " T"]) -> Float32[Array, "T H"]:
        def formula(result: Array, table: Trainable, rows: Array) -> Array:
            return result if table.source is None else table.source[rows]

        return _differentiable(self._fused(0).look_up, formula, table, rows)

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        formula = self._formulas.linear
        return _differentiable(self._fused(0).linear, lambda _, *x: formula(*x), x, weight)

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T _m"]]:
        if "linears" not in self.setup.kernels.pallas:
            # These backends fuse nothing, so the backward pass may as well have both products.
            return [project(x, weight, self.linear) for weight in weights]
        formula = self._formulas.linears
        return _differentiable(self._fused(0).linears, lambda _, *x: formula(*x), x, *weights)

    def output_linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T H"]:
        def kernel(x: Array, weight: Matrix) -> Array:
            return self._summed(self._fused(0).output_linear(x, weight))

        return _differentiable(kernel, lambda _, *x: self._formulas.linear(*x), x, weight)

    def delta_output(self, norm: GatedNorm, weight: Matrix) -> Float32[Array, "T H"]:
        def kernel(norm: GatedNorm, weight: Matrix) -> Array:
            return self._summed(self._fused(0).delta_output(norm, weight))

        return _differentiable(kernel, lambda _, *x: self._formulas.delta_output(*x), norm, weight)

    def mixture(
        self, stream: Residual, weights: MixtureWeights, router: Router, eps: float
    ) -> Mixed:
        def kernel(stream: Array, weights: MixtureWeights) -> Mixed:
            mixed = self._fused(len(stream)).mixture(stream, weights, router, eps)
            return mixed._replace(update=self._summed(mixed.update))

        def formula(result: Mixed, stream: Array, weights: MixtureWeights) -> Mixed:
            _, chosen = route_top_k(result.router_logits, router.count)
            first = self.setup.collectives.first_row(weights.down.shape[0])

            def route(logits: Array, count: int) -> tuple[Array, Array]:
                return jnp.take_along_axis(logits, chosen, axis=1), chosen - first

            experts = partial(routed_experts, matmuls_of(self.setup))
            ops = replace(self._formulas, route=route, experts=experts)
            return ops.mixture(stream, weights, router, eps)

        return _differentiable(kernel, formula, stream, weights)._replace(stream=stream)

    def add(self, stream: Float32[Array, "T H"], update: Residual) -> Float32[Array, "T H"]:
        return materialize(update) + stream

    def norm(
        self,
        stream: Residual,
        weight: Float32[Array, " H"] | Layered,
        eps: float,
        *,
        for_matmuls: bool,
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        def normed(ops: Any, stream: Array, weight: Array) -> Array:
            return ops.norm(stream, weight, eps, for_matmuls=for_matmuls)[1]

        kernel = partial(normed, self._fused(0))
        result = _differentiable(kernel, lambda _, *x: normed(self._formulas, *x), stream, weight)
        return materialize(stream), result


@dataclass(frozen=True)
class _Mixers:
    """Each call has a cache of its own. A block's page and its sequence's slot follow its index."""

    setup: Setup
    blocks: Blocks
    most_blocks: int

    def attention(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> Float32[Array, "T Hq D"]:
        setup = self.setup
        stored = pool_dtype(setup.config, setup.dtype)

        def kernel(blocks: Blocks, gates: AttentionGates, x: Heads) -> Array:
            count = len(blocks.starts)
            pool = jnp.zeros((1 + count, 1, x.k.shape[1], BLOCK, x.k.shape[2]), stored)
            tables = jnp.minimum(
                1 + blocks.first_blocks[:, None] + jnp.arange(self.most_blocks), count
            )
            rows = tables, blocks.starts, jnp.full(count, BLOCK)
            return setup.kernels.attention_step(
                Pages(pool, pool), LayerIndex.of(0), gates, x, *rows, 0, setup.numerics
            )[1]

        def formula(_: Array, blocks: Blocks, gates: AttentionGates, x: Heads) -> Array:
            q, k, v = gates.inputs(x, reference.row_sum)
            k, v = (_as_cached(one, stored) for one in (k, v))
            first = jnp.repeat(blocks.first_blocks * BLOCK, BLOCK)
            precision = "highest" if setup.numerics.exact else "default"
            return gates.output(causal_attention(q, k, v, first, precision)[0], x)

        return _differentiable(kernel, formula, self.blocks, gates, x)

    def deltanet(
        self, layer: LayerCursor, gates: DeltaGates, x: Projections
    ) -> Float32[Array, "T Hv V"]:
        heads = x.a.shape[-1]
        state_shape = heads, gates.value_dim, gates.key_dim

        def history(blocks: Blocks, gates: DeltaGates, x: Projections) -> Array:
            before = jnp.roll(x.qkv[:, 1 - gates.taps.shape[-1] :], 1, axis=0)
            return jnp.where(blocks.starts[:, None, None] > 0, before, 0)

        def kernel(blocks: Blocks, gates: DeltaGates, x: Projections) -> Array:
            count = len(blocks.starts)
            lengths, snapshots = jnp.full(count, BLOCK), jnp.full(count, SCRATCH)
            work = DeltaBlocks(1 + blocks.first_blocks, blocks.starts, lengths, snapshots)
            states = jnp.zeros((1 + count, 1, *state_shape))
            return self.setup.kernels.delta_prefill(
                states, LayerIndex.of(0), work, history(blocks, gates, x), gates, x
            )[1]

        def formula(_: Array, blocks: Blocks, gates: DeltaGates, x: Projections) -> Array:
            def one_block(state: Array, block: Any) -> tuple[Array, Array]:
                start, inputs = block
                return delta_chunk(jnp.where(start > 0, state, 0), inputs)

            gates = gates.replace(taps=_straight_through(gates.taps))
            inputs = gates.inputs(history(blocks, gates, x), x, reference.row_sum)
            return lax.scan(one_block, jnp.zeros(state_shape), (blocks.starts, inputs))[1]

        by_block = jax.tree.map(lambda one: one.reshape(-1, BLOCK, one.shape[1]), x)
        out = _differentiable(kernel, formula, self.blocks, gates, by_block)
        return out.reshape(-1, *out.shape[2:])


def _as_cached(x: Float32[Array, "*shape"], stored: np.dtype) -> Float32[Array, "*shape"]:
    """`x` as the KV cache rounds it, with the derivative of `x` itself."""
    return x + lax.stop_gradient(from_cache(to_cache(x, stored)).astype(jnp.float32) - x)


def _straight_through(weight: Any) -> Float32[Array, "..."]:
    value = from_cache(weight.value).astype(jnp.float32)
    if weight.source is None:
        return value
    return value + (weight.source - lax.stop_gradient(weight.source))
