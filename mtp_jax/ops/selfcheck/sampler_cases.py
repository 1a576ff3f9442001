"""Test cases for the sampler's operations. They follow the conventions of `cases`."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from mtp_jax.ops.draw import DrawParams
from mtp_jax.ops.selfcheck.case import Case, Rerun
from mtp_jax.ops.selfcheck.inputs import noise

# Whether a row is sampled, its top-k, its top-p, and the spread of its logits.
_STYLES = [
    (True, 20, 0.95, 3),
    (False, 5, 0.5, 3),
    (True, 0, 1, 1),
    (True, 0, 0.9, 1),
    (True, 300, 1, 1),
    (True, 0, 0.6, 8),
]


def draw_case(rows: int, vocab: int) -> Case:
    """The rows cycle through `_STYLES`, and one row of padding follows them."""
    styles: Any = np.resize(np.array(_STYLES, np.float32), (rows + 1, 4))
    sampled, top_k, top_p, spreads = styles.T
    logits = _tied_logits(spreads, vocab)
    logits -= logits.max(1, keepdims=True)
    seeds: Any = np.random.default_rng(rows).integers(2**32, size=(rows + 1, 2), dtype=np.uint32)
    positions: Any = np.arange(rows + 1, dtype=np.int32) * 1009
    params = DrawParams(sampled > 0, top_k.astype(np.int32), top_p.copy(), seeds, positions)
    arrays = logits, params

    def live(result: Any) -> list[np.ndarray]:
        thresholds, tokens = result
        kept = (logits >= thresholds[:, None]) & np.isfinite(logits)
        return [kept.sum(1)[:rows], tokens[:rows]]

    return Case(
        "draw",
        f"{rows} rows of {vocab}",
        arrays,
        (),
        live=live,
        rerun=Rerun.of_tokens(slice(1), jax.tree.map(lambda x: x[:1], arrays)),
        tolerance=0,
        traffic=logits[:rows].nbytes,
    )


def score_case(rows: int, vocab: int) -> Case:
    """The second row has only three finite logits. One row of padding follows the others."""
    logits = _tied_logits(np.full(rows + 1, 3, np.float32), vocab)
    tokens = np.arange(rows + 1, dtype=np.int32) * 7 % vocab
    logits[1:2] = np.where(np.isin(np.arange(vocab), (7, 8, vocab - 1)), logits[1:2], -np.inf)
    wanted = np.arange(rows + 1) < rows
    arrays = logits, tokens, wanted

    def live(scores: Any) -> list[np.ndarray]:
        listed = np.isfinite(scores.top_logprobs[:rows])
        return [
            scores.logprob[:rows],
            scores.rank[:rows],
            np.where(listed, scores.top_tokens[:rows], 0),
            np.where(listed, scores.top_logprobs[:rows], 1),
        ]

    return Case(
        "score",
        f"{rows} rows of {vocab}",
        arrays,
        (),
        live=live,
        rerun=Rerun.of_tokens(slice(1), jax.tree.map(lambda x: x[:1], arrays)),
        tolerance=2e-6,  # A rank or an id that is off by one exceeds this, in any vocabulary.
        traffic=logits[:rows].nbytes,
    )


def _tied_logits(
    spreads: Float32[np.ndarray, " rows"], vocab: int
) -> Float32[np.ndarray, "rows vocab"]:
    """The logits are coarse, so that no threshold depends on rounding. The last row is NaN."""
    logits = np.round(noise((len(spreads), vocab)) * spreads[:, None] * 4) / 4
    logits[:, 3::97] = -np.inf
    logits[-1] = np.nan
    return logits
