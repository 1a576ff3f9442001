"""The decode program: draft, verify, accept, commit."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.drafters.drafting import ROUGH_OUTPUT, Chain, as_ids
from mtp_jax.drafters.interface import DraftContext
from mtp_jax.engine.programs.block import draft_block, write_draft_kv
from mtp_jax.engine.programs.cache import Cache, Rows, window_rows
from mtp_jax.engine.programs.forward import engine_context, write_mtp_kv
from mtp_jax.engine.programs.logits import first_logits, logits_of
from mtp_jax.engine.programs.mixers import Mixers
from mtp_jax.engine.programs.state import Setup, Slots, State
from mtp_jax.errors import InputError
from mtp_jax.limits import SCRATCH
from mtp_jax.model.network import Weights, assemble
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.sample import sample


class DecodeBatch(struct.PyTreeNode):
    """The sequences to advance. Padding rows come last, and name the scratch slot and page."""

    slots: Int32[Array, " B"]
    tables: Int32[Array, "B M"]
    script: Int32[Array, "B k"]  # Drafts to use instead of the drafter's. Its shape also sets k.
    scripted: Bool[Array, " B"]  # Which rows use `script`, as tests and benchmarks do.
    # Where to save the recurrent state if the window reaches the end of a block, or scratch.
    snapshots: Int32[Array, " B"]
    # Whether `script` holds what `draft` has just returned, so that drafting again is a waste.
    drafted: Bool[Array, ""]


class Decoded(struct.PyTreeNode):
    """The result of a step. Row i emitted the first `accepted[i] + 1` tokens of `scores`."""

    drafts: Int32[Array, "B k"]
    accepted: Int32[Array, " B"]
    scores: Scores


def decode(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Decoded]:
    """Advance each sequence by one token, and by one more for each draft that is accepted."""
    model = assemble(setup.config, weights)
    old = state.slots
    slots = batch.slots
    width = batch.script.shape[1] + 1

    # Guess the next k tokens.
    with jax.named_scope("draft"):
        state, drafts = draft(setup, weights, state, batch)

    # Run the target model on the last token emitted and the drafts, and sample after each of them.
    with jax.named_scope("verify"):
        rows = window_rows(state, slots, batch.tables, 0, width, batch.snapshots)
        cache = Cache(setup.config, state, rows)
        ctx = engine_context(setup, cache)
        window = jnp.concatenate([old.token[slots, None], drafts], axis=1).ravel()
        hidden, layers = model.tapped(window, ctx, setup.drafting.taps)
        scores = sample(
            old.sampler,
            model.logits(hidden, ctx),
            slots=jnp.repeat(slots, width),
            positions=ctx.positions + 1,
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
        write_mtp_kv(model, ctx, cache, window, hidden, hidden_before)
        write_draft_kv(setup, weights, cache, window, hidden, layers)
        Mixers(setup, cache).commit(kept, finite)
        state = cache.state(
            **_carried(setup, weights, old, rows, window, hidden, layers, hidden_before, kept),
            length=old.length.at[slots].add(kept),
            token=old.token.at[slots].set(scores.token[jnp.arange(len(slots)), accepted]),
            pending=old.pending.at[slots].set(kept),
            sampler=old.sampler.counting(slots, scores.token, jnp.arange(width) < kept[:, None]),
        )
    return state, Decoded(drafts, accepted, scores)


def _carried(
    setup: Setup,
    weights: Weights,
    old: Slots,
    rows: Rows,
    window: Int32[Array, " T"],
    hidden: Float32[Array, "T H"],
    layers: Float32[Array, "T taps H"],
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


def draft(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Int32[Array, "B k"]]:
    """Draft k tokens for each row. Of the state, only the drafter's KV entries change.

    It is also a program by itself, for steps whose masks the host must compute from the drafts.
    """
    slots = batch.slots
    k = batch.script.shape[1]
    if k == 0:
        return state, batch.script

    def one_depth(depth: Array, carry: tuple) -> tuple:
        pages, chain, drafts = carry
        before = state.replace(pages=pages)
        after, guess, chain = guess_next(setup, weights, before, batch, depth, chain)
        if guess.ndim == 2:  # Logits. They get the same noise as the target model's will.
            guess = sample(
                state.slots.sampler,
                guess,
                slots=slots,
                positions=state.slots.length[slots] + depth + 1,
                drafts=drafts,
                drafts_before=jnp.full_like(slots, depth),
                live=slots != SCRATCH,
                kernels=setup.kernels,
                report=False,
            ).token
        token = jnp.where(batch.scripted, batch.script[:, depth], guess)
        drafts = jnp.where(jnp.arange(k) == depth, token[:, None], drafts)
        return after.pages, chain._replace(token=token), drafts

    def all_depths(state: State, depths: Array | int) -> tuple[State, Array]:
        state, chain = first_link(setup, weights, state, batch)
        start = state.pages, chain, batch.script
        pages, _, drafts = lax.fori_loop(0, depths, one_depth, start, unroll=setup.unrolls_loops)
        return state.replace(pages=pages), drafts

    def one_block(_: Array, carry: tuple) -> tuple:
        after, drafts = all_depths(State(state.slots, *carry[0]), k)
        return after.pools, drafts

    if setup.unrolls_loops:  # A branch would cut the CUDA graph, so a GPU drafts in any case.
        after, drafts = all_depths(state, k)
    elif setup.drafting.block:  # It runs once or not at all. A conditional would copy the pools.
        times = jnp.where(batch.drafted, 0, 1)
        pools, drafts = lax.fori_loop(0, times, one_block, (state.pools, batch.script))
        after = State(state.slots, *pools)
    else:
        after, drafts = all_depths(state, jnp.where(batch.drafted, 0, k))
    if setup.mesh and not setup.drafting.is_head:
        # A user's drafter may guess differently on each device, so all take the first one's drafts.
        drafts = lax.all_gather(drafts, AXIS)[0]
    return after, drafts


def first_link(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Chain]:
    """What a chain of drafts starts from: the last token, hidden state and drafter's state.

    A block drafter makes its one pass here, and its block takes the place of its state.
    """
    slots = batch.slots
    own = jax.tree.map(lambda x: x[slots], state.slots.drafter)
    chain = Chain(state.slots.token[slots], state.slots.hidden[slots, 0], own)
    if not (drafter := setup.drafting.block):
        return state, chain
    rows = window_rows(state, slots, batch.tables, offset=0, width=batch.script.shape[1] + 1)
    cache = Cache(setup.config, state, rows)
    block = draft_block(setup, weights, drafter, cache, chain)
    return cache.state(), chain._replace(state=block)


def guess_next(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: DecodeBatch,
    depth: Int32[Array, ""] | int,
    chain: Chain,
) -> tuple[State, Int32[Array, " B"] | Float32[Array, "B vocab"], Chain]:
    """Ask the drafter for one more draft, as ids or as logits.

    If it calls the MTP head, the head leaves a provisional KV entry in the state that is returned.
    """
    model = assemble(setup.config, weights)
    vocab = setup.config.vocab_size
    cache = Cache(
        setup.config, state, window_rows(state, batch.slots, batch.tables, offset=depth, width=1)
    )
    ctx = engine_context(setup, cache)

    def embed(tokens: Array) -> Array:
        return model.embed(as_ids(tokens, vocab), ctx)

    def head(tokens: Array, hidden: Array) -> Array:
        if not setup.config.has_head:
            raise InputError("the drafter calls the MTP head, and the checkpoint has none")
        return model.mtp(embed(tokens), hidden, ctx)

    def some_logits(hidden: Array, tokens: Array) -> Array:
        return logits_of(setup, model.output_matrix, hidden, as_ids(tokens, vocab))

    context = DraftContext(
        token=chain.token,
        hidden=chain.hidden,
        position=cache.rows.starts,
        depth=jnp.asarray(depth),
        embed=embed,
        logits=partial(model.logits, ctx=ctx),
        head=head,
        first_logits=partial(
            first_logits, setup, model.output_matrix, rough=weights.get(ROUGH_OUTPUT)
        ),
        logits_of=some_logits,
    )
    guess, chain = setup.drafting.draft(weights, chain, context, vocab)
    return cache.state(), guess, chain


def head_step(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: DecodeBatch,
    depth: Int32[Array, ""] | Int32[Array, " B"] | int,
    token: Int32[Array, " B"],
    previous: Float32[Array, "B H"],
) -> tuple[State, tuple[Float32[Array, "B H"], Float32[Array, "B vocab"]]]:
    """Run the MTP head once, as drafting does, and return its hidden state and its logits.

    `depth` is the offset of `token` from the sequence's length, for all rows or for each row.
    """
    model = assemble(setup.config, weights)
    cache = Cache(
        setup.config, state, window_rows(state, batch.slots, batch.tables, offset=depth, width=1)
    )
    ctx = engine_context(setup, cache)
    hidden = model.mtp(model.embed(token, ctx), previous, ctx)
    return cache.state(), (hidden, model.logits(hidden, ctx))


def greedy_block(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: DecodeBatch,
    offsets: Int32[Array, " B"],
    token: Int32[Array, " B"],
    previous: Float32[Array, "B H"],
) -> tuple[State, Float32[Array, "k B vocab"]]:
    """A block drafter's logits along its greedy drafts. The arguments are as for `head_step`."""
    old = state.slots
    moved = old.replace(
        length=old.length.at[batch.slots].add(offsets),
        token=old.token.at[batch.slots].set(token),
        hidden=old.hidden.at[batch.slots, 0].set(previous),
    )
    state, chain = first_link(setup, weights, state.replace(slots=moved), batch)

    def one_depth(chain: Chain, depth: Array) -> tuple[Chain, Array]:
        _, guess, chain = guess_next(setup, weights, state, batch, depth, chain)
        if guess.ndim == 1:
            guess = jnp.log(jax.nn.one_hot(guess, setup.config.vocab_size))
        return chain._replace(token=guess.argmax(1)), guess

    _, logits = lax.scan(one_depth, chain, jnp.arange(batch.script.shape[1]))
    return state.replace(slots=old), logits
