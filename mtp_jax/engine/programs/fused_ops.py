"""The engine's implementation of `LayerOps`, for prefill and decode alike.

The order of every sum is fixed, so a token's result does not depend on the batch. Decode's time is
set by its number of launches, so the kernels are fused, and the additions into the residual stream
are left to the next norm.
"""

from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.setup import Setup
from mtp_jax.ops.delta_gates import GatedNorm
from mtp_jax.ops.dense import Gated, look_up
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.residual import LazyResidual, Residual, SplitK
from mtp_jax.quant import Layered, Matrix


@dataclass(frozen=True)
class FusedOps:
    """`live` is False for padding tokens, for which no expert is read."""

    setup: Setup
    live: Bool[Array, "rows width"]

    def look_up(self, table: Matrix, rows: Int32[Array, " T"]) -> Float32[Array, "T H"]:
        return look_up(table, rows)

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return self.setup.kernels.linear(x, weight, self.setup.numerics)

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T _m"]]:
        split_k_products = self.setup.kernels.linears(x, weights, self.setup.numerics)
        return [reduce(jnp.add, parts) for parts in split_k_products]

    def output_linear(self, x: Float32[Array, "T n"], weight: Matrix) -> LazyResidual:
        (parts,) = self.setup.kernels.linears(x, (weight,), self.setup.numerics)
        return LazyResidual((SplitK(parts),))

    def delta_output(self, norm: GatedNorm, weight: Matrix) -> LazyResidual:
        parts = self.setup.kernels.delta_output(norm, weight, self.setup.numerics)
        return LazyResidual((SplitK(parts),))

    def mixture(
        self, stream: Residual, weights: MixtureWeights, router: Router, eps: float
    ) -> Mixed:
        first_expert = self.setup.collectives.first_row(weights.down.shape[0])
        live = self.live.ravel()
        return self.setup.kernels.mixture(
            LazyResidual.of(stream), weights, live, first_expert, router, eps, self.setup.numerics
        )

    def add(self, stream: Float32[Array, "T H"], update: Residual) -> LazyResidual:
        return LazyResidual.of(update) + stream

    def norm(
        self,
        stream: Residual,
        weight: Float32[Array, " H"] | Layered,
        eps: float,
        *,
        for_matmuls: bool,
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        may_round = for_matmuls and not self.setup.numerics.exact
        return self.setup.kernels.add_norm(LazyResidual.of(stream), weight, eps, may_round)
