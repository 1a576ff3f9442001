"""How each engine turns a seed into a token, so that a sampled token can be judged by itself.

The formulas are those of vLLM 0.36.0, SGLang 1.0.1 and llama.cpp f5e6915. They are internal to
those engines, so `verdict/replay.py` uses one only where it fits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from mtp_jax.engine.request import sample_seed
from mtp_jax.limits import BLOCK
from mtp_jax.ops.noise import gumbel
from mtp_jax.oracle.scoring.candidates import Column, Draws, Flags, Kept, Table, factor

_LEAST_MARGIN = 1e-5
_MAX_MARGIN = 100.0
_BISECTION_STEPS = 12
_TINY = 1e-300
_SGLANG_SAMPLE_STEP = 0x9E3779B97F4A7C15


class Outcome(NamedTuple):
    is_drawn: Bool[np.ndarray, "T 1"]  # Whether the seed can give the emitted token.
    chance: Column  # At least the probability that an unrelated seed would.


Test = Callable[[Column], Outcome]
"""Replays an output's draws, given how far each one's logits may move."""


class Recipe(NamedTuple):
    test: Callable[[Draws, int, int], Test]  # It also takes the vocabulary's size and the seed.
    engines: tuple[str, ...]  # The conventions under which it is tried.
    # Whether each draw takes the next number of one stream, so that an extra draw shifts the rest.
    is_stream: bool = False
    # Whether the engine can also sample its drafts, and then follows this for only some tokens.
    may_hold_in_part: bool = False
    may_draft_rarely: bool = False  # Whether it can be set to draft only where it is sure.


def replay_test(name: str, draws: Draws, vocab: int) -> Test:
    assert draws.output.seed is not None
    return RECIPES[name].test(draws, vocab, draws.output.seed)


def margins(test: Test, count: int) -> Float[np.ndarray, " T"]:
    """How far the logits must move for the seed to give each token."""
    low, high = np.full((count, 1), _LEAST_MARGIN), np.full((count, 1), _MAX_MARGIN)
    is_exact = test(low).is_drawn
    for _ in range(0 if is_exact.all() else _BISECTION_STEPS):
        middle = np.sqrt(low * high)
        is_enough = test(middle).is_drawn
        low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
    return np.where(is_exact, 0, low)[:, 0]


def murmur(
    seed: int, positions: Int[np.ndarray, "T 1"], columns: np.ndarray
) -> UInt32[np.ndarray, "T n"]:
    """The 32-bit MurmurHash3 of a 64-bit seed, a position and a column."""

    def rotated(x: np.ndarray, bits: int) -> np.ndarray:
        return x << bits | x >> 32 - bits

    state = np.zeros((1, 1), np.uint32)
    for word in (seed % 2**32, seed % 2**64 >> 32, positions, columns):
        scrambled = rotated(np.atleast_2d(word).astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state ^ scrambled, 13) * 5 + 0xE6546B64
    state ^= 16  # The number of bytes.
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * multiplier
    return state


def vllm_noise(seed: int, positions: Int[np.ndarray, "T 1"], ids: np.ndarray) -> Table:
    return -np.log(-np.log1p(-(murmur(seed, positions, ids) + 0.5) / 2**32))


def sglang_noise(seed: int, positions: Int[np.ndarray, "T 1"], columns: np.ndarray) -> Table:
    uniform = murmur(seed, positions, columns) / (2**32 - 1)
    return -np.log(-np.log(np.clip(uniform, _TINY, 1 - 2**-53)))


def vllm_coins(seed: int, positions: Int[np.ndarray, "T 1"]) -> Column:
    """Triton's uniform numbers, which come from the first word of Philox 4x32 with ten rounds."""
    low = 2**32 - 1
    first: np.ndarray = positions.astype(np.uint64)
    second = third = fourth = np.zeros_like(first)
    for turn in range(10):
        left, right = first * 0xD2511F53, third * 0xCD9E8D57
        first = right >> 32 ^ second ^ (seed + turn * 0x9E3779B9) & low
        third = left >> 32 ^ fourth ^ ((seed >> 32) + turn * 0xBB67AE85) & low
        second, fourth = right & low, left & low
    return np.minimum(first, low - first) * 4.6566127342e-10


def llama_cpp_uniforms(seed: int, count: int) -> Column:
    """GNU's C++ library makes a double of two outputs of a Mersenne Twister, the low word first."""
    words = np.random.RandomState(seed % 2**32).randint(2**32, size=(count, 2), dtype=np.uint32)
    return words[:, :1] / 2**64 + words[:, 1:] / 2**32


_our_noise = jax.jit(jax.vmap(gumbel, (None, 0, None, 0)), static_argnums=2)


def _positions(draws: Draws) -> Int[np.ndarray, "T 1"]:
    """That of the last token that was fed in before each draw."""
    return np.arange(len(draws.output.prompt), draws.output.length)[:, None] - 1


def _ours(draws: Draws, vocab: int, seed: int) -> Test:
    key = np.array(divmod(sample_seed(seed, draws.output.sample_index) % 2**64, 2**32), np.uint32)
    table = np.hstack([_positions(draws) + 1, draws.ids]).astype(np.int32)
    blocks = np.pad(table, ((0, -len(table) % BLOCK), (0, 0))).reshape(-1, BLOCK, table.shape[1])
    noise = np.concatenate([_our_noise(key, x[:, 0], vocab, x[:, 1:]) for x in blocks])
    return lambda move: _wins(draws, noise[: len(table)], draws.kept(move), move)


def _vllm(draws: Draws, vocab: int, seed: int) -> Test:
    noise = vllm_noise(seed + draws.output.sample_index, _positions(draws), draws.ids)
    return lambda move: _wins(draws, noise, draws.kept(move), move)


def _vllm_with_drafts(draws: Draws, vocab: int, seed: int) -> Test:
    """A draft is accepted if a coin is below its probability. If not, the draw leaves it out.

    The drafts are not known, so a token may have won, have been the draft, or have been the
    runner-up to a rejected one.
    """
    seed += draws.output.sample_index
    noise = vllm_noise(seed, _positions(draws), draws.ids)
    coins = vllm_coins(seed, _positions(draws))

    def test(move: Column) -> Outcome:
        kept, gain = draws.kept(move), factor(move, draws.temperature)
        better = _better(draws, noise, kept, move)
        highest = _share(draws.mass(draws.is_own) * gain, draws.mass(kept.surely & ~draws.is_own))
        rivals_lowest = _share(draws.mass(better), draws.mass(kept.maybe & ~better) * gain)
        is_redrawn = (better.sum(1, keepdims=True) <= 1) & (coins >= rivals_lowest)
        chance = np.minimum(3 * _wins(draws, noise, kept, move).chance, 1)
        return Outcome(is_redrawn | (coins < highest), chance)

    return test


def _sglang(draws: Draws, vocab: int, seed: int) -> Test:
    """Its noise belongs to a token's rank if any request in the batch has a filter."""
    seed += draws.output.sample_index * _SGLANG_SAMPLE_STEP
    ranked, temperature = draws.ranked, draws.temperature
    by_id = sglang_noise(seed, _positions(draws), draws.ids)
    scores = ranked / temperature + sglang_noise(
        seed, _positions(draws), np.arange(ranked.shape[1])
    )

    def test(move: Column) -> Outcome:
        kept = draws.kept(move)
        could_be = (ranked <= draws.own_logit + move) & (ranked >= draws.own_logit - move)
        own, best = (
            scores.max(1, where=ranks, initial=-np.inf, keepdims=True)
            for ranks in (could_be, kept.sure_ranks)
        )
        own_mass, rivals = (
            (np.exp(ranked / temperature) * ranks).sum(1, keepdims=True)
            for ranks in (could_be, kept.sure_ranks & ~could_be)
        )
        has_no_rank = draws.own_logit - move <= ranked[:, -1:]
        is_drawn = has_no_rank | (own + move / temperature >= best)
        chance = np.maximum(has_no_rank, _share(own_mass * factor(move, temperature), rivals))
        if draws.is_filtered and draws.output.filters_stated:
            return Outcome(is_drawn, chance)
        other = _wins(draws, by_id, kept, move)
        return Outcome(is_drawn | other.is_drawn, np.minimum(chance + other.chance, 1))

    return test


def _llama_cpp(draws: Draws, vocab: int, seed: int) -> Test:
    """It walks the running sum of the probabilities up to a uniform number.

    Top-k and top-p leave the tokens sorted. Otherwise they are in the order of their ids.
    """
    output = draws.output
    uniforms = llama_cpp_uniforms(seed + output.sample_index, len(output.tokens))
    is_sorted = output.params.top_k > 0 or output.params.top_p < 1

    def test(move: Column) -> Outcome:
        kept, gain = draws.kept(move), factor(move, draws.temperature)
        before, after = draws.ids < draws.own_id, draws.ids > draws.own_id
        if is_sorted:
            before = draws.logits > draws.own_logit + move
            after = draws.highest_logits < draws.own_logit - move
        maybe = kept.maybe | draws.is_own
        start = _share(draws.mass(before & kept.surely), draws.mass(maybe & ~before) * gain)
        end = 1 - _share(draws.mass(after & kept.surely), draws.mass(maybe & ~after) * gain)
        return Outcome((start <= uniforms) & (uniforms <= end), end - start)

    return test


def _wins(draws: Draws, noise: Table, kept: Kept, move: Column) -> Outcome:
    """The kept token with the largest sum of its scaled logit and its Gumbel noise is drawn."""
    own = draws.mass(draws.is_own) * factor(move, draws.temperature)
    rivals = draws.mass(kept.surely & ~draws.is_own & np.isfinite(draws.logits))
    is_best = _better(draws, noise, kept, move).sum(1, keepdims=True) == 0
    return Outcome(is_best, _share(own, rivals))


def _better(draws: Draws, noise: Table, kept: Kept, move: Column) -> Flags:
    """The tokens that surely beat the emitted one."""
    scores = draws.logits + draws.temperature * noise
    return kept.surely & (scores > scores[draws.is_own][:, None] + move)


def _share(part: Column, rest: Column) -> Column:
    return part / np.maximum(part + rest, _TINY)


_LIKE_VLLM = "vllm", "vllm-offline", "unknown"
PLAIN_VLLM, SPECULATING_VLLM = "vllm", "vllm with speculation"
RECIPES = {
    "mtp-jax": Recipe(_ours, ("mtp-jax", *_LIKE_VLLM)),  # Our replies have the form of vLLM's.
    PLAIN_VLLM: Recipe(_vllm, _LIKE_VLLM, may_hold_in_part=True),
    SPECULATING_VLLM: Recipe(_vllm_with_drafts, _LIKE_VLLM, may_hold_in_part=True),
    "sglang": Recipe(_sglang, ("sglang", "sglang-chat")),
    "llama.cpp": Recipe(
        _llama_cpp, ("llama.cpp",), is_stream=True, may_hold_in_part=True, may_draft_rarely=True
    ),
}
