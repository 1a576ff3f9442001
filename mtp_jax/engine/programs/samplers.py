"""The samplers of all slots, as the state holds them.

Every array of the state costs the host time in every step, so their settings share one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.sampling.logits import Sampler
from mtp_jax.sampling.params import SamplingParams

_TABLES = "bias", "is_end_token", "in_prompt", "counts", "banned"
_FLOATS = (
    *("temperature", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
_INTEGERS = "top_k", "first_end_position"
_SWITCHES = "wants_logprobs", "processed_logprobs"


class Samplers(struct.PyTreeNode):
    """The fields other than `settings` are those of `Sampler`."""

    settings: Int32[Array, "*S settings"]  # The bits of the seed, the floats and so on.
    bias: Float32[Array, "*S vocab"]
    is_end_token: Bool[Array, "*S vocab"]
    in_prompt: Bool[Array, "*S vocab"]
    counts: Int32[Array, "*S vocab"]
    banned: UInt32[Array, "*S window words"]

    @staticmethod
    def row(sampler: Sampler, window: int) -> "Samplers":
        """One slot's, in host memory, with masks for so many positions."""
        floats = np.array([getattr(sampler, name) for name in _FLOATS], np.float32)
        others = np.array([getattr(sampler, name) for name in _INTEGERS + _SWITCHES], np.int32)
        settings = np.concatenate([sampler.seed.view(np.int32), floats.view(np.int32), others])
        fields: dict[str, Any] = {name: getattr(sampler, name) for name in _TABLES}
        banned = np.zeros((window, sampler.banned.shape[1]), np.uint32)
        banned[: len(sampler.banned)] = sampler.banned
        fields |= {"settings": settings, "banned": banned}
        return Samplers(**fields)

    @staticmethod
    def empty(slots: int, vocab: int, window: int) -> "Samplers":
        one = Samplers.row(Sampler.of(SamplingParams(), 0, [], [], vocab, False), window)
        return jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), one)

    def unpacked(self) -> Sampler:
        names = _FLOATS + _INTEGERS + _SWITCHES
        fields = {name: self.settings[:, at] for at, name in enumerate(names, 2)}
        fields |= {name: lax.bitcast_convert_type(fields[name], jnp.float32) for name in _FLOATS}
        fields |= {name: fields[name] != 0 for name in _SWITCHES}
        fields |= {name: getattr(self, name) for name in _TABLES}
        return Sampler(seed=lax.bitcast_convert_type(self.settings[:, :2], jnp.uint32), **fields)

    def counting(
        self, slots: Int32[Array, " B"], tokens: Int32[Array, "B W"], emitted: Bool[Array, "B W"]
    ) -> "Samplers":
        """Return the samplers with the tokens that were `emitted` added to their counts."""
        return self.replace(counts=self.counts.at[slots[:, None], tokens].add(emitted))
