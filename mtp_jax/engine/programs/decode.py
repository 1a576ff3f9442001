"""The decode program: draft, verify, accept, commit."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.programs.block_drafter import with_draft_kv
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.decoded import Decoded, PackedDecoded
from mtp_jax.engine.programs.draft import draft
from mtp_jax.engine.programs.rows import DecodeBatch, Rows, window_rows
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import Slots, State
from mtp_jax.model.network import Weights, assemble
from mtp_jax.sampling.sample import sample


def decode(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, PackedDecoded]:
    """Advance each sequence by one token, and by one more for each draft that is accepted."""
    model = assemble(setup.config, weights)
    old = state.slots
    slots = batch.slots
    width = batch.k + 1

    # Guess the next k tokens.
    with jax.named_scope("draft"):
        state, drafts = draft(setup, weights, state, batch)

    # Run the target model on the last token emitted and the drafts, and sample after each of them.
    with jax.named_scope("verify"):
        rows = window_rows(old.length, slots, batch.tables, 0, width, batch.snapshots)
        window = jnp.concatenate([old.token[slots, None], drafts], axis=1).ravel()
        forward = partial(model.hidden_and_layers, window, setup.drafting.target_layers)
        cache = Cache(setup, rows, state.pages, old.deltanet, state.routes)
        cache, (hidden, layers) = cache.run(forward)
        scores = sample(
            old.sampler,
            model.logits(hidden, cache.context),
            slots=jnp.repeat(slots, width),
            positions=rows.flat_positions + 1,
            drafts=jnp.repeat(drafts, width, axis=0),
            drafts_before=jnp.tile(jnp.arange(width), len(slots)),
            live=rows.live.ravel(),
            kernels=setup.kernels,
        )
        scores = jax.tree.map(rows.by_row, scores)

    # Accept the drafts before the first that differs from the target model's own sample.
    with jax.named_scope("accept"):
        matches = drafts == scores.token[:, :-1]
        accepted = jnp.pad(matches, ((0, 0), (0, 1))).argmin(1)
        kept = jnp.minimum(accepted + 1, rows.lengths)  # 0 for a padding row.

    # Advance the state past the kept tokens. KV entries beyond the new length need no clearing:
    # they are masked, and are overwritten before the length reaches them.
    with jax.named_scope("commit"):
        # Indexing by slot alone can become a slice, for which XLA copies the array to update it.
        hidden_before = old.hidden[slots[:, None, None], 0, jnp.arange(old.hidden.shape[2])]
        # With no drafts the head's entry needs nothing from the layers. Unless it depends on the
        # logits anyway, XLA cannot put its write after their reads, and so copies the pool.
        finite = scores.finite[:, 0]
        hidden_before = jnp.where(finite[:, None, None], hidden_before, 0)
        cache = cache.with_head_kv(model, window, hidden, hidden_before)
        draft_pages = with_draft_kv(weights, cache, state.draft_pages, window, hidden, layers)
        new = old.replace(
            deltanet=cache.deltanet.commit(setup.kernels, rows, kept, finite),
            **_carried(setup, weights, old, rows, window, hidden, layers, hidden_before, kept),
            length=old.length.at[slots].add(kept),
            token=old.token.at[slots].set(scores.token[jnp.arange(len(slots)), accepted]),
            samplers=old.samplers.counting(slots, scores.token, jnp.arange(width) < kept[:, None]),
        )
    result = Decoded(drafts, accepted, scores).packed()
    return State(new, cache.pages, draft_pages, cache.routes), result


def _carried(
    setup: Setup,
    weights: Weights,
    old: Slots,
    rows: Rows,
    window: Int32[Array, " T"],
    hidden: Float32[Array, "T H"],
    layers: Float32[Array, "T read H"],
    hidden_before: Float32[Array, "B 1 H"],
    kept: Int32[Array, " B"],
) -> dict[str, Any]:
    """The new `hidden` and `drafter` of `Slots`.

    Each row is taken twice: up to its last kept token for its slot, and up to the end of the block
    for its snapshot.
    """
    twice = jnp.tile(jnp.arange(len(kept)), 2)
    places = jnp.concatenate([rows.slots, rows.snapshots])
    counts = jnp.concatenate([kept, jnp.minimum(kept, rows.to_boundary)])
    drafter = setup.drafting.observe(
        weights,
        tokens=rows.by_row(window)[twice],
        hidden=rows.by_row(hidden)[twice],
        start=rows.starts[twice],
        count=counts,
        layers=rows.by_row(layers)[twice],
        state=jax.tree.map(lambda x: x[rows.slots[twice]], old.drafter),
    )
    last_hidden = jnp.concatenate([hidden_before, rows.by_row(hidden)], axis=1)[twice, counts]
    return {
        "hidden": old.hidden.at[places, 0].set(last_hidden),
        "drafter": jax.tree.map(lambda x, new: x.at[places].set(new), old.drafter, drafter),
    }
