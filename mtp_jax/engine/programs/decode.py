"""The decode program: draft, verify, accept, commit."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.drafters.drafting import Chain, as_ids
from mtp_jax.drafters.interface import DraftContext
from mtp_jax.engine.programs.decode_pass import DecodePass
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.errors import InputError
from mtp_jax.limits import SCRATCH
from mtp_jax.model.network import Model, Weights, assemble
from mtp_jax.model.sharding import AXIS
from mtp_jax.ops.logprobs import Scores
from mtp_jax.sampling.sample import sample


class DecodeBatch(struct.PyTreeNode):
    """The requests to advance. Padding rows come last and name the scratch slot and page."""

    slots: Int32[Array, " B"]
    tables: Int32[Array, "B M"]
    script: Int32[Array, "B k"]  # Drafts to use instead of the drafter's, for tests and benchmarks.
    scripted: Bool[Array, " B"]


class Decoded(struct.PyTreeNode):
    """Row i emitted `accepted[i] + 1` tokens: the first ones of `scores`."""

    drafts: Int32[Array, "B k"]
    accepted: Int32[Array, " B"]
    scores: Scores


def decode(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Decoded]:
    """Advance each request by one token, and by as many more as were drafted rightly."""
    model = assemble(setup.config, weights)
    held = state.slots
    slots = batch.slots
    rows = jnp.arange(len(slots))
    width = batch.script.shape[1] + 1

    with jax.named_scope("draft"):
        state, drafts = _draft(setup, weights, state, batch)

    # Draw the target's own token after the last one emitted and after each draft.
    with jax.named_scope("verify"):
        run = DecodePass(setup, state, batch.slots, batch.tables, offset=0, width=width)
        window = jnp.concatenate([held.token[slots, None], drafts], axis=1).ravel()
        hidden = model.hidden(window, run)
        scores = sample(
            held.sampler,
            model.logits(hidden, run),
            slots=jnp.repeat(slots, width),
            positions=run.positions + 1,
            drafts=jnp.repeat(drafts, width, axis=0),
            drafts_before=jnp.tile(jnp.arange(width), len(slots)),
            live=run.live.ravel(),
            kernels=setup.kernels,
        )
        scores = jax.tree.map(run.by_row, scores)

    # Keep the drafts up to the first that differs from the target's draw.
    with jax.named_scope("accept"):
        accepted = jnp.pad(drafts == scores.token[:, :-1], ((0, 0), (0, 1))).argmin(1)
        kept = jnp.minimum(accepted + 1, run.lengths)

    # Cache entries past the new length are masked, and are overwritten before it grows.
    with jax.named_scope("commit"):
        run.write_mtp_kv(model, window, held.hidden[slots], hidden)
        run.keep(kept, scores.finite[:, 0])
        seen = run.by_row(window), run.by_row(hidden), run.starts, kept
        taught = setup.drafting.observe(weights, first_link(state, slots).state, *seen)
        state = run.state(
            drafter=jax.tree.map(lambda rows, new: rows.at[slots].set(new), held.drafter, taught),
            length=held.length.at[slots].add(kept),
            token=held.token.at[slots].set(scores.token[rows, accepted]),
            hidden=held.hidden.at[slots, 0].set(run.by_row(hidden)[rows, accepted]),
            pending=held.pending.at[slots].set(kept),
            sampler=held.sampler.counting(slots, scores.token, jnp.arange(width) < kept[:, None]),
        )
    return state, Decoded(drafts, accepted, scores)


def head_step(
    setup: Setup,
    model: Model,
    state: State,
    batch: DecodeBatch,
    depth: Int32[Array, ""],
    token: Int32[Array, " B"],
    previous: Float32[Array, "B H"],
) -> tuple[State, Float32[Array, "B H"], Float32[Array, "B vocab"]]:
    """One link in a chain of drafts: a provisional cache entry, the head's output, its logits."""
    run = DecodePass(setup, state, batch.slots, batch.tables, offset=depth, width=1)
    hidden = model.mtp(model.embed(token, run), previous, run)
    return run.state(), hidden, model.logits(hidden, run)


def first_link(state: State, slots: Int32[Array, " B"]) -> Chain:
    held = state.slots
    own = jax.tree.map(lambda rows: rows[slots], held.drafter)
    return Chain(held.token[slots], held.hidden[slots, 0], own)


def guess_next(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: DecodeBatch,
    depth: Int32[Array, ""],
    chain: Chain,
) -> tuple[State, Array, Chain]:
    """Ask the drafter for ids or logits. Only the head's provisional cache entries change."""
    model = assemble(setup.config, weights)
    vocab = setup.config.vocab_size
    run = DecodePass(setup, state, batch.slots, batch.tables, offset=depth, width=1)

    def embed(tokens: Array) -> Array:
        return model.embed(as_ids(tokens, vocab), run)

    def head(tokens: Array, hidden: Array) -> Array:
        if not setup.config.has_head:
            raise InputError("the drafter calls the MTP head, and the checkpoint has none")
        return model.mtp(embed(tokens), hidden, run)

    def first_logits(hidden: Array, count: int, whole: Array | None = None) -> Array:
        return run.first_logits(hidden, model.output_matrix, count, whole)

    facts = chain.token, chain.hidden, run.starts, depth
    context = DraftContext(
        *facts,
        embed,
        lambda hidden: model.logits(hidden, run),
        head,
        first_logits,
        lambda hidden, tokens: run.logits_of(hidden, model.output_matrix, as_ids(tokens, vocab)),
    )
    guess, chain = setup.drafting.draft(weights, chain, context, vocab)
    return run.state(), guess, chain


def _draft(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Int32[Array, "B k"]]:
    held = state.slots
    slots = batch.slots
    k = batch.script.shape[1]
    if k == 0:
        return state, batch.script

    def link(depth: Array, carry: tuple) -> tuple:
        pages, chain, drafts = carry
        after, guess, chain = guess_next(setup, weights, State(held, pages), batch, depth, chain)
        if guess.ndim == 2:
            positions = held.length[slots] + depth + 1
            before = jnp.full_like(slots, depth)
            rows = guess, slots, positions, drafts, before, slots != SCRATCH
            guess = sample(held.sampler, *rows, kernels=setup.kernels, report=False).token
        token = jnp.where(batch.scripted, batch.script[:, depth], guess)
        drafts = jnp.where(jnp.arange(k) == depth, token[:, None], drafts)
        return after.pages, chain._replace(token=token), drafts

    start = state.pages, first_link(state, slots), jnp.zeros_like(batch.script)
    # A loop would run on the host, and cut the step's CUDA graph in pieces.
    unroll = setup.kernels.gpu and bool(setup.kernels.pallas)
    pages, _, drafts = lax.fori_loop(0, k, link, start, unroll=unroll)
    if setup.mesh and not setup.drafting.is_head:  # It may not guess alike on every device.
        drafts = lax.all_gather(drafts, AXIS)[0]
    return State(held, pages), drafts
