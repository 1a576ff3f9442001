"""The oracle's verdicts: on planted faults, on correct engines, and under wrong settings."""

from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, SamplingParams, verify
from mtp_jax.oracle.inputs.request import Rules
from mtp_jax.oracle.scoring.evidence import EngineSampler, token_evidence
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.scoring.rounding import roundings
from mtp_jax.sampling.logits import Sampler, filtered
from testkit.faults import FAULTS, corrupted, first_change, generated
from testkit.judging import GREEDY, PROMPTS, WIDE, verdicts, without
from testkit.rig import job
from testkit.tiny import END_OF_TEXT


def cut(row, count):
    return row | {key: row[key][:count] for key in ("token_ids", "logprobs")}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_where_it_starts(llm, judge, fault):
    clean = generated(llm, PROMPTS, GREEDY)
    rows = corrupted(llm, fault, PROMPTS, GREEDY)
    for scored in (True, False):
        report = judge([*(rows if scored else without(rows, "logprobs")), clean[0]])
        assert (report["verdict"], verdicts(report)) == ("corrupted", ["corrupted"] * 4 + ["exact"])
        for found, row, right in zip(report["sequences"], rows, clean, strict=False):
            at = found["first_bad_token"]
            assert 0 <= at - first_change(row, right, scored) <= 2
            assert found["margin"] > found["tolerance"]
            if at == first_change(row, right, False):
                assert found["token"] == row["token_ids"][at]
                assert found["expected"] == right["token_ids"][at]


def test_a_fault_that_moves_only_log_probabilities_is_corruption(llm, judge):
    bias = {"logit_bias": {9: 100.0}}
    rows = corrupted(llm, "stale_snapshot", PROMPTS, replace(GREEDY, max_tokens=8, **bias))
    assert verdicts(judge(rows, **bias)) == ["corrupted"] * 4
    assert verdicts(judge(without(rows, "logprobs"), **bias)) == ["exact"] * 4


RULES = [
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {7: 4.0}},
    {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.0, "frequency_penalty": 0.2},
    {"temperature": 1.5, "top_k": 5, "min_p": 0.2, "min_tokens": 30},
    {"temperature": 1.0},
]


@pytest.mark.parametrize("processed", [False, True])
def test_our_own_output_is_exact_under_every_rule(rig, llm, judge, monkeypatch, processed):
    monkeypatch.setattr(rig.engine, "_processed_logprobs", processed)
    each = [generated(llm, PROMPTS[:2], replace(GREEDY, **rules)) for rules in RULES]
    rows = [row | rules for pair, rules in zip(each, RULES, strict=True) for row in pair]
    assert verdicts(judge(rows)) == ["exact"] * 8
    assert judge(each[0])["verdict"] != "exact"  # Without its penalties.


def test_log_probabilities_may_be_scaled_by_the_temperature_but_not_by_another(llm, judge):
    (row,) = generated(llm, PROMPTS[:1], replace(WIDE, temperature=0.5))
    logits = llm.logits(PROMPTS[0] + row["token_ids"])[64:-1].astype(float)

    def at(temperature):
        scaled = logits / temperature - np.log(np.exp(logits / temperature).sum(1, keepdims=True))
        return row | {"logprobs": scaled[np.arange(128), row["token_ids"]].tolist()}

    assert verdicts(judge([at(0.5), at(1), at(0.7)])) == ["exact", "exact", "corrupted"]
    assert judge(without([at(0.5)], "temperature"))["verdict"] == "inconclusive"
    late = row | {"logprobs": at(1)["logprobs"][:64] + at(0.7)["logprobs"][64:]}
    (found,) = judge(without([late], "temperature"))["sequences"]
    assert (found["first_bad_token"], found["expected"]) == (64, None)


@pytest.mark.parametrize("value", [0.0, float("nan"), -9999.0, 3.0])
def test_one_impossible_log_probability_is_found(llm, judge, value):
    (row,) = generated(llm, PROMPTS[:1], GREEDY)
    row["logprobs"][40:42] = None, value
    assert judge([row])["sequences"][0]["first_bad_token"] == 41


def test_a_near_tie_is_noise_and_the_same_gap_in_float32_is_not(llm, judge):
    (row,) = without(generated(llm, PROMPTS[:1], GREEDY), "logprobs")
    logits = llm.logits(PROMPTS[0] + row["token_ids"])[64:-1]
    gaps = np.ptp(np.sort(logits)[:, -2:], axis=1)
    at = np.abs(gaps - 0.03).argmin()
    row["token_ids"][at:] = [int(np.argsort(logits[at])[-2])]
    assert judge([row], "bfloat16")["verdict"] == "noise"
    (found,) = judge([row], "float32")["sequences"]
    assert (found["first_bad_token"], found["margin"]) == (at, pytest.approx(gaps[at], abs=1e-5))


def test_a_near_tie_between_experts_is_upset_whichever_way_it_fell():
    scores = np.array([[3, 1 + 1e-6, 1, 0, -1], [3, 1, 1 + 1e-6, 0, -1], [3, 2, 1, 0, -1]], "f4")
    plain, upset = (
        x.route(jnp.array(scores), 2)[1].tolist() for x in roundings(Precision("float32"))
    )
    assert (plain, upset) == ([[0, 1], [0, 2], [0, 1]], [[0, 3], [0, 3], [0, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "fp8", "int4"])
def test_transformers_raises_no_false_alarm(rig, judge, kind):
    from testkit.transformers_engine import Transformers

    engine = Transformers(rig.folder, kind)
    prompts = [job(8, salt).prompt for salt in range(24)]
    short = [replace(params, max_tokens=56) for params in (GREEDY, WIDE)]
    rows = [row for params in short for row in engine.generated(prompts, params)]
    claim, baseline = ("bfloat16", rows[::2]) if kind == "int4" else (kind, None)
    report = judge(rows[1::2], claim, baseline=baseline)
    assert ("corrupted" in verdicts(report), report["pooled"]) == (False, None)
    too_strict = judge(rows[1::2], "bfloat16" if baseline else "float32")
    assert too_strict["verdict"] not in ("noise", "exact")


def test_a_late_change_of_distribution_inside_the_set_is_found_in_its_window(llm, judge):
    """No token leaves the top 20, and the whole is hardly less likely than expected."""
    (start,) = generated(llm, [PROMPTS[0][:2]], replace(WIDE, max_tokens=250))
    prompt = start["prompt_token_ids"] + start["token_ids"]
    (end,) = generated(llm, [prompt], replace(WIDE, temperature=100, max_tokens=64))
    row = start | {"token_ids": start["token_ids"] + end["token_ids"], "logprobs": None}
    (found,) = judge([row])["sequences"]
    assert "less likely" in found["reason"]
    assert abs(found["first_bad_token"] - 250) < 48  # The window may take in some bad luck.


def test_a_slight_bias_shows_only_when_outputs_are_pooled(llm, judge):
    prompts = [job(3, salt).prompt for salt in range(48)]
    rows = generated(llm, prompts, replace(WIDE, temperature=1.3, max_tokens=60))
    report = judge([row | {"temperature": 1} for row in rows])
    assert (report["verdict"], set(verdicts(report))) == ("corrupted", {"exact"})
    assert judge(rows)["verdict"] == "exact"
    unlucky = min(rows, key=lambda row: sum(row["logprobs"]))
    assert judge([unlucky] * 48)["verdict"] == "exact"  # As when all share a seed.


def test_the_likelihood_ratios_have_a_mean_of_one():
    """The stated false-alarm rate rests on this. Some filters reach beyond the candidates."""
    logits = np.random.default_rng(0).normal(0, 1.5, 256).astype("f4")

    @jax.jit
    def mean(theirs, logits):
        sampler = theirs.sampler

        def simulated(ids):
            return jnp.stack([logits[ids]] * 2)

        def log_ratios(token):
            masks = jnp.full((2, sampler.banned.shape[1]), 2**32 - 1, jnp.uint32)
            own = sampler.counts, token, jnp.int32(0), masks
            return token_evidence(theirs, logits, simulated, *own).log_ratios

        ratios = jnp.exp(jax.lax.map(log_ratios, jnp.arange(256)))
        return jax.nn.softmax(filtered(logits, sampler)) @ ratios

    for top_k, top_p, min_p in product((0, 9, 150), (0.5, 0.9, 0.99, 1), (0, 0.001, 0.1)):
        params = SamplingParams(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p)
        theirs = EngineSampler.under(Sampler.of(params, 0, [], [], 256, False), Rules())
        np.testing.assert_allclose(mean(theirs, logits), 1, rtol=1e-5)


def test_wrong_settings_are_inconclusive_unless_the_row_states_them(llm, judge):
    sampled = without(generated(llm, PROMPTS, WIDE), "temperature", "top_k")
    greedy = without(generated(llm, PROMPTS, GREEDY), "temperature", "top_k")
    for rows, flags in [(sampled, {"temperature": 0}), (sampled, {"top_k": 3}), (greedy, {})]:
        report = judge(rows, **flags)
        assert (report["verdict"], "parameters" in report["summary"]) == ("inconclusive", True)
    assert judge(sampled, top_k=20)["verdict"] == judge(greedy, temperature=0)["verdict"] == "exact"
    stated = [row | {"temperature": 0} for row in (*sampled, *greedy)]
    assert verdicts(judge(stated)) == ["corrupted"] * 4 + ["exact"] * 4


def test_another_prompt_is_inconclusive_but_garbage_from_the_start_is_not(llm, judge):
    rows = generated(llm, PROMPTS, GREEDY)
    report = judge([row | {"prompt_token_ids": [1, 2, 3]} for row in rows])
    assert (report["verdict"], "another model" in report["summary"]) == ("inconclusive", True)
    (found,) = judge([rows[0] | {"token_ids": [0] * 128, "logprobs": None}])["sequences"]
    assert (found["verdict"], found["first_bad_token"]) == ("corrupted", 0)
    assert (found["loop"]["period"], found["loop"]["models_own"]) == (1, False)


def test_a_loop_that_the_model_prefers_is_not_corruption(llm, judge):
    bias = {"logit_bias": {9: 100.0}}
    (row,) = generated(llm, PROMPTS[:1], replace(GREEDY, **bias))
    (found,) = judge([row | bias])["sequences"]
    assert (found["verdict"], found["loop"]["models_own"]) == ("exact", True)


def test_too_little_evidence_is_inconclusive(llm, judge):
    (row,) = generated(llm, PROMPTS[:1], WIDE)
    short, empty = without([cut(row, 5), cut(row, 0)], "logprobs")
    assert judge([short, empty])["verdict"] == judge([empty])["verdict"] == "inconclusive"
    assert verdicts(report := judge([short, row])) == ["inconclusive", "exact"]
    assert report["verdict"] == "noise"
    assert judge([short, short, cut(row, 9)])["verdict"] == "inconclusive"


def test_a_missed_stop_and_an_overshot_limit_are_findings(llm, judge):
    bias = {"logit_bias": {END_OF_TEXT: 4.0}}
    (row,) = generated(llm, PROMPTS[:1], replace(GREEDY, **bias))
    tokens = row["token_ids"]
    row = row | bias
    letter = next(at for at, token in enumerate(tokens) if 100 < token < 120)
    cases = [
        ({"max_tokens": 100}, 100),
        ({"ignore_eos": False}, tokens.index(END_OF_TEXT) + 1),
        ({"stop_token_ids": [tokens[letter]]}, letter + 1),
        ({"stop": chr(tokens[letter])}, letter + 1),
        ({"max_tokens": 128, "stop": "never"}, None),
    ]
    found = judge([row | change for change, _ in cases])["sequences"]
    assert [x["first_bad_token"] for x in found] == [at for _, at in cases]


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "length"), [("dense", 8000), ("demo", 8000)])
def test_a_lasting_fault_halfway_through_a_long_sampled_output_is_found(
    checkpoint, padded, model, length
):
    folder = checkpoint("qwen3_5") if model == "dense" else None
    longer = {"hf_overrides": {"max_position_embeddings": 8192}}
    sizes = {"max_num_seqs": 2, "max_model_len": 2048 if length < 2048 else 8192}
    llm = LLM(folder, num_speculative_tokens=2, **sizes, **longer)
    params = replace(WIDE, max_tokens=length)
    prompts = [[1, 2, 3]]
    onset = length // 2
    (clean,) = generated(llm, prompts, params)
    (row,) = corrupted(llm, "rejected_drafts_kept", prompts, params, onset=onset)
    report = verify([row, *without([row], "logprobs"), clean], folder, **longer)
    print([(x["first_bad_token"], x["reason"]) for x in report["sequences"]])
    assert verdicts(report) == ["corrupted", "corrupted", "noise"]
    assert onset <= report["sequences"][0]["first_bad_token"] < onset + 100


@pytest.mark.thorough
@pytest.mark.parametrize(("kind", "dtype"), [("qwen3_5", "bfloat16")])
def test_a_dense_model_in_bfloat16_on_two_devices(rigs, kind, dtype):
    rig = rigs(kind, dtype)
    rig.reset(k=2, blocks=8)
    with rig.runner.padded():
        rows = generated(rig.llm, PROMPTS, GREEDY)
        rows += corrupted(rig.llm, "stale_state", PROMPTS, GREEDY)
    found = verdicts(verify(rows, rig.folder, tensor_parallel_size=2))
    assert found == ["noise"] * 4 + ["corrupted"] * 4
