"""The trainer's log-probabilities are the sampler's, to the bit, however the weights move."""

import jax
import numpy as np
import pytest

from mtp_jax import LLM, Policy, load_model
from testkit.rig import job
from testkit.rl import assert_on_policy, bits

slow, thorough = pytest.mark.slow, pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("padded")


def engine(folder, **options):
    usual = {"max_model_len": 320, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    return LLM(folder, **usual | {"num_speculative_tokens": 3} | options)


@pytest.mark.parametrize(
    ("kind", "rank", "options"),
    [
        pytest.param("deep", None, {}, marks=slow),
        pytest.param("deep", 4, {}, marks=thorough),
        pytest.param("qwen3_5", 4, {}, marks=slow),
        pytest.param("qwen3_next", 4, {"kernels": "xla"}, marks=thorough),
        pytest.param("qwen3_5", None, {}, marks=thorough),
        pytest.param("qwen3_5", None, {"dtype": "float32"}, marks=thorough),
        pytest.param("qwen3_5", None, {"kv_cache_dtype": "fp8"}, marks=thorough),
        pytest.param("qwen3_5_moe", 4, {"tensor_parallel_size": 2}, marks=thorough),
        pytest.param("qwen3_next", None, {"tensor_parallel_size": 2}, marks=thorough),
        pytest.param("llama", None, {"speculative_config": {"method": "ngram"}}, marks=thorough),
    ],
    ids=str,
)
def test_no_log_probability_of_a_rollout_differs_in_20_steps(checkpoint, kind, rank, options):
    llm = engine(checkpoint(kind), **options)
    assert_on_policy(llm, Policy(llm, lora_rank=rank), steps=20)


@slow
def test_with_a_temperature_they_are_the_processed_ones(checkpoint):
    llm = engine(checkpoint("qwen3_5"), logprobs_mode="processed_logprobs")
    assert_on_policy(llm, Policy(llm), steps=3, temperature=0.7)


def test_it_has_the_bits_of_score_and_zeros_elsewhere(rigs):
    rig = rigs("qwen3_5", "bfloat16")
    rig.reset()
    policy = Policy(rig.llm)
    jobs = [job(length) for length in (1, 64, 70)]
    batch = policy.batch([one.prompt for one in jobs], [1, 60, 0])
    found = policy.evaluate(policy.params, batch, entropy=True)
    for row, scores in enumerate(rig.llm.score([one.ids for one in jobs], use_tqdm=False)):
        assert bits(found.logprobs[row]) == bits([0, *scores[1:], *[0] * (128 - len(scores))])
    assert batch.mask.sum(1).tolist() == [0, 4, 69]
    logprobs = jax.nn.log_softmax(
        jax.jit(load_model(rig.folder).__call__)(np.array(jobs[2].prompt))
    )
    entropy = -(np.exp(logprobs) * logprobs).sum(1)
    np.testing.assert_allclose(found.entropy[2, 1:70], entropy[:-1], atol=0.1)


@slow
def test_training_the_head_lowers_its_loss_and_leaves_the_target_model_alone(rig):
    policy = Policy(rig.llm, train_head=True)
    batch = policy.batch([job(50).prompt, job(60).prompt], [5, 5])
    slope = jax.jit(jax.value_and_grad(lambda x: policy.evaluate(x, batch, head_loss=True)[2]))
    loss, gradients = slope(policy.params)
    assert {name for name, x in gradients.items() if x.any()} == {
        name for name in gradients if name.startswith("mtp.")
    }
    stepped = jax.tree.map(lambda x, g: x - 1e-4 * np.sign(g), policy.params, gradients)
    assert slope(stepped)[0] < loss
