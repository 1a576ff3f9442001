"""In float32 the engine agrees with transformers: prefill, decode, and the MTP head."""

from functools import cache

import jax
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError, SamplingParams
from mtp_jax.checkpoint.folder import demo_folder, find_folder
from mtp_jax.model.network import assemble
from testkit.reference import Reference, transformers
from testkit.rig import Rig, job, varied
from testkit.tiny import CONFIGS, write_checkpoint

NEWEST = pytest.mark.newest
reference = cache(Reference)
every_model_type = pytest.mark.parametrize(
    "kind",
    [
        pytest.param("qwen3_next", marks=NEWEST),
        pytest.param("qwen3_5", marks=NEWEST),
        pytest.param("qwen3_5_moe", marks=pytest.mark.slow),
        "llama",
        "qwen3",
    ],
)
when_decoding = pytest.mark.parametrize(
    "kind",
    [
        pytest.param("qwen3_next", marks=NEWEST),
        pytest.param("qwen3_5", marks=pytest.mark.slow),
        pytest.param("qwen3", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", marks=pytest.mark.thorough),  # It has twice as many layers.
    ],
)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def assert_logits_and_drafts(llm, theirs, tokens, lengths):
    assert_close(llm.logits(tokens), theirs.logits(tokens))
    for length in lengths:
        assert_close(llm.draft_logits(tokens[:length], 3), theirs.draft_logits(tokens[:length], 3))


def assert_logprobs(theirs, result):
    (out,) = result.outputs
    tokens = result.prompt_token_ids + out.token_ids
    expected = theirs.logprobs(tokens)
    entries = result.prompt_logprobs[1:] + out.logprobs
    for row, token, entry in zip(expected[:-1], tokens[1:], entries, strict=True):
        assert entry[token].rank == 1 + (row > row[token]).sum()
        assert set(entry) == {token, *np.argsort(-row)[:5]}
        assert_close([value.logprob for value in entry.values()], row[list(entry)])


def assert_drafts(theirs, prompt, out):
    assert out.steps
    for step in out.steps:
        chain = theirs.draft_logits(prompt + out.token_ids[: step.position], len(step.drafts))
        assert step.drafts == chain.argmax(1).tolist()


@every_model_type
def test_logits_and_draft_logits_match(rigs, kind):
    rig = rigs(kind, "float32")
    rig.reset()
    with rig.prefill_padded_to(8):
        assert_logits_and_drafts(rig.llm, reference(rig.folder), job(200).prompt, [2, 63, 65, 200])


@every_model_type
def test_the_reference_forward_pass_matches(rigs, kind):
    rig = rigs(kind, "float32")
    tokens = job(150).prompt
    forward = jax.jit(lambda weights, ids: assemble(rig.runner.setup.config, weights)(ids))
    assert_close(
        forward(rig.runner.weights, np.array(tokens)), reference(rig.folder).logits(tokens)
    )


@when_decoding
def test_logprobs_of_prompt_and_of_accepted_corrected_and_bonus_tokens_match(rigs, kind):
    rig = rigs(kind, "float32")
    with rig.prefill_padded_to(8):
        (out,) = rig.check([job(100, max_tokens=60, prompt_logprobs=5, trace=True)], varied(3), k=3)
    assert {step.accepted for step in out.steps} == {0, 1, 2, 3}
    assert_logprobs(reference(rig.folder), rig.latest["0"])


@when_decoding
def test_the_engines_drafts_are_those_of_the_reference_head(rigs, kind):
    """A random head is rarely right, so every other step is scripted to accept some drafts."""
    rig = rigs(kind, "float32")
    one = job(50, max_tokens=40, temperature=0, trace=True)
    with rig.prefill_padded_to(8):
        rig.begin([one], k=3)
        rig.add("only", one, varied(3))
        scripts = [rig.engine.script, None]
        rig.engine.runs_ahead = False
        rig.step()
    while rig.llm.has_unfinished_requests():
        rig.engine.script = scripts[len(rig.latest["only"].outputs[0].steps) % 2]
        rig.step()
    rig.finish()
    (out,) = rig.latest["only"].outputs
    assert {step.accepted for step in out.steps[::2]} >= {1, 2}
    del out.steps[::2]
    assert_drafts(reference(rig.folder), one.prompt, out)


@pytest.mark.slow
def test_yarn_reaches_the_target_model_and_the_mtp_head(tmp_path, rig):
    """A long request past the native context leaves a short one's drafts as they were."""
    native = CONFIGS["qwen3_next"] | {"max_position_embeddings": 32}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    folder = write_checkpoint(tmp_path / "native", native)
    stretched = Rig(folder, dtype="float32", max_model_len=128, hf_overrides={"rope_scaling": yarn})
    theirs = Reference(write_checkpoint(tmp_path / "yarn", native | {"rope_scaling": yarn}))
    long, short = (job(n, temperature=0, prompt_logprobs=5, trace=True) for n in (110, 9))
    assert (
        np.abs(theirs.logits(long.prompt) - reference(rig.folder).logits(long.prompt)).max() > 0.1
    )

    with stretched.decoding_padded_to(2):
        (alone,) = stretched.check([short], k=2)
        long_out, beside = stretched.check([long, short], k=2)
    assert beside.steps == alone.steps
    assert_drafts(theirs, long.prompt, long_out)
    assert_logprobs(theirs, stretched.latest["0"])


def check_trained(folder):
    llm = LLM(folder, dtype="float32", num_speculative_tokens=3, max_model_len=512)
    theirs = Reference(folder)
    chat = [{"role": "user", "content": "Reverse a list in Python."}]
    params = SamplingParams(temperature=0, max_tokens=24, logprobs=5, prompt_logprobs=5, trace=True)
    (result,) = llm.chat(chat, params)
    prompt = result.prompt_token_ids
    (out,) = result.outputs
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert prompt == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert out.text == tokenizer.decode(out.token_ids, skip_special_tokens=True)
    assert_logprobs(theirs, result)
    assert_drafts(theirs, prompt, out)
    assert sum(step.accepted for step in out.steps) > len(out.steps) / 2


@pytest.mark.slow
@NEWEST
def test_the_demo_matches():
    check_trained(demo_folder())


@NEWEST
def test_the_published_qwen3_5_matches():
    try:
        folder = find_folder("Qwen/Qwen3.5-0.8B")
    except CheckpointError as error:
        pytest.skip(str(error))
    check_trained(folder)
