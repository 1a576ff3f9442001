"""The prefill program. It reads blocks of prompts, and samples each prompt's first token."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.engine.programs.block_drafter import with_draft_kv
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.logits import first_logits
from mtp_jax.engine.programs.rows import PrefillBatch
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.sample import sample


def prefill(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, tuple[Scores, Float32[Array, "N L H"]]]:
    """Return the new state, the token sampled after each `last` block, and the hidden states."""
    state, first, hidden, _ = _prefill(setup, weights, state, batch)
    return state, (first, hidden)


def prefill_with_layers(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, Float32[Array, "N L width"]]:
    """Return each token's hidden state, followed by the layers that the drafter reads."""
    state, _, hidden, layers = _prefill(setup, weights, state, batch)
    return state, jnp.concatenate([hidden, layers.reshape(*hidden.shape[:2], -1)], axis=2)


def _prefill(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, Scores, Float32[Array, "N L H"], Float32[Array, "N L read H"]]:
    model = assemble(setup.config, weights)
    old = state.slots
    tokens = batch.tokens.ravel()
    rows = batch.rows()

    forward = partial(model.hidden_and_layers, tokens, setup.drafting.target_layers)
    cache = Cache(setup, rows, state.pages, old.deltanet, state.routes)
    cache, (hidden, layers) = cache.run(forward)
    last_hidden, hidden_before = rows.carry(old.hidden, hidden)
    cache = cache.with_head_kv(model, tokens, hidden, hidden_before)
    draft_pages = with_draft_kv(weights, cache, state.draft_pages, tokens, hidden, layers)

    ends = batch.starts + batch.lengths
    no_drafts = jnp.zeros(len(batch.slots), jnp.int32)
    # If no prompt ends in this step, next to nothing of the output matrix is read.
    logits = first_logits(
        setup, model.output_matrix, last_hidden[batch.slots, 0], BLOCK, batch.last
    )
    first = sample(
        old.sampler,
        logits,
        slots=batch.slots,
        positions=ends,
        drafts=no_drafts[:, None],
        drafts_before=no_drafts,
        live=batch.last,
        kernels=setup.kernels,
    )
    first = first.replace(token=jnp.where(batch.resumed, batch.resumed_token, first.token))

    finished = jnp.where(batch.last, batch.slots, SCRATCH)
    new = old.replace(
        drafter=_show_drafter(
            setup, weights, old.drafter, batch, rows.by_row(hidden), rows.by_row(layers)
        ),
        length=old.length.at[finished].set(ends),
        token=old.token.at[finished].set(first.token),
        hidden=last_hidden,
        deltanet=cache.deltanet.with_nothing_pending(finished),
        samplers=old.samplers.counting(finished, first.token[:, None], batch.last[:, None]),
    )
    state = State(new, cache.pages, draft_pages, cache.routes)
    return state, first, rows.by_row(hidden), rows.by_row(layers)


def _show_drafter(
    setup: Setup,
    weights: Weights,
    states: Any,
    batch: PrefillBatch,
    hidden: Float32[Array, "N L H"],
    layers: Float32[Array, "N L read H"],
) -> Any:
    """Let the drafter observe the prompts, and return its new `states` for all slots.

    It goes a block at a time, because one prompt may have several blocks in the batch.
    """
    if not jax.tree.leaves(states):
        return states

    def one_block(index: Array, states: Any) -> Any:
        slot = batch.slots[index, None]
        start = batch.starts[index, None]
        initial = setup.drafting.fresh(setup.config, 1)
        before = jax.tree.map(
            lambda stored, new: jnp.where(start[0] > 0, stored[slot], new), states, initial
        )
        after = setup.drafting.observe(
            weights,
            before,
            tokens=batch.tokens[index, None],
            hidden=hidden[index, None],
            start=start,
            count=batch.lengths[index, None],
            layers=layers[index, None],
        )
        places = jnp.append(slot, batch.snapshots[index])
        return jax.tree.map(lambda stored, new: stored.at[places].set(new), states, after)

    return lax.fori_loop(0, (batch.lengths > 0).sum(), one_block, states)
