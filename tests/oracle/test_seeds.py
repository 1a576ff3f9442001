"""Given its seed, a sampled token is judged as strictly as a greedy one, where that is safe."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import SamplingParams
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.request import ENGINES
from mtp_jax.oracle.scoring import seeds
from mtp_jax.oracle.scoring.candidates import Candidates, Draws
from mtp_jax.oracle.scoring.evidence import Evidence
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.verdict.findings import tolerances
from mtp_jax.oracle.verdict.replay import with_replays
from testkit.faults import corrupted, first_change, generated, with_seeds
from testkit.judging import PROMPTS, WIDE, verdicts, without

# What the engines' own samplers drew from LOGITS. The README beside the file says how.
DRAWN = json.loads((Path(__file__).parents[1] / "data/replies/seeded_draws.json").read_text())
LOGITS = np.random.default_rng(0).normal(0, 2.5, (96, 128)).astype("f4")
SEED = (7 << 32) + 11


def scored(tokens, engine="vllm", logits=LOGITS, seed=SEED, stated=True, drafts=None, **sampling):
    params = SamplingParams(**{"temperature": 0.8} | sampling)
    rules = ENGINES[engine].rules
    output = Output(0, [0] * 5, list(tokens), params, engine=ENGINES[engine], rules=rules)
    at = jnp.float32(
        [params.temperature, 1 if rules.filters_before_temperature else params.temperature]
    )
    found = jax.vmap(Candidates.of, (0, 0, None, None))(
        logits[: len(tokens)], np.array(tokens), *at
    )
    zeros = np.zeros(len(tokens))
    fields = dict.fromkeys(Evidence.__dataclass_fields__, zeros)
    widths = {"noise": 2, "processed_logprob_bounds": 2, "masking_gain": 2, "log_ratios": 5}
    fields |= {name: np.zeros((len(tokens), width)) for name, width in widths.items()}
    fields |= {"is_judged": zeros == 0, "top_token": zeros.astype("i4")}
    evidence = Evidence(**fields | {"candidates": jax.device_get(found)})
    return ScoredOutput(
        replace(output, seed=seed, filters_stated=stated, drafts=drafts), evidence, 0, 128
    )


def margins(recipe, one):
    test = seeds.replay_test(recipe, Draws(one.output, one.evidence.candidates), 128)
    return seeds.margins(test, len(one.output.tokens))


def replays(*outputs):
    return [one.output.replay for one in with_replays(outputs, tolerances(outputs, (), False))]


def recorded(name, **more):
    recipe, _, top_k = name.partition(", top-k ")
    return recipe, scored(DRAWN[name], recipe.split()[0], top_k=int(top_k or 0), **more)


@pytest.mark.parametrize("name", DRAWN)
def test_what_an_engines_own_sampler_drew_is_replayed_and_recognised(name):
    recipe, one = recorded(name)
    assert not margins(recipe, one).any()
    assert replays(one) == [(recipe, len(DRAWN[name]))]
    _, other_seed = recorded(name, seed=SEED + 1)
    assert (margins(recipe, other_seed) > 0).mean() > 0.15
    assert replays(other_seed) == [None]


def drawn_by(recipe, logits, rules, temperature, top_k=0, top_p=1, min_p=0):
    """A plain sampler with that engine's order of filters."""
    tokens = []
    uniforms = seeds.llama_cpp_uniforms(SEED, len(logits))
    for at, row in enumerate(logits.astype(float)):
        ids = np.argsort(-row)[: top_k or None]
        masses = np.exp(
            (row - row.max()) / (1 if rules.filters_before_temperature else temperature)
        )
        ids = ids if rules.min_p_last else ids[masses[ids] >= min_p]
        ids = ids[masses[ids].cumsum() - masses[ids] <= top_p * masses[ids].sum()]
        ids = ids[masses[ids] >= min_p]
        position = np.array([[4 + at]])
        if recipe == "llama.cpp":
            ids = ids if top_k or top_p < 1 else np.sort(ids)
            sums = np.exp(row[ids] / temperature).cumsum()
            choice = np.searchsorted(sums, uniforms[at, 0] * sums[-1])
        elif recipe == "sglang":
            noise = seeds.sglang_noise(SEED, position, np.arange(len(ids)))
            choice = (row[ids] / temperature + noise).argmax()
        else:
            choice = (row[ids] / temperature + seeds.vllm_noise(SEED, position, ids)).argmax()
        tokens.append(int(ids[choice]))
    return tokens


FILTERS = [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 100, "top_p": 0.999}]
FILTERS += [{"top_k": 8, "top_p": 0.8, "min_p": 0.05}, {"top_p": 0.9, "min_p": 0.02}]


@pytest.mark.parametrize("recipe", ["vllm", "sglang", "llama.cpp"])
def test_a_margin_never_exceeds_how_far_the_engines_logits_really_moved(recipe):
    """The move upsets the order of near ties, and changes what the filters keep."""
    rng = np.random.default_rng(1)
    for filters in FILTERS:
        for temperature, move in ((0.6, 0.3), (1.5, 0.3), (1, 1.5)):
            moved = LOGITS + rng.choice([0, move], LOGITS.shape)
            tokens = drawn_by(recipe, moved, ENGINES[recipe].rules, temperature, **filters)
            one = scored(tokens, recipe, temperature=temperature, **filters)
            assert margins(recipe, one).max() <= move
            if move > 1:
                assert margins(recipe, one).any()


@pytest.mark.parametrize("recipe", ["vllm", "sglang", "llama.cpp"])
def test_filters_that_a_server_may_have_set_are_never_held_against_it(recipe):
    tokens = drawn_by(recipe, LOGITS, ENGINES[recipe].rules, 0.8, top_k=4, top_p=0.7)
    assert margins(recipe, scored(tokens, recipe, top_k=40)).any()
    assert not margins(recipe, scored(tokens, recipe, top_k=40, stated=False)).any()


def by_llama_cpp(logits=LOGITS):
    return drawn_by("llama.cpp", logits, ENGINES["llama.cpp"].rules, 1.5)


def test_a_stream_that_slips_is_followed_only_until_then_but_a_wrong_token_counts():
    long = np.random.default_rng(2).normal(0, 2.5, (200, 128)).astype("f4")
    tokens = by_llama_cpp(long)
    slipped = tokens[:150] + by_llama_cpp(np.roll(long, 1, 0))[151:]
    wrong = [*tokens[:150], (tokens[150] + 64) % 128, *tokens[151:]]
    found = [
        replays(scored(x, "llama.cpp", long, drafts=0, temperature=1.5)) for x in (slipped, wrong)
    ]
    assert found == [[("llama.cpp", 150)], [("llama.cpp", 200)]]


def test_misses_that_sampled_drafts_could_explain_do_not_count():
    long = np.random.default_rng(2).normal(0, 2.5, (200, 128)).astype("f4")
    steady, once = np.array([by_llama_cpp(long)] * 2)
    steady[::5] = long.argmax(1)[::5]
    once[150] = (once[150] + 64) % 128

    def is_used(tokens, drafts):
        return replays(scored(tokens, "llama.cpp", long, drafts=drafts, temperature=1.5)) != [None]

    assert [is_used(steady, drafts) for drafts in (0, 10, 200, None)] == [True, False, False, False]
    assert [is_used(once, drafts) for drafts in (0, 10, 200, None)] == [True, False, True, False]


def test_a_fault_in_sampled_tokens_is_found_at_its_token_from_the_seed_alone(llm, judge):
    clean = with_seeds(without(generated(llm, PROMPTS, WIDE, 5), "logprobs"), 5)
    report = judge(clean)
    assert report["verdict"] == "exact"
    assert report["seeds"] == [{"sequences": 4, "replayed_as": "mtp-jax"}]
    rows = with_seeds(without(corrupted(llm, "drafts_unverified", PROMPTS, WIDE, 5), "logprobs"), 5)
    found = [one["first_bad_token"] for one in judge(rows)["sequences"]]
    assert found == [first_change(*pair, False) for pair in zip(rows, clean, strict=True)]


def test_wrong_seeds_fall_back_on_the_likelihood_and_the_report_says_so(llm, judge):
    rows = without(generated(llm, PROMPTS, WIDE, 5), "logprobs")
    report = judge(with_seeds(rows, 99))
    assert (report["verdict"], report["seeds"]) == (
        "noise",
        [{"sequences": 4, "replayed_as": None}],
    )
    one_wrong = [*with_seeds(rows[:3], 5), rows[3] | {"seed": 99}]
    assert verdicts(judge(one_wrong)) == ["exact"] * 3 + ["noise"]
    labelled = judge([row | {"seed": "first run"} for row in rows])
    assert (labelled["verdict"], labelled["seeds"]) == ("noise", [])


def test_each_choice_of_a_reply_has_its_own_seed(llm, judge):
    params = replace(WIDE, n=3, seed=8, max_tokens=48)
    (result,) = llm.generate({"prompt_token_ids": PROMPTS[0]}, params)
    request = {"prompt": PROMPTS[0], "temperature": 1, "top_k": 20, "top_p": 1, "seed": 8, "n": 3}
    choices = [{"index": one.index, "token_ids": one.token_ids} for one in result.outputs]
    record = {"request": request | {"ignore_eos": True}, "response": {"choices": choices}}
    assert verdicts(judge([record])) == ["exact"] * 3
