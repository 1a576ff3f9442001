"""The engine's two implementations of `model.backend.Backend`.

In both, the order of every sum is fixed, so a token's result does not depend on the batch. Prefill
runs one kernel for each primitive. Decode's time is set by its number of launches, so it runs fused
kernels, and leaves the additions into the residual stream to the next norm.
"""

from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.state import Setup
from mtp_jax.model.backend import UnfusedBackend
from mtp_jax.ops.dense import Gated, look_up, tree_sum
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import LazyResidual, Residual, SplitK
from mtp_jax.quant import Matrix


def prefill_backend(setup: Setup, live: Bool[Array, "N L"]) -> UnfusedBackend:
    """`live` is False for padding tokens, for which no expert is read."""
    numerics = setup.prefill_numerics

    def linear(x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return setup.kernels.linear(x, weight, numerics)

    def experts(
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        chosen, is_local = setup.collectives.local_rows(chosen, down.shape[0])
        wanted = is_local & live.reshape(-1, 1)
        return setup.kernels.routed_experts(
            x, gate_up, down, chosen, routing_weights, wanted, numerics
        )

    return UnfusedBackend(row_sum=tree_sum, look_up=look_up, linear=linear, experts=experts)


@dataclass(frozen=True)
class DecodeBackend:
    """`live` is False for padding tokens, for which no expert is read."""

    setup: Setup
    live: Bool[Array, "B W"]

    def row_sum(self, x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows 1"]:
        return tree_sum(x)

    def look_up(self, table: Matrix, rows: Int32[Array, " T"]) -> Float32[Array, "T H"]:
        return look_up(table, rows)

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return self.setup.kernels.linear(x, weight, self.setup.decode_numerics)

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T _m"]]:
        split_k_products = self.setup.kernels.linears(x, weights, self.setup.decode_numerics)
        return [reduce(jnp.add, parts) for parts in split_k_products]

    def output_linear(
        self, x: Float32[Array, "T n"], weight: Matrix, gate: Float32[Array, "T 1"] | None
    ) -> LazyResidual:
        (parts,) = self.setup.kernels.linears(x, (weight,), self.setup.decode_numerics)
        return LazyResidual((SplitK(parts, gate),))

    def mixture(
        self,
        x: Float32[Array, "T H"],
        router_logits: Float32[Array, "T E"],
        gate_up: Matrix,
        down: Matrix,
        router: Router,
    ) -> LazyResidual:
        first_expert = self.setup.collectives.first_row(down.shape[0])
        live = self.live.ravel()
        return self.setup.kernels.mixture(
            x, router_logits, live, first_expert, gate_up, down, router, self.setup.decode_numerics
        )

    def add(self, stream: Float32[Array, "T H"], update: Residual) -> LazyResidual:
        return LazyResidual.of(update) + stream

    def norm(
        self, stream: Residual, weight: Float32[Array, " H"], eps: float, *, for_matmuls: bool
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        may_round = for_matmuls and not self.setup.decode_numerics.exact
        return self.setup.kernels.add_norm(LazyResidual.of(stream), weight, eps, may_round)
