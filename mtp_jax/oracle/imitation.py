"""Prefill that rounds where other engines do, to show how far honest logits can stray."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.engine.programs.jitted import program
from mtp_jax.engine.programs.prefill import PrefillBatch, PrefillPass
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.ops.storage import Matrix

# Bits of fraction in what an engine stores, and in what its matmuls read. Float32 is given three
# fewer than it has, to stand for sums taken in another order.
PRECISIONS = {"bfloat16": (7, 7), "float16": (10, 10), "float32": (20, 20), "fp8": (7, 3)}
_GRIDS = 1.0, 1.37
_NEAR_TIE = 2.0  # In standard deviations of a token's router scores, for each unit of rounding.
_LEAST_TIE = 3e-5


class Rounding(struct.PyTreeNode):
    """One way to round. Being data, all of them share a program."""

    stored: Int32[Array, ""]
    read: Int32[Array, ""]
    grid: Float32[Array, ""]  # Values are scaled by it to be rounded, which varies the errors.
    tie: Float32[Array, ""]  # Experts whose scores are closer than this are nearly tied.

    def to(self, bits: Array, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        dropped = 23 - bits
        code = lax.bitcast_convert_type(x * self.grid, jnp.int32) + (1 << (dropped - 1))
        return lax.bitcast_convert_type(code >> dropped << dropped, jnp.float32) / self.grid

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        """A near-tie for the last place goes to a third expert.

        Giving it to the loser would change nothing where rounding has already swapped the two.
        """
        best, chosen = lax.top_k(scores, min(count + 2, scores.shape[1]))
        if count < scores.shape[1]:
            tied = best[:, count - 1] - best[:, count] < self.tie * scores.std(1)
            last = jnp.where(tied, chosen[:, -1], chosen[:, count - 1])
            chosen = chosen.at[:, count - 1].set(last)
        return best[:, :count], chosen[:, :count]


def roundings(precision: str) -> list[Rounding]:
    """One as it falls, and one that also upsets every near-tie between experts."""
    stored, read = map(np.int32, PRECISIONS[precision])
    ties = 0.0, max(_NEAR_TIE * 2.0 ** -int(read), _LEAST_TIE)
    return [
        Rounding(stored, read, np.float32(grid), np.float32(tie))  # type: ignore[arg-type]
        for grid, tie in zip(_GRIDS, ties, strict=True)
    ]


def _imitate(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: PrefillBatch,
    rounding: Rounding,
    prompt_lengths: Int32[Array, " N"],
) -> tuple[State, Float32[Array, "N L H"]]:
    run = _RoundingPass(setup, state, batch, rounding, prompt_lengths)
    hidden = assemble(setup.config, weights).hidden(batch.tokens.ravel(), run)
    return run.state(), run.by_row(run.store(hidden))


imitate = program(_imitate, stateful=True)


class _RoundingPass(PrefillPass):
    def __init__(
        self,
        setup: Setup,
        state: State,
        batch: PrefillBatch,
        rounding: Rounding,
        prompt_lengths: Int32[Array, " N"],
    ) -> None:
        super().__init__(setup, state, batch)
        self._rounding = rounding
        self._decoding = self.grid >= prompt_lengths[:, None] - 1

    def store(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self._rounding.to(self._rounding.stored, x)

    def _read(self, x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self._rounding.to(self._rounding.read, x)

    def linear(self, x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return self.store(super().linear(self._read(x), weight))

    def add(
        self, layer: int, part: str, stream: Float32[Array, "T H"], x: Residual
    ) -> Float32[Array, "T H"]:
        return self.store(materialize(super().add(layer, part, stream, x)))

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        return self._rounding.route(scores, count)

    def experts(
        self,
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        """Rounding the result stands in for rounding between an expert's two matmuls."""
        return self._read(
            super().experts(self._read(x), gate_up, down, chosen, self.store(routing_weights))
        )

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        return self.store(super().attend(layer, self.store(q), self.store(k), v))

    def delta(self, layer: int, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
        small = {name: self.store(getattr(gates, name)) for name in ("log_rate", "dt_bias", "gain")}
        return super().delta(layer, gates.replace(**small), x)

    def recur(self, layer: int, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        """Token by token, since a decoding engine rounds its memory after each."""
        blocks = DeltaBlocks(self.slots, self.starts, self.lengths, self.slots)
        tokens = blocks.masked(jax.tree.map(lambda x: self.by_row(self.store(x)), inputs))

        def one_token(held: Array, token: tuple[DeltaInputs, Array]) -> tuple[Array, Array]:
            x, decoding = token
            q, k = (jnp.repeat(y, len(x.v) // len(y), axis=0)[:, :, None] for y in (x.q, x.k))
            held *= jnp.exp(x.log_decay)[:, None, None]
            held += k * (x.beta[:, None] * (x.v - (held * k).sum(1)))[:, None]
            return jnp.where(decoding, self.store(held), held), (held * q).sum(1)

        def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            recurrent_state, out = carry
            slot = self.slots[index]
            held = jnp.where(self.starts[index] > 0, recurrent_state[slot], 0).swapaxes(1, 2)
            block = jax.tree.map(lambda x: x[index], (tokens, self._decoding))
            held, read = lax.scan(one_token, held, block)
            return recurrent_state.at[slot].set(held.swapaxes(1, 2)), out.at[index].set(read)

        start = self.recurrent_state[layer], tokens.v
        self.recurrent_state[layer], out = lax.fori_loop(
            0, (self.lengths > 0).sum(), one_block, start
        )
        return self.store(out.reshape(inputs.v.shape))
