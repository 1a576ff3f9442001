"""The result of a decode step. It reaches the host as one array, which takes one transfer."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Int32

from mtp_jax.ops.logprobs import Scores

PackedDecoded = Int32[Array, "B W columns"]
TOKEN, FINITE, ACCEPTED, _DRAFT, _LOGPROB, _RANK, _TOP = range(7)


class Decoded(struct.PyTreeNode):
    """Row i emitted the first `accepted[i] + 1` tokens of `scores`."""

    drafts: Int32[Array, "B k"]
    accepted: Int32[Array, " B"]
    scores: Scores

    def packed(self) -> PackedDecoded:
        scores = self.scores
        columns = [
            scores.token,
            scores.finite.astype(jnp.int32),
            jnp.broadcast_to(self.accepted[:, None], scores.token.shape),
            jnp.pad(self.drafts, ((0, 0), (0, 1))),
            scores.logprob,
            scores.rank,
        ]
        parts = [*(x[..., None] for x in columns), scores.top_tokens, scores.top_logprobs]
        return jnp.concatenate([lax.bitcast_convert_type(x, jnp.int32) for x in parts], axis=2)

    @staticmethod
    def unpacked(packed: Int32[np.ndarray, "B W columns"]) -> "Decoded":
        """On the host."""
        words: Any = packed
        middle = (_TOP + words.shape[2]) // 2
        scores = Scores(
            token=words[..., TOKEN],
            finite=words[..., FINITE] != 0,
            logprob=words.view(np.float32)[..., _LOGPROB],
            rank=words[..., _RANK],
            top_tokens=words[..., _TOP:middle],
            top_logprobs=words.view(np.float32)[..., middle:],
        )
        return Decoded(words[:, :-1, _DRAFT], words[:, 0, ACCEPTED], scores)
