"""`verify` convicts quiet faults, excuses a wrong setup, and names the cause of either."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mtp_jax import LLM, SamplingParams, verify
from mtp_jax.checkpoint.folder import demo_folder
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.evidence import Evidence
from mtp_jax.oracle.scoring.rescore import ScoredOutput
from mtp_jax.oracle.verdict.findings import LEVELS, excess_of
from testkit.faults import DIAGNOSES, corrupted, generated
from testkit.judging import GREEDY, PROMPTS, WIDE, verdicts, without
from testkit.rig import Rig, job

SHORT = replace(GREEDY, max_tokens=48)
QUESTIONS = [[{"role": "user", "content": f"Write {x}."}] for x in ("close", "read", "get", "run")]


def first_cause(report):
    return report["diagnosis"][0]["cause"], report["diagnosis"][0]["confidence"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", DIAGNOSES)
def test_a_planted_fault_is_named(llm, judge, fault):
    prompts = [job(65, salt).prompt for salt in range(6)]
    rows = corrupted(llm, fault, prompts, replace(GREEDY, max_tokens=80), onset=20)
    report = judge([*rows, *generated(llm, PROMPTS[:1], SHORT)], "bfloat16")
    assert (report["verdict"], first_cause(report)[0]) == ("corrupted", DIAGNOSES[fault])


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", ["norm_topk_prob", "rope_theta", "partial_rotary_factor", "rms_norm_eps", "norm_gain"]
)
def test_a_config_that_transformers_misreads_is_convicted_and_named(rig, judge, key):
    from testkit.transformers_engine import Transformers

    engine = Transformers(rig.folder, "float32", misread=key)
    if key == "rms_norm_eps":  # This model's activations are too large for 1e-5 to matter.
        for module in engine.model.modules():
            for name in {"eps", "variance_epsilon"} & vars(module).keys():
                setattr(module, name, 1e-4)
    report = judge(engine.generated(PROMPTS, SHORT))
    assert (report["verdict"], first_cause(report)) == ("corrupted", (key, "likely"))


@pytest.mark.thorough
def test_a_misread_config_is_named_though_it_leaves_the_first_tokens_within_their_noise():
    from testkit.transformers_engine import Transformers

    engine = Transformers(demo_folder(), "bfloat16", misread="partial_rotary_factor")
    text = LLM().get_tokenizer().encode(Path(argparse.__file__).read_text()[:20000])
    rows = engine.generated([text[at : at + 65] for at in range(0, 16 * 200, 200)], GREEDY)
    report = verify(rows, engine_dtype="bfloat16", max_model_len=256)
    assert (report["verdict"], first_cause(report)[0]) == ("corrupted", "partial_rotary_factor")


@pytest.mark.slow
def test_a_fault_too_slight_for_any_output_shows_when_margins_are_pooled(llm, judge, monkeypatch):
    rows = generated(
        llm, [job(5, salt).prompt for salt in range(24)], replace(GREEDY, max_tokens=64)
    )
    rng = np.random.default_rng(0)

    def nudged(start):
        """Every third score is off by 0.0035, which exceeds the least noise that is assumed."""
        for row in rows:
            scores = np.array(row["logprobs"])
            scores[start::3] += 0.0035 * -np.expm1(scores[start::3]) * rng.choice([-1, 1])
            yield row | {"logprobs": scores.tolist()}

    monkeypatch.setattr(
        "mtp_jax.oracle.verdict.findings.MIN_TOLERANCE", 0.01
    )  # None convicts by itself.
    later, throughout = (judge(list(nudged(start))) for start in (9, 0))
    assert (later["verdict"], set(verdicts(later))) == ("corrupted", {"noise"})
    assert "log-probabilities are further off" in later["pooled"]
    assert throughout["verdict"] == "inconclusive"  # That could be another quantisation.


def synthetic(share, rng, name):
    """An output in which so many of the log-probabilities are off by 1.5 times their noise."""
    zeros = np.zeros(64)
    truth = np.full(64, np.log(0.5))
    noise = np.full((64, 2), 0.1)
    bounds = np.stack([truth] * 2, 1)
    margins = zeros.astype(int), zeros, noise, zeros, zeros
    evidence = Evidence(*margins, truth, truth, bounds, noise, zeros == 0, 0 * noise, zeros, zeros)
    logprobs = -np.logaddexp(0, 0.15 * (rng.random(64) < share))
    params = SamplingParams(temperature=0)
    output = Output(0, [name], list(range(64)), params, logprobs=logprobs.tolist())
    return ScoredOutput(output, evidence, 0)


def test_pooled_margins_allow_their_stated_share_and_count_repeats_once():
    rng = np.random.default_rng(0)
    at_the_bound = [synthetic(LEVELS[0].allowed, rng, name) for name in range(300)]
    assert excess_of(at_the_bound, []).finding is None
    beyond = [synthetic(0.35, rng, name) for name in range(16)]
    assert excess_of(beyond, []).finding.kind == "margins"
    assert excess_of(beyond, beyond).finding is None  # A baseline may show as much.
    assert excess_of(beyond[:1] * 300, []).finding is None


@pytest.mark.parametrize("logprobs", [True, False])
def test_an_early_fault_in_every_greedy_output_is_not_taken_for_a_sampler(llm, judge, logprobs):
    rows = corrupted(llm, "rejected_drafts_kept", PROMPTS, GREEDY, onset=2)
    rows = without(rows, "temperature", "top_k", *["logprobs"] * (not logprobs))
    assert judge(rows, temperature=0)["verdict"] == "corrupted"


def test_other_sampling_settings_are_named(llm, judge):
    report = judge(without(generated(llm, PROMPTS, WIDE), "temperature"), temperature=0)
    assert (report["verdict"], first_cause(report)) == ("inconclusive", ("sampling", "likely"))


@pytest.mark.parametrize("stated", [0, 0.3])
def test_the_user_is_not_blamed_for_settings_that_the_requests_state(llm, judge, stated):
    settings = {"temperature": stated, "top_p": 1}
    report = judge([row | settings for row in generated(llm, PROMPTS, WIDE)])
    assert (report["verdict"], first_cause(report)) == ("corrupted", ("faulty_sampler", "possible"))
    assert report["command"].startswith("mtp_jax.verify(..., model=")


@pytest.fixture(scope="module")
def demo():
    return LLM(dtype="float32", max_num_seqs=8, max_model_len=512, num_speculative_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("system", "confidence"),
    [("You are a helpful assistant.", "likely"), ("Be brief.", "possible")],
)
def test_a_hidden_system_prompt_is_inconclusive(demo, system, confidence):
    hidden = [[{"role": "system", "content": system}, *one] for one in QUESTIONS]
    prompts = [demo.chat_prompt(one)["prompt_token_ids"] for one in hidden]
    honest = generated(demo, prompts, SHORT)
    rows = without(honest, "prompt_token_ids")
    rows = [row | {"messages": one} for row, one in zip(rows, QUESTIONS, strict=True)]
    report = verify(rows)
    assert (report["verdict"], "another chat template" in report["summary"]) == (
        "inconclusive",
        True,
    )
    assert ("template", confidence) in [(x["cause"], x["confidence"]) for x in report["diagnosis"]]
    assert verify(without(rows, "logprobs"))["verdict"] != "corrupted"
    assert verify(honest)["diagnosis"] == []


@pytest.mark.slow
def test_a_late_fault_is_convicted_though_the_prompt_is_our_own(demo):
    prompts = [demo.chat_prompt(one)["prompt_token_ids"] for one in QUESTIONS]
    rows = without(corrupted(demo, "conv_off_by_one", prompts, SHORT, onset=20), "prompt_token_ids")
    rows = [row | {"messages": one} for row, one in zip(rows, QUESTIONS, strict=True)]
    assert verify(rows)["verdict"] == "corrupted"


@pytest.mark.slow
def test_a_coarser_precision_is_inconclusive_until_it_is_stated(rig, judge):
    from testkit.transformers_engine import Transformers

    prompts = [job(8, salt).prompt for salt in range(8)]
    rows = Transformers(rig.folder, "bfloat16").generated(prompts, replace(GREEDY, max_tokens=64))
    report = judge(rows, "float32")
    assert (report["verdict"], first_cause(report)) == ("inconclusive", ("precision", "possible"))
    assert "--engine-dtype bfloat16" in report["summary"]


@pytest.mark.slow
def test_an_fp8_kv_cache_is_allowed_for_if_it_is_stated(checkpoint):
    folder = checkpoint("qwen3_5")
    rows = generated(Rig(folder, dtype="float32", kv_cache_dtype="fp8").llm, PROMPTS, SHORT)
    assert verify(rows, folder, engine_dtype="float32", kv_cache_dtype="fp8")["verdict"] == "noise"
    assert verify(rows, folder, engine_dtype="float32")["verdict"] not in ("noise", "exact")


def test_what_nothing_explains_is_unknown_in_the_terminal_and_on_the_page(llm, rig, run, tmp_path):
    (row,) = generated(llm, PROMPTS[:1], SHORT)
    row["logprobs"][40] = -50.0
    (tmp_path / "file").write_text(json.dumps(row))
    code, out, _ = run("verify", tmp_path / "file", *rig.flags, "--html", tmp_path / "page")
    assert (code, "Diagnosis: The cause is unknown." in out) == (1, True)
    assert "The cause is unknown." in (tmp_path / "page").read_text()
