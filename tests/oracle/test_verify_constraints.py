"""`verify` judges constrained outputs, and convicts no engine for having another grammar."""

import json

import numpy as np
import pytest

from mtp_jax import SamplingParams
from testkit.judging import PROMPTS, verdicts, without
from testkit.rig import chosen_logprobs
from testkit.schemas import RECORDS, record
from testkit.tiny import END_OF_TEXT

SCHEMA = record(RECORDS["commit"])
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
DIGITS = {"structured_outputs": {"regex": "[0-9]{40}"}}
THINKING = list(b"<think>\n")


def rows(llm, params, stated=None, ending=(), **more):
    """The outputs under `params`, each with a request that has `stated` in their place."""
    made = []
    for seed, prompt in enumerate(PROMPTS):
        prompt = [*prompt[:9], *ending]
        sampling = {"temperature": seed % 2, "max_tokens": 120}
        asked = SamplingParams(seed=seed, logprobs=0, **sampling, **params)
        (out,) = llm.generate({"prompt_token_ids": prompt}, asked)[0].outputs
        row = {"prompt_token_ids": prompt, "token_ids": out.token_ids, "top_k": 0, "top_p": 1}
        row |= {"logprobs": chosen_logprobs(out), **sampling, **more}
        made.append(row | (params if stated is None else stated))
    return made


@pytest.mark.parametrize("engine", ["mtp-jax", "vllm"])
def test_correct_outputs_are_exact(llm, judge, engine):
    given = [
        *rows(llm, {"structured_outputs": {"json": SCHEMA}}, FORMAT),
        *rows(llm, DIGITS),
        *rows(llm, {"bad_words": ["pq", "r"], "allowed_token_ids": list(b"pqrs")}),
        *rows(llm, DIGITS | {"thinking_token_budget": 20}, ending=THINKING),
    ]
    report = judge(given, engine=engine)
    assert set(verdicts(report)) == {"exact"}
    assert ("whitespace" in report["sequences"][0]["reason"]) == (engine != "mtp-jax")


def test_another_engines_whitespace_and_masked_logprobs_are_no_fault(llm, judge):
    compact = {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}
    assert set(verdicts(judge(rows(llm, compact, FORMAT), engine="vllm"))) == {"exact"}
    assert judge(rows(llm, compact, FORMAT), engine="mtp-jax")["verdict"] == "corrupted"

    given = rows(llm, DIGITS)
    for row in given:
        logits = llm.logits(row["prompt_token_ids"] + row["token_ids"])[8:48, 48:58].astype(float)
        masked = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        row["logprobs"] = [*masked[range(40), np.array(row["token_ids"][:40]) - 48], 0.0]
    assert set(verdicts(judge(given, engine="vllm"))) == {"exact"}


def test_a_wrong_token_that_the_grammar_allows_is_found(llm, judge):
    given = without(rows(llm, DIGITS), "logprobs")
    tokens = given[0]["token_ids"]
    tokens[30] = 48 + (tokens[30] - 47) % 10
    report = judge(given, engine="vllm")
    assert verdicts(report)[0] == "corrupted" not in verdicts(report)[1:]


@pytest.mark.parametrize(
    ("text", "verdict", "words"),
    [
        ('{{"sha": "abcdef0"', "corrupted", "does not allow"),
        ('{"sha": "abc', "corrupted", "does not allow"),
        ("Sure! Here it is.", "inconclusive", "ignore that field"),
        (json.dumps({"message": "a", "sha": "abcdef0"}), "inconclusive", "another way"),
        (json.dumps({"sha": "abcdef0", "message": ""}, indent=50), "inconclusive", "not judged"),
    ],
    ids=range(5),
)
def test_only_broken_json_proves_that_a_grammar_was_lost(judge, text, verdict, words):
    row = {"prompt_token_ids": [1], "token_ids": [*text.encode(), END_OF_TEXT], **FORMAT}
    (found,) = judge([row], engine="vllm")["sequences"]
    assert (found["verdict"], words in found["reason"]) == (verdict, True)
