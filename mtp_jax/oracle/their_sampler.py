"""The sampler of the engine under test: our own, under that engine's rules."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.oracle.conventions import Rules
from mtp_jax.oracle.output import Output
from mtp_jax.sampling.logits import Sampler, filtered
from mtp_jax.text.frontend import Frontend

_NEVER = np.int32(2**31 - 1)


class TheirSampler(struct.PyTreeNode):
    """Its fields are arrays, so that all engines share one compiled program."""

    sampler: Sampler
    filter_temperature: Float32[Array, ""]  # The temperature at which top-p and min-p are applied.
    min_p_last: Bool[Array, ""]
    may_filter_jointly: Bool[Array, ""]

    @staticmethod
    def under(sampler: Sampler, rules: Rules) -> "TheirSampler":
        has_both = sampler.top_k > 0 and sampler.top_p < 1
        temperature = 1 if rules.filters_before_temperature else sampler.temperature
        flags = np.bool_(rules.min_p_last), np.bool_(rules.may_filter_jointly and has_both)
        return TheirSampler(sampler, np.float32(temperature), *flags)  # type: ignore[arg-type]

    @staticmethod
    def of(output: Output, frontend: Frontend) -> "TheirSampler":
        """Its counts are still to be filled in."""
        rules = output.rules
        params = replace(output.params, temperature=0) if output.greedy else output.params
        ends = output.engine.end_tokens(frontend).union(params.stop_token_ids or ())
        bans = rules.bans_end_tokens and params.ignore_eos
        bad = output.constraint.ours.bad_tokens if output.constraint else ()
        sampler = Sampler.of(params, 0, output.prompt, ends, frontend.vocab_size, False, bad)
        if bans:
            sampler = sampler.replace(first_end_position=_NEVER)
        if not rules.repetition_counts_prompt or rules.penalty_window is not None:
            sampler = sampler.replace(in_prompt=np.zeros_like(sampler.in_prompt))
        return TheirSampler.under(sampler, rules)

    def probs(self, logits: Float32[Array, " vocab"]) -> Float32[Array, " vocab"]:
        """The distribution that it draws from, given the logits after penalties."""
        return self._over(self._kept(logits, self.sampler), logits)

    def joint_probs(self, logits: Float32[Array, " vocab"]) -> Float32[Array, " vocab"]:
        """The same if top-p ignores top-k. It is all zeros unless the engine may do that."""

        def joint() -> Array:
            without_top_k = self._kept(logits, self.sampler.replace(top_k=jnp.int32(0)))
            without_top_p = self._kept(logits, self.sampler.replace(top_p=jnp.float32(1)))
            return self._over(without_top_k & without_top_p, logits)

        return lax.cond(self.may_filter_jointly, joint, lambda: jnp.zeros_like(logits))

    def _kept(self, logits: Float32[Array, " vocab"], sampler: Sampler) -> Bool[Array, " vocab"]:
        first_min_p = jnp.where(self.min_p_last, 0, sampler.min_p)
        first = sampler.replace(temperature=self.filter_temperature, min_p=first_min_p)
        scaled = filtered(logits, first)
        return jnp.isfinite(scaled) & (scaled >= jnp.log(sampler.min_p))

    def _over(
        self, kept: Bool[Array, " vocab"], logits: Float32[Array, " vocab"]
    ) -> Float32[Array, " vocab"]:
        return jax.nn.softmax(jnp.where(kept, logits / self.sampler.temperature, -jnp.inf))


def penalised_tokens(output: Output, count: int) -> list[int]:
    """The tokens that the penalties count once the output has `count` tokens."""
    window = output.rules.penalty_window
    if window is None:
        return output.tokens[:count]
    return (output.prompt + output.tokens[:count])[max(len(output.prompt) + count - window, 0) :]


def forgotten_tokens(output: Output) -> Int32[np.ndarray, " T"]:
    """The token that leaves the penalties' window as each of the output's joins it, or -1."""
    window = output.rules.penalty_window
    if window is None:
        return np.full(len(output.tokens), -1, np.int32)
    leaving = np.arange(len(output.prompt), output.length) - min(window, output.length)
    everything = np.array(output.prompt + output.tokens, np.int32)
    return np.where(leaving >= 0, everything[leaving], -1).astype(np.int32)
