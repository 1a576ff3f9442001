"""Drafting: the first part of a decode step, and a program by itself."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.drafters.drafting import ROUGH_OUTPUT, DraftCarry, as_ids
from mtp_jax.drafters.interface import DraftContext
from mtp_jax.engine.programs.block_drafter import draft_block
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.logits import first_logits, logits_of
from mtp_jax.engine.programs.rows import DecodeBatch, window_rows
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.errors import InputError
from mtp_jax.limits import SCRATCH
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Weights, assemble
from mtp_jax.model.sharding import AXIS
from mtp_jax.sampling.sample import sample


def draft(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Int32[Array, "B k"]]:
    """Draft k tokens for each row. Of the state, only the drafter's KV entries change.

    It is also a program by itself, for steps whose masks the host must compute from the drafts.
    """
    slots = batch.slots
    k = batch.k
    if k == 0:
        return state, batch.script

    def one_depth(depth: Array, so_far: tuple) -> tuple:
        pages, carry, drafts = so_far
        before = state.replace(pages=pages)
        after, guess, carry = draft_step(setup, weights, before, batch, depth, carry)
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
        return after.pages, carry._replace(token=token), drafts

    def all_depths(state: State, depths: Array | int) -> tuple[State, Array]:
        state, carry = init_draft(setup, weights, state, batch)
        start = state.pages, carry, batch.script
        pages, _, drafts = lax.fori_loop(0, depths, one_depth, start, unroll=setup.unrolls_loops)
        return state.replace(pages=pages), drafts

    def whole_block(_: Array, so_far: tuple) -> tuple:
        after, drafts = all_depths(State(state.slots, *so_far[0]), k)
        return after.pools, drafts

    if setup.unrolls_loops:  # A branch would cut the CUDA graph, so a GPU drafts in any case.
        after, drafts = all_depths(state, k)
    elif (
        setup.drafting.block_drafter
    ):  # It runs once or not at all. A conditional would copy the pools.
        times = jnp.where(batch.drafted, 0, 1)
        pools, drafts = lax.fori_loop(0, times, whole_block, (state.pools, batch.script))
        after = State(state.slots, *pools)
    else:
        after, drafts = all_depths(state, jnp.where(batch.drafted, 0, k))
    if setup.mesh and not setup.drafting.is_head:
        # A user's drafter may guess differently on each device, so all take the first one's drafts.
        drafts = lax.all_gather(drafts, AXIS)[0]
    return after, drafts


def init_draft(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, DraftCarry]:
    """What a chain of drafts starts from: the last token, hidden state and drafter's state.

    A block drafter makes its one pass here, and its block takes the place of its state.
    """
    slots = batch.slots
    own = jax.tree.map(lambda x: x[slots], state.slots.drafter)
    carry = DraftCarry(state.slots.token[slots], state.slots.hidden[slots, 0], own)
    if not (drafter := setup.drafting.block_drafter):
        return state, carry
    rows = window_rows(state.slots.length, slots, batch.tables, 0, batch.k + 1)
    cache = Cache(setup, rows, state.pages, state.slots.deltanet)
    draft_pages, block = draft_block(weights, drafter, cache, state.draft_pages, carry)
    return state.replace(draft_pages=draft_pages), carry._replace(state=block)


def draft_step(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: DecodeBatch,
    depth: Int32[Array, ""] | int,
    carry: DraftCarry,
) -> tuple[State, Int32[Array, " B"] | Float32[Array, "B vocab"], DraftCarry]:
    """Ask the drafter for one more draft, as ids or as logits.

    If it calls the MTP head, the head leaves a provisional KV entry in the state that is returned.
    """
    model = assemble(setup.config, weights)
    vocab = setup.config.vocab_size
    rows = window_rows(state.slots.length, batch.slots, batch.tables, offset=depth, width=1)

    def some_logits(hidden: Array, tokens: Array) -> Array:
        return logits_of(setup, model.output_matrix, hidden, as_ids(tokens, vocab))

    def ask(ctx: ForwardContext) -> tuple[Array, DraftCarry]:
        def embed(tokens: Array) -> Array:
            return model.embed(as_ids(tokens, vocab), ctx)

        def head(tokens: Array, hidden: Array) -> Array:
            if not setup.config.has_head:
                raise InputError("the drafter calls the MTP head, and the checkpoint has none")
            return model.mtp(embed(tokens), hidden, ctx)

        context = DraftContext(
            token=carry.token,
            hidden=carry.hidden,
            position=rows.starts,
            depth=jnp.asarray(depth),
            embed=embed,
            logits=partial(model.logits, ctx=ctx),
            head=head,
            first_logits=partial(
                first_logits, setup, model.output_matrix, rough=weights.get(ROUGH_OUTPUT)
            ),
            logits_of=some_logits,
        )
        return setup.drafting.draft(weights, carry, context, vocab)

    cache, (guess, following) = Cache(setup, rows, state.pages, state.slots.deltanet).run(ask)
    return state.replace(pages=cache.pages), guess, following
