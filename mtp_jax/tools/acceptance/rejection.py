"""What rejection sampling (arXiv 2211.17192) would have accepted on a given text.

It accepts a draft from q and emits x with probability min(p(x), q(x)), and emits x with p(x) in
all. So, given the text, a draft was accepted with probability min(1, q(x) / p(x)). If drafts are
greedy, as vLLM's are by default, one was accepted just where x is the drafter's first choice.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32

from mtp_jax import LLM, CompletionOutput, SamplingParams
from mtp_jax.engine.programs.decode import DecodeBatch, first_link, guess_next
from mtp_jax.engine.programs.jitted import program
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.engine.request import Sample
from mtp_jax.model.network import Weights
from mtp_jax.sampling.logits import GREEDY_BELOW, apply_penalties, filtered

RULES = ("rejection", "greedy_drafts")


def chances(
    llm: LLM, prompt: Any, params: SamplingParams, answer: CompletionOutput, k: int
) -> dict[str, Float[np.ndarray, "T k"]]:
    """By rule, for each token after the first. The engine must give processed log-probabilities.

    The answer is made again, with drafts that are all wrong, so that a step starts at every token.
    """
    engine = llm._engine
    tokens = answer.token_ids
    found = []

    def before_step(sample: Sample) -> Sequence[int]:
        coming = (tokens[len(sample.token_ids) :] + [0] * k)[:k]
        batch = engine.runner.decode_batch([sample], k, {0: coming}, size=1)
        found.append(engine.runner.run(_along_text, batch))
        return [(token + 1) % engine.frontend.vocab_size for token in coming]

    runs_ahead = engine.runs_ahead
    engine.k = k
    engine.script = before_step
    engine.runs_ahead = False  # The script must see every token.
    try:
        (again,) = llm.generate(prompt, replace(params, logprobs=0), use_tqdm=False)[0].outputs
    finally:
        engine.script = None
        engine.runs_ahead = runs_ahead
    drafter, first = np.reshape(jax.device_get(found), (len(found), 2, k)).swapaxes(0, 1)
    if params.temperature < GREEDY_BELOW:
        return dict.fromkeys(RULES, first)
    scored = zip(again.logprobs or (), tokens, strict=False)
    model = np.array([entry[token].logprob for entry, token in scored] + [0.0] * k)
    model = model[1 + np.arange(len(found))[:, None] + np.arange(k)]
    return dict(zip(RULES, (np.exp(np.minimum(drafter - model, 0)), first), strict=True))


def _draft_along_text(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch
) -> tuple[State, Float32[Array, "2 k"]]:
    """For one request's script: each token's log q, and whether the drafter puts it first."""
    held = state.slots
    (slot,) = batch.slots
    (text,) = batch.script
    sampler = jax.tree.map(lambda x: x[slot], held.sampler)
    sampler = sampler.replace(temperature=jnp.maximum(sampler.temperature, GREEDY_BELOW))

    def link(carry: tuple, depth: Array) -> tuple[tuple, Array]:
        pages, chain, counts = carry
        token = text[depth]
        after, guess, chain = guess_next(setup, weights, State(held, pages), batch, depth, chain)
        if guess.ndim == 1:
            first = guess[0] == token
            logprob = jnp.where(first, 0, -jnp.inf)
        else:
            logits = apply_penalties(guess[0], sampler, counts, held.length[slot] + depth + 1)
            first = logits.argmax() == token
            logprob = jax.nn.log_softmax(filtered(logits, sampler))[token]
        carry = after.pages, chain._replace(token=token[None]), counts.at[token].add(1)
        return carry, jnp.stack([jnp.where(jnp.isnan(logprob), -jnp.inf, logprob), first])

    start = state.pages, first_link(state, batch.slots), sampler.counts
    (pages, _, _), found = lax.scan(link, start, jnp.arange(len(text)))
    return State(held, pages), found.T


_along_text = program(_draft_along_text, stateful=True)
