"""The backward passes, against torch's autograd through transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mtp_jax import LLM, Policy
from mtp_jax.ops.native import backend, build
from testkit.rig import job

SEQUENCES = [job(length).prompt for length in (9, 100, 64)]
slow, thorough = pytest.mark.slow, pytest.mark.thorough


def objective(logprobs, entropy):
    return logprobs.sum() + 0.5 * entropy.sum()


def torch_gradients(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for ids in map(torch.tensor, SEQUENCES):
        every = (model(ids[None], use_cache=False).logits[0, :-1] / 0.8).log_softmax(-1)
        objective(every.gather(1, ids[1:, None]), -(every.exp() * every).sum(1)).backward()
    return {name: x.grad.numpy() for name, x in model.named_parameters()}


def gradients_of(policy, params):
    def total(params, batch):
        return objective(*policy.evaluate(params, batch, temperature=0.8, entropy=True)[:2])

    found = jax.jit(jax.grad(total))(params, policy.batch(SEQUENCES))
    return {name.replace("language_model.", ""): np.asarray(x) for name, x in found.items()}


def assert_close(ours, theirs, name):
    assert np.linalg.norm(ours - theirs) < 5e-3 * np.linalg.norm(theirs), name


@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        pytest.param("deep", 1, marks=slow),
        *(pytest.param(kind, 1, marks=thorough) for kind in ("qwen3_5", "qwen3", "llama")),
        pytest.param("qwen3_5_moe", 2, marks=thorough),
    ],
)
def test_gradients_are_those_of_torch(checkpoint, kind, devices):
    llm = LLM(checkpoint(kind), dtype="float32", tensor_parallel_size=devices, max_model_len=128)
    policy = Policy(llm)
    ours, theirs = gradients_of(policy, policy.params), torch_gradients(checkpoint(kind))
    assert ours.keys() == theirs.keys()
    for name, gradient in ours.items():
        assert_close(gradient, theirs[name], name)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=slow), pytest.param(2, marks=thorough)])
def test_those_of_adapters_follow_from_those_of_the_merged_weights(checkpoint, tmp_path, devices):
    sizes = {"tensor_parallel_size": devices, "max_model_len": 128}
    policy = Policy(LLM(checkpoint("qwen3_5"), dtype="float32", **sizes), lora_rank=2, lora_alpha=6)
    rng = np.random.default_rng(0)
    params = {
        k: x + 0.01 * rng.standard_normal(x.shape, np.float32) for k, x in policy.params.items()
    }
    policy.save(params, tmp_path / "merged")
    ours, theirs = gradients_of(policy, params), torch_gradients(tmp_path / "merged")
    for name in (name for name in params if ".lora_A." in name):
        a, b = params[name], params[name.replace("_A.", "_B.")]
        name = name.replace("language_model.", "")
        whole = 3 * theirs[name.replace(".lora_A", "")]
        assert_close(ours[name], b.T @ whole, name)
        assert_close(ours[name.replace("_A.", "_B.")], whole @ a.T, name)


@thorough
def test_in_bfloat16_they_point_the_same_way(checkpoint):
    policy = Policy(LLM(checkpoint("qwen3_5"), max_model_len=128))
    ours, theirs = gradients_of(policy, policy.params), torch_gradients(checkpoint("qwen3_5"))
    for name, x in ours.items():
        assert np.vdot(x, theirs[name]) > 0.98 * np.linalg.norm(x) * np.linalg.norm(theirs[name])


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (130, 64)])
def test_the_native_transpose_rounds_as_jax_does(shape):
    if build.load():
        pytest.skip("needs the C++ kernels")
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x.flat[:5] = [1 + 2**-8, 1 + 3 * 2**-8, np.inf, np.nan, 3.4e38][: x.size]
    rounded = x.astype(jnp.bfloat16).view(np.uint16)
    np.testing.assert_array_equal(backend.transposed(jnp.array(x), rounded=False), x.T)
    for given in (x, rounded):
        np.testing.assert_array_equal(backend.transposed(jnp.array(given), rounded=True), rounded.T)
