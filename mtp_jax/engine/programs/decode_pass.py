"""The model on windows of tokens that may be rejected, in as few operations as will do."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.cached_pass import CachedPass
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.limits import SCRATCH
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaRows, DeltaTail
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.residual import LazyResidual, Residual, SplitK, materialize
from mtp_jax.ops.storage import Matrix


class DecodePass(CachedPass):
    """Runs `width` tokens of each request, from `offset` past its length."""

    prefill = False

    def __init__(
        self,
        setup: Setup,
        state: State,
        slots: Int32[Array, " B"],
        tables: Int32[Array, "B M"],
        offset: Array | int,
        width: int,
    ) -> None:
        live = slots != SCRATCH
        starts = jnp.where(live, state.slots.length[slots] + offset, 0)
        super().__init__(setup, state, slots, tables, starts, live * width, width)
        self._windows: dict[int, DeltaTail] = {}

    def norm(
        self, stream: Residual, weight: Float32[Array, " H"], eps: float, for_matmuls: bool
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        narrow = for_matmuls and not self.numerics.exact
        return self.setup.kernels.add_norm(LazyResidual.of(stream), weight, eps, narrow)

    def add(
        self, layer: int, part: str, stream: Float32[Array, "T H"], x: Residual
    ) -> LazyResidual:
        joined = (
            LazyResidual((SplitK(lax.all_gather(materialize(x), AXIS)),))
            if self.setup.mesh
            else LazyResidual.of(x)
        )
        return joined + stream

    def linears(
        self, x: Float32[Array, "T n"], *weights: Matrix | Gated
    ) -> list[Float32[Array, "T m"]]:
        return [reduce(jnp.add, parts) for parts in self._run("linears", x, weights)]

    def output(
        self, x: Float32[Array, "T n"], weight: Matrix, gate: Float32[Array, "T 1"] | None
    ) -> LazyResidual:
        return LazyResidual((SplitK(self._run("linears", x, (weight,))[0], gate),))

    def mixture(
        self,
        x: Float32[Array, "T H"],
        scores: Float32[Array, "T E"],
        gate_up: Matrix,
        down: Matrix,
        router: Router,
    ) -> LazyResidual:
        first = lax.axis_index(AXIS) * down.shape[0] if self.setup.mesh else jnp.int32(0)
        return self._run("mixture", x, scores, self.live.ravel(), first, gate_up, down, router)

    def attention(self, layer: int, gates: AttentionGates, x: Heads) -> Float32[Array, "T Hq D"]:
        self.pages[layer], out = self._run(
            "attention_step", self.pages[layer], gates, x, *self.reach(layer)
        )
        return out

    def delta(self, layer: int, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
        window = jax.tree.map(self.by_row, x)
        rows = DeltaRows(self.slots, self.held.pending[self.slots], self.lengths)
        self.recurrent_state[layer], log, out = self._run(
            "delta_step", self.recurrent_state[layer], self._tail(layer), rows, gates, window
        )
        self._windows[layer] = DeltaTail(window.qkv, log)
        return out.reshape(x.z.shape)

    def keep(self, kept: Int32[Array, " B"], finite: Bool[Array, " B"]) -> None:
        """Store each log, and move each convolution's history past the accepted tokens.

        Only sound rows are stored. That also shows XLA that these writes follow every read of the
        same arrays; otherwise it would copy them, for all slots.
        """
        tails = self.setup.kernels.delta_keep(
            list(map(self._tail, self._windows)),
            list(self._windows.values()),
            jnp.where(finite, self.slots, SCRATCH),
            kept,
        )
        for layer, tail in zip(self._windows, tails, strict=True):
            self.conv[layer] = tail.qkv
            self.log[layer] = tail.log

    def _tail(self, layer: int) -> DeltaTail:
        return DeltaTail(self.conv[layer], self.log[layer])

    def _run(self, operation: str, *arguments: Any) -> Any:
        return self.setup.kernels[operation](*arguments, self.numerics)
