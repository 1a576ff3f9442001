"""The public interface: what it returns, and that bad input is refused before anything runs."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mtp_jax import LLM, CompletionOutput, SamplingParams, Step
from mtp_jax.engine.outputs import acceptance_by_position
from testkit.rig import LIMIT, job, outcome
from testkit.tiny import VOCAB


@pytest.mark.parametrize(
    "bad",
    [
        *({"n": 0}, {"n": True}, {"max_tokens": 0}, {"max_tokens": 1.5}, {"min_tokens": 17}),
        *({"temperature": -1}, {"temperature": math.nan}, {"temperature": "1"}, {"top_k": -2}),
        *({"top_p": 0}, {"top_p": 1.1}, {"min_p": 2}, {"seed": 2**64}, {"seed": 0.5}),
        *({"stop": ""}, {"stop": [1]}, {"stop_token_ids": [-1]}, {"stop_token_ids": 3}),
        *({"presence_penalty": 3}, {"frequency_penalty": -3}, {"repetition_penalty": 0}),
        *({"logit_bias": [1]}, {"logit_bias": {"a": 1}}, {"logit_bias": {1: math.inf}}),
        *({"logprobs": 21}, {"prompt_logprobs": -1}, {"ignore_eos": "no"}),
    ],
    ids=str,
)
def test_a_bad_sampling_parameter_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        SamplingParams(**bad)


@pytest.mark.parametrize(
    "bad",
    [
        *({"dtype": "float16"}, {"kernels": "triton"}, {"logprobs_mode": "raw"}),
        *({"num_speculative_tokens": 9}, {"num_speculative_tokens": -1}, {"max_num_seqs": 0}),
        *({"speculative_config": {"method": "eagle"}}, {"speculative_config": {"model": "x"}}),
        {"speculative_config": {"prompt_lookup_max": 2}},
        {"speculative_config": {"method": "ngram", "prompt_lookup_max": 2, "prompt_lookup_min": 3}},
        {"speculative_config": {"num_speculative_tokens": 1}, "num_speculative_tokens": 2},
        *({"max_model_len": 4097}, {"max_num_batched_tokens": 0}, {"gpu_memory_utilization": 2}),
        {"num_gpu_blocks_override": 2, "max_model_len": 1000},
        *({"tensor_parallel_size": 0}, {"enable_prefix_caching": "no"}, {"hf_overrides": "{}"}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(checkpoint, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        LLM(checkpoint("qwen3_5"), **bad)


def test_a_pool_that_cannot_fit_is_refused_with_the_numbers(checkpoint):
    huge = {"max_model_len": 2**30, "hf_overrides": {"max_position_embeddings": 2**30}}
    with pytest.raises(ValueError, match=r"needs [\d.]+ GB a device .*, and there are"):
        LLM(checkpoint("qwen3_5"), **huge)


def test_drafts_can_be_asked_for_as_vllm_spells_it(checkpoint):
    config = {"method": "mtp", "num_speculative_tokens": 3}
    assert LLM(checkpoint("qwen3_5"), speculative_config=config)._engine.k == 3
    assert LLM(checkpoint("qwen3_5"), num_speculative_tokens="auto")._engine._loop.choices == (
        0,
        2,
        4,
    )


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [VOCAB]}, {}, f"not {VOCAB}"),
        ({"prompt_token_ids": [-1]}, {}, "not -1"),
        ({"prompt_token_ids": [1.0]}, {}, "not 1.0"),
        ({"prompt_token_ids": [1] * LIMIT}, {}, "no room"),
        ({"prompt_token_ids": [1] * (LIMIT + 1)}, {}, f"{LIMIT + 1} tokens"),
        pytest.param("word " * 4_000_000, {}, "more tokens than max_model_len", id="20 MB"),
        pytest.param("\ud800", {}, "surrogate", id="surrogate"),
        ({"prompt": "a", "multi_modal_data": {}}, {}, "a prompt must be"),
        (None, {}, "a prompt must be"),
        ("a", {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("a", {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ("a", {"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}, "no token"),
    ],
)
def test_one_bad_prompt_stops_the_batch_before_it_starts(rig, monkeypatch, prompt, params, cause):
    monkeypatch.setattr(rig.runner, "run", None)
    with pytest.raises(ValueError, match=f"prompt 1: .*{cause}"):
        rig.llm.generate(["fine", prompt], [SamplingParams(), SamplingParams(**params)])
    assert not rig.llm.has_unfinished_requests()


def test_results_come_in_order_with_their_own_parameters(rig):
    prompts = ["abcd", {"prompt_token_ids": np.array([258])}, "xy"]
    params = [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in (9, 3, 1)]
    text, ids, last = rig.llm.generate(prompts, params)
    assert (text.prompt, text.prompt_token_ids, ids.prompt) == ("abcd", [258], None)
    assert text.outputs[0].token_ids[:3] == ids.outputs[0].token_ids
    assert (len(last.outputs[0].token_ids), last.finished) == (1, True)
    assert (last.prompt_logprobs, last.outputs[0].logprobs, last.outputs[0].steps) == (None,) * 3
    assert rig.llm.generate([]) == []
    with pytest.raises(ValueError, match="3 prompts but 2"):
        rig.llm.generate(prompts, params[:2])


def test_the_step_loop_guards_its_ids(rig):
    rig.llm.add_request("one", "abc")
    with pytest.raises(ValueError, match="already running"):
        rig.llm.add_request("one", "abc")
    with pytest.raises(RuntimeError, match="unfinished"):
        rig.llm.generate("abc")
    assert rig.llm.abort_request("one").finished
    assert rig.llm.abort_request("one") is None
    assert rig.llm.step() == []


def test_changing_parameters_afterwards_does_not_reach_a_request(rig):
    one = job(5)
    rig.begin([one])
    rig.add("only", one)
    one.params.max_tokens = 1
    one.params.temperature = 0
    one.prompt.clear()
    rig.finish()


def test_threads_take_turns(rig):
    jobs = [job(length) for length in range(1, 7)]
    expected = [outcome(rig.reference(one)) for one in jobs]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda one: rig.llm.generate(one.ids, one.params)[0], jobs)
    assert list(map(outcome, results)) == expected


def test_the_generation_config_gives_the_defaults_and_more_end_tokens(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "model")
    settings = {"temperature": 0.5, "top_k": 20, "top_p": 0.9}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": [7, 8]}))
    llm = LLM(folder)
    assert llm.get_default_sampling_params() == SamplingParams(**settings)
    assert llm._engine.frontend.end_tokens == {7, 8, 260, 262}


def test_acceptance_leaves_out_drafts_past_the_end():
    steps = [Step(1, [0, 0], 2), Step(4, [0, 0], 0), Step(5, [0, 0], 1), Step(7, [0, 0], 1)]
    out = CompletionOutput(0, "", [0] * 8, 0, "stop", None, None, None, None, steps)
    assert acceptance_by_position([out]) == [3 / 4, 1 / 3]
