"""The programs that only score given tokens or drafts."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.drafters.drafting import DraftCarry
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.draft import draft_step, init_draft
from mtp_jax.engine.programs.logits import all_logits
from mtp_jax.engine.programs.rows import DecodeBatch, window_rows
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.logprobs import Scores


def block_scores(
    setup: Setup, weights: Weights, hidden: Float32[Array, "L H"], tokens: Int32[Array, " L"]
) -> Scores:
    """Score each of `tokens` under the logits of the hidden state in its row."""
    logits = all_logits(setup, weights, hidden)
    return setup.kernels.score(logits, tokens, jnp.ones(len(tokens), bool))


def token_logprobs(
    setup: Setup,
    weights: Weights,
    hidden: Float32[Array, "N L H"],
    tokens: Int32[Array, "N L"],
    count: Int32[Array, ""],
) -> Float32[Array, "N L"]:
    """Just the log-probabilities of the first `count` blocks, with NaN for logits not finite.

    The blocks share one call, and so the memory for their logits, which a CPU is slow to allocate.
    """

    def one_block(index: Array, logprobs: Array) -> Array:
        scores = block_scores(setup, weights, hidden[index], tokens[index])
        return logprobs.at[index].set(jnp.where(scores.finite, scores.logprob, jnp.nan))

    return lax.fori_loop(0, count, one_block, jnp.zeros(tokens.shape))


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
    rows = window_rows(state.slots.length, batch.slots, batch.tables, offset=depth, width=1)
    cache = Cache(setup, rows, state.pages, state.slots.deltanet)
    cache, hidden = cache.run(lambda ctx: model.mtp(model.embed(token, ctx), previous, ctx))
    return state.replace(pages=cache.pages), (hidden, model.logits(hidden, cache.context))


def greedy_block_drafts(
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
    state, carry = init_draft(setup, weights, state.replace(slots=moved), batch)

    def one_depth(carry: DraftCarry, depth: Array) -> tuple[DraftCarry, Array]:
        _, guess, carry = draft_step(setup, weights, state, batch, depth, carry)
        if guess.ndim == 1:
            guess = jnp.log(jax.nn.one_hot(guess, setup.config.vocab_size))
        return carry._replace(token=guess.argmax(1)), guess

    _, logits = lax.scan(one_depth, carry, jnp.arange(batch.k))
    return state.replace(slots=old), logits
