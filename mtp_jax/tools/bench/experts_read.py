"""Counts the experts that a decode step really reads.

The roofline assumes that every token chooses its experts independently. Greedy decoding with random
weights tends to repeat tokens, whose experts are the same, and that makes a step look too fast.
"""

import statistics
from dataclasses import replace

import jax
import jax.numpy as jnp

from mtp_jax.config import Mixture
from mtp_jax.engine.custom_programs import (
    Cache,
    DecodeBatch,
    Setup,
    State,
    draft,
    program,
    window_rows,
)
from mtp_jax.model.layer_ops import route_top_k
from mtp_jax.model.network import Weights, assemble
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.residual import Residual, materialize


class ExpertCounter:
    """`program` routes the windows of the next decode step, and changes no result of that step."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture
        self._counts: list[int] = []  # For each layer of each step.
        self.program = program(self._route, stateful=True)

    def mean(self) -> float:
        """The distinct experts of one layer in one step."""
        jax.effects_barrier()
        return statistics.mean(self._counts)

    def _route(
        self, setup: Setup, weights: Weights, state: State, batch: DecodeBatch
    ) -> tuple[State, None]:
        state, drafts = draft(setup, weights, state, batch)
        window = jnp.concatenate([state.slots.token[batch.slots, None], drafts], axis=1)
        rows = window_rows(state.slots.length, batch.slots, batch.tables, 0, window.shape[1])
        model = assemble(setup.config, weights)
        cache, _ = Cache(setup, rows, state.pages, state.slots.deltanet).run(
            lambda ctx: model.hidden(window.ravel(), replace(ctx, observe=self._observe)),
            unrolled=False,
        )
        # The DeltaNets have applied their replay logs, so the step must not do that again.
        slots = state.slots.replace(deltanet=cache.deltanet.with_nothing_pending(batch.slots))
        return state.replace(slots=slots, pages=cache.pages), None

    def _observe(self, layer: LayerCursor, name: str, value: Residual) -> None:
        """Only a callback can take a value out of the loop over the layers."""
        if name == "router_logits":
            _, chosen = route_top_k(materialize(value), self._mixture.experts_per_token)
            count = jnp.zeros(self._mixture.experts, bool).at[chosen].set(True).sum()
            jax.debug.callback(lambda count: self._counts.append(int(count)), count)
