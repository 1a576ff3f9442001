"""Random work for the sampler's operations, made as in `cases`."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float32

from mtp_jax.ops.draw import DrawParams
from mtp_jax.ops.logprobs import Scores
from mtp_jax.ops.selfcheck.cases import Case, noise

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
    """The rows take the styles in turn. One of padding follows them."""
    styles = np.resize(np.array(_STYLES, np.float32), (rows + 1, 4))
    sampled, top_k, top_p, spreads = styles.T
    logits = _tied_logits(spreads, vocab)
    logits -= logits.max(1, keepdims=True)
    seeds = np.random.default_rng(rows).integers(2**32, size=(rows + 1, 2), dtype=np.uint32)
    positions = np.arange(rows + 1, dtype=np.int32) * 1009
    arrays: Any = sampled > 0, top_k.astype(np.int32), top_p.copy(), seeds, positions
    work = logits, DrawParams(*arrays)

    def live(result: Any) -> list[np.ndarray]:
        least, tokens = result
        kept = (logits >= least[:, None]) & np.isfinite(logits)
        return [kept.sum(1)[:rows], tokens[:rows]]

    return Case(
        "draw",
        f"{rows} rows of {vocab}",
        work,
        (),
        live=live,
        alone=jax.tree.map(lambda x: x[:1], work),
        place=(0,),
        tolerance=0,
        traffic=logits[:rows].nbytes,
    )


def score_case(rows: int, vocab: int) -> Case:
    """The second row has only three finite logits. One of padding follows the rows."""
    logits = _tied_logits(np.full(rows + 1, 3, np.float32), vocab)
    tokens = np.arange(rows + 1, dtype=np.int32) * 7 % vocab
    logits[1:2] = np.where(np.isin(np.arange(vocab), (7, 8, vocab - 1)), logits[1:2], -np.inf)
    work = logits, tokens, np.arange(rows + 1) < rows

    def live(scores: Scores) -> list[np.ndarray]:
        listed = np.isfinite(scores.top_logprobs[:rows])
        parts: Any = (
            scores.logprob[:rows],
            scores.rank[:rows],
            np.where(listed, scores.top_tokens[:rows], 0),
            np.where(listed, scores.top_logprobs[:rows], 1),
        )
        return list(parts)

    return Case(
        "score",
        f"{rows} rows of {vocab}",
        work,
        (),
        live=live,
        alone=jax.tree.map(lambda x: x[:1], work),
        place=(0,),
        tolerance=2e-6,  # Less than one token in any vocabulary.
        traffic=logits[:rows].nbytes,
    )


def _tied_logits(
    spreads: Float32[np.ndarray, " rows"], vocab: int
) -> Float32[np.ndarray, "rows n"]:
    """Coarse, so that no threshold hangs on a sum's rounding. The last row is NaN."""
    logits = np.round(noise((len(spreads), vocab)) * spreads[:, None] * 4) / 4
    logits[:, 3::97] = -np.inf
    logits[-1] = np.nan
    return logits
