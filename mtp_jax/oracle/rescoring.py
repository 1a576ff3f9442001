"""Runs outputs through our prefill, once in float32 and once under each simulated rounding."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, repeat

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32, UInt32

from mtp_jax.engine import scoring
from mtp_jax.engine.custom_programs import PrefillBatch
from mtp_jax.engine.scoring import Scorer
from mtp_jax.limits import BLOCK
from mtp_jax.oracle.evidence import Evidence, block_evidence
from mtp_jax.oracle.imitation import rounded_prefill
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.rounding import Precision, Rounding, roundings
from mtp_jax.oracle.their_sampler import TheirSampler, forgotten_tokens, penalised_tokens
from mtp_jax.sampling.masks import mask_words

Group = dict[scoring.Sequence, Output]
"""Outputs that fit in the scorer together, each under the sequence that holds its tokens."""


def rescore(scorer: Scorer, outputs: Sequence[Output], precision: Precision) -> Iterator[Evidence]:
    """Yield the evidence for each output, every one of which must have a token."""
    simulated = roundings(precision)
    for group in groups(scorer, outputs):
        runs = [hidden_states(scorer, group)]
        for rounding in simulated:
            prefill = partial(_rounded_prefill, scorer, group, rounding)
            runs.append(hidden_states(scorer, group, prefill))
        for output, *hidden in zip(group.values(), *runs, strict=True):
            yield output_evidence(scorer, output, np.stack(hidden), simulated[0])


def groups(scorer: Scorer, outputs: Sequence[Output]) -> Iterator[Group]:
    """Divide outputs into groups, in order. An output's last token predicts nothing we need."""
    remaining = iter(outputs)
    for sequences in scorer.groups(output.prompt + output.tokens[:-1] for output in outputs):
        yield dict(zip(sequences, islice(remaining, len(sequences)), strict=True))


def hidden_states(
    scorer: Scorer, group: Group, prefill: scoring.Prefill | None = None
) -> list[Float32[np.ndarray, "_ H"]]:
    """For each output, return the hidden states that predict its tokens."""
    last_prompt_positions = [len(output.prompt) - 1 for output in group.values()]
    return scorer.hidden_states(list(group), last_prompt_positions, prefill)


def _rounded_prefill(
    scorer: Scorer, group: Group, rounding: Rounding, blocks: scoring.Blocks, batch: PrefillBatch
) -> Float32[Array, "N L H"]:
    prompt_lengths = np.zeros(len(batch.tokens), np.int32)
    prompt_lengths[: len(blocks)] = [len(group[sequence].prompt) for sequence, _ in blocks]
    return scorer.run(rounded_prefill, batch, rounding, prompt_lengths)


def output_evidence(
    scorer: Scorer, output: Output, hidden: Float32[np.ndarray, "runs T H"], rounding: Rounding
) -> Evidence:
    """Compute the evidence a block at a time. `rounding` applies to the simulated runs' logits."""
    vocab_size = scorer.frontend.vocab_size
    theirs = TheirSampler.of(output, scorer.frontend)
    num_tokens = len(output.tokens)
    padding = -num_tokens % BLOCK
    tokens = np.pad(np.array(output.tokens, np.int32), (0, padding))
    forgotten = np.pad(forgotten_tokens(output), (0, padding))
    hidden = np.pad(hidden, ((0, 0), (0, padding), (0, 0)))
    masks = _masks(output, vocab_size)
    blocks = []
    for start in range(0, num_tokens, BLOCK):
        counted = np.array(penalised_tokens(output, start), np.int32)
        counts = np.bincount(counted, minlength=vocab_size).astype(np.int32)
        positions = np.arange(BLOCK, dtype=np.int32) + len(output.prompt) + start
        evidence = block_evidence(
            scorer.setup,
            scorer.weights,
            hidden[:, start : start + BLOCK],
            rounding,
            theirs.replace(sampler=theirs.sampler.replace(counts=counts)),
            tokens[start : start + BLOCK],
            forgotten[start : start + BLOCK],
            positions,
            next(masks),
        )
        blocks.append(jax.device_get(evidence))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:num_tokens], *blocks)


def _masks(output: Output, vocab_size: int) -> Iterator[UInt32[np.ndarray, "L 2 words"]]:
    """For each block, the tokens that its positions certainly allow, and those that they may."""
    if output.constraint is None:
        yield from repeat(np.full((BLOCK, 2, mask_words(vocab_size)), 2**32 - 1, np.uint32))
        return
    positions = output.constraint.positions(output.tokens)
    while True:
        yield np.array([(one.certain, one.possible) for one in islice(positions, BLOCK)])
