"""Weights that others trained and published. These tests skip if the hub is out of reach."""

import json

import jsonschema
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError, SamplingParams, StructuredOutputsParams, verify
from mtp_jax.checkpoint.folder import find_folder
from mtp_jax.llm import engine_of
from testkit.reference import Reference, transformers
from testkit.rig import outcome
from testkit.transformers_engine import Transformers

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("smollm2")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"max_num_seqs": 4, "max_model_len": 512, "max_num_batched_tokens": 128}
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that adds 1234 and 56 to each item of a list.",
    "Repeat this twice: naïve café, 東京, 🙂,  two  spaces\tand a tab.",
    "Summarize: " + "The library opens at nine, and closes at five on weekdays. " * 9,
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def folder():
    try:
        return find_folder(MODEL)
    except CheckpointError as error:
        if "the hub did not serve it" not in str(error):
            raise
        pytest.skip(f"the hub is out of reach: {error}")


@pytest.fixture(scope="module")
def llm(folder):
    """The checkpoint has no MTP head, so prompt lookup drafts."""
    llm = LLM(folder, speculative_config={"method": "ngram", "num_speculative_tokens": 3}, **SIZES)
    with engine_of(llm).padded(rows=1):
        yield llm


@pytest.mark.newest
def test_its_prompts_and_float32_logits_are_those_of_transformers(folder):
    llm = LLM(folder, dtype="float32", **SIZES)
    theirs = Reference(folder, with_head=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for chat in CHATS:
        tokens = llm.chat_prompt(chat)["prompt_token_ids"]
        assert (
            tokens == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        )
        with engine_of(llm).padded():
            np.testing.assert_allclose(llm.logits(tokens), theirs.logits(tokens), rtol=0, atol=2e-3)


@pytest.mark.newest
def test_its_output_alone_with_no_drafts_is_that_of_a_batch_with_drafts(llm):
    params = [
        SamplingParams(temperature=0.7 * (seed % 2), seed=seed, max_tokens=48, logprobs=3)
        for seed in range(len(CHATS))
    ]
    with engine_of(llm).overriding(k=0):
        alone = [llm.chat(chat, one)[0] for chat, one in zip(CHATS, params, strict=True)]
    with engine_of(llm).padded():
        together = llm.chat(CHATS, params)
    assert list(map(outcome, together)) == list(map(outcome, alone))
    assert "Paris" in alone[0].outputs[0].text
    assert together[-1].num_cached_tokens == 128
    assert all(llm.stats().accepted_by_position)


def test_its_tokenizer_follows_a_schema(llm):
    properties = {"city": {"type": "string", "maxLength": 20}}
    schema = {"properties": properties, "required": ["city"], "additionalProperties": False}
    form = StructuredOutputsParams(json={"type": "object"} | schema)
    with engine_of(llm).overriding(k=0):
        (result,) = llm.chat(
            CHATS[0], SamplingParams(temperature=0, max_tokens=48, structured_outputs=form)
        )
    jsonschema.validate(json.loads(result.outputs[0].text), schema)


def test_verify_allows_for_a_softmax_that_is_summed_term_by_term_and_for_no_more(llm, folder):
    """llama.cpp sums in that way, which with a real vocabulary raises log-probabilities by 1e-4."""
    prompt = llm.chat_prompt(CHATS[0])["prompt_token_ids"]
    params = SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    (row,) = Transformers(folder, "float32").generated([prompt], params)
    logits = Reference(folder, with_head=False).logits(prompt + row["token_ids"][:-1])[-64:]
    terms = np.exp(logits - logits.max(1, keepdims=True))
    summed = -np.log(np.sort(terms)[:, ::-1].cumsum(1)[:, -1])

    def verdict(logprobs):
        rows = [row | {"logprobs": list(map(float, logprobs))}]
        return verify(rows, folder, engine_dtype="float32", **SIZES)["verdict"]

    right = np.array(row["logprobs"])
    assert verdict(summed) == "exact"
    assert (
        verdict(2 * right - summed) == "inconclusive"
    )  # It is off from the start, as weights are.
    assert verdict(right - (summed - right).max() * (np.arange(64) >= 8)) == "corrupted"


def test_verify_passes_transformers_in_bfloat16(llm, folder):
    prompt = llm.chat_prompt(CHATS[1])["prompt_token_ids"]
    params = SamplingParams(temperature=1, top_k=20, max_tokens=32, ignore_eos=True)
    rows = Transformers(folder, "bfloat16").generated([prompt] * 4, params)
    assert verify(rows, folder, **SIZES)["verdict"] == "noise"
