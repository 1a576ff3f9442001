"""Works out which drafts two other acceptance rules would have accepted on a given text.

Let p be the target model's distribution and q the drafter's.

- `rejection` is rejection sampling (arXiv 2211.17192). It emits a token x as an accepted draft with
  probability min(p(x), q(x)), and emits x with probability p(x) in all. So, given that the text has
  x, the draft was accepted with probability min(1, q(x) / p(x)).
- `greedy_drafts` is the same rule when the drafter always proposes its most likely token, which is
  vLLM's default. The draft was then accepted exactly if x is that token.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from mtp_jax.engine.custom_programs import (
    DecodeBatch,
    Setup,
    State,
    draft_step,
    init_draft,
    program,
)
from mtp_jax.engine.outputs import CompletionOutput
from mtp_jax.engine.request import RequestSequence
from mtp_jax.llm import LLM, engine_of
from mtp_jax.model.network import Weights
from mtp_jax.sampling.logits import GREEDY_BELOW, apply_penalties, filtered
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Prompt

RULES = ("rejection", "greedy_drafts")


def acceptance_probabilities(
    llm: LLM, prompt: Prompt, params: SamplingParams, output: CompletionOutput, k: int
) -> dict[str, Float[np.ndarray, "T k"]]:
    """Return, for each of `RULES`, the probability that draft d of a step at token t is accepted.

    Row 0 is the output's second token, because the first comes from prefill. `llm` must report
    processed log-probabilities. The output is generated once more, with drafts that are all wrong,
    so that a step starts at every token and the drafter can be queried there.
    """
    engine = engine_of(llm)
    vocab_size = engine.frontend.vocab_size
    tokens = output.token_ids
    per_step = []

    def query_drafter(sequence: RequestSequence) -> Sequence[int]:
        upcoming = tokens[len(sequence.token_ids) :][:k]
        upcoming += [0] * (k - len(upcoming))
        per_step.append(engine.probe(_score_drafts_program, sequence, upcoming))
        return [(token + 1) % vocab_size for token in upcoming]

    # The script must see every token so far, so the engine may not run ahead.
    with engine.overriding(k=k, script=query_drafter, run_ahead=False):
        (rerun,) = llm.generate(prompt, replace(params, logprobs=0), use_tqdm=False)
    steps = len(per_step)
    scores = np.reshape(jax.device_get(per_step), (steps, 2, k))
    log_q = scores[:, 0]
    is_argmax = scores[:, 1]
    if params.temperature < GREEDY_BELOW:
        return dict.fromkeys(RULES, is_argmax)

    entries = zip(rerun.outputs[0].logprobs or (), tokens, strict=False)
    token_logprobs = np.array([entry[token].logprob for entry, token in entries] + [0.0] * k)
    log_p = token_logprobs[1 + np.arange(steps)[:, None] + np.arange(k)]
    return {"rejection": np.exp(np.minimum(log_q - log_p, 0)), "greedy_drafts": is_argmax}


def _score_drafts(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Float32[Array, "2 k"]]:
    """Feed one sequence's drafter the k tokens in `batch.script`, as if it had drafted them.

    Row 0 of the result is each token's log q. Row 1 is 1 where it is the drafter's first choice.
    """
    slots = state.slots
    (slot,) = batch.slots
    (tokens,) = batch.script
    sampler = jax.tree.map(lambda rows: rows[slot], slots.sampler)
    sampler = sampler.replace(temperature=jnp.maximum(sampler.temperature, GREEDY_BELOW))

    def score_draft(carry: tuple, depth: Int32[Array, ""]) -> tuple[tuple, Float32[Array, " 2"]]:
        pages, draft_carry, counts = carry
        token = tokens[depth]
        after, guess, draft_carry = draft_step(
            setup, weights, state.replace(pages=pages), batch, depth, draft_carry
        )
        if guess.ndim == 1:  # The drafter returned a token id, and no logits.
            is_argmax = guess[0] == token
            log_q = jnp.where(is_argmax, 0, -jnp.inf)
        else:
            position = slots.length[slot] + depth + 1
            logits = apply_penalties(guess[0], sampler, counts, position)
            is_argmax = logits.argmax() == token
            log_q = jax.nn.log_softmax(filtered(logits, sampler))[token]
        log_q = jnp.where(jnp.isnan(log_q), -jnp.inf, log_q)
        draft_carry = draft_carry._replace(token=token[None])
        counts = counts.at[token].add(1)
        return (after.pages, draft_carry, counts), jnp.stack([log_q, is_argmax])

    state, draft_carry = init_draft(setup, weights, state, batch)
    start = (state.pages, draft_carry, sampler.counts)
    (pages, _, _), scores = lax.scan(score_draft, start, jnp.arange(len(tokens)))
    return state.replace(pages=pages), scores.T


_score_drafts_program = program(_score_drafts, stateful=True)
