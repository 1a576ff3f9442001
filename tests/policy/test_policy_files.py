"""Adapters and checkpoints on disk, weights on their way to the engine, and bad input."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax import LLM, CheckpointError, InputError, Policy, load_model
from testkit.rig import job
from testkit.rl import bits


@pytest.fixture(scope="module")
def adapted(checkpoint):
    policy = Policy(LLM(checkpoint("qwen3_5"), max_model_len=64), lora_rank=4, lora_alpha=8)
    rng = np.random.default_rng(0)
    noise = {name: rng.standard_normal(x.shape, np.float32) for name, x in policy.params.items()}
    return policy, {name: 0.02 * x for name, x in noise.items()}


def test_adapters_are_saved_as_peft_names_them_and_load_again(adapted, tmp_path):
    policy, params = adapted
    policy.save_adapter(params, tmp_path / "a")
    settings = json.loads((tmp_path / "a/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"]) == (4, 8)
    assert {"in_proj_qkv", "in_proj_z", "out_proj", "q_proj"} < set(settings["target_modules"])
    names = load_file(tmp_path / "a/adapter_model.safetensors")
    assert "base_model.model.model.layers.0.linear_attn.in_proj_z.lora_A.weight" in names
    loaded = policy.load_adapter(tmp_path / "a")
    assert {k: bits(x) for k, x in loaded.items()} == {k: bits(x) for k, x in params.items()}
    with pytest.raises((InputError, OSError), match=r"exist|empty"):
        policy.save_adapter(params, tmp_path / "a")


def test_an_adapter_of_a_lower_rank_keeps_its_scale(adapted, checkpoint, tmp_path):
    policy, params = adapted
    policy.save_adapter(params, tmp_path / "a")
    wider = Policy(LLM(checkpoint("qwen3_5"), max_model_len=64), lora_rank=8)
    theirs, ours = policy.weights(params), wider.weights(wider.load_adapter(tmp_path / "a"))
    for name in list(theirs)[:4]:
        assert bits(ours[name]) == bits(theirs[name])


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"peft_type": "IA3"}, dict, "not LORA"),
        ({"r": 16}, dict, "lora_rank=16"),
        ({"r": 2}, dict, "of shape"),
        ({}, lambda x: dict(list(x.items())[1:]), "lacks"),
        ({}, lambda x: x | {"lm_head.weight": np.zeros(1, "f4")}, "no adapter"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(adapted, tmp_path, settings, change, cause):
    policy, params = adapted
    policy.save_adapter(params, tmp_path / "a")
    config, tensors = tmp_path / "a/adapter_config.json", tmp_path / "a/adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(change({name: x.copy() for name, x in load_file(tensors).items()}), tensors)
    with pytest.raises(CheckpointError, match=cause):
        policy.load_adapter(tmp_path / "a")


def test_a_saved_checkpoint_has_the_weights_that_reach_the_engine_without_the_host(
    rig, tmp_path, monkeypatch
):
    policy = Policy(rig.llm)
    params = {name: x * np.float32(1.01) for name, x in policy.params.items()}
    policy.save(params, tmp_path / "new")
    llm = LLM(rig.folder, dtype="float32", **rig.sizes)
    with monkeypatch.context() as patch:
        patch.setattr("mtp_jax.checkpoint.load.read_weight", None)  # The way through the host.
        llm.update_weights(policy.weights(params))
    loaded = Policy(LLM(tmp_path / "new", dtype="float32", **rig.sizes)).params
    for name, x in Policy(llm).params.items():
        assert bits(x) == bits(loaded[name]) == bits(params[name])


def test_bad_input_is_refused_by_its_cause(adapted, checkpoint):
    policy, params = adapted
    batch, first = policy.batch([[1, 2]]), next(iter(params))
    for call, cause in [
        (lambda: policy.batch([]), "some sequences"),
        (lambda: policy.batch([[1, 272]]), "272"),
        (lambda: policy.batch([[1] * 65]), "64"),
        (lambda: policy.batch([[1, 2]], [3]), "prompt's length"),
        (lambda: policy.logprobs({}, batch), "lacks"),
        (lambda: policy.logprobs(params | {first: params[first].T}, batch), "of shape"),
        (lambda: policy.logprobs(params, batch, temperature=0), "temperature"),
        (lambda: policy.evaluate(params, batch, head_loss=True), "train_head"),
        (lambda: Policy(LLM(checkpoint("qwen3_5.fp8"), max_model_len=64)), "quantised"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_next.fp8"])
def test_the_flax_model_holds_floats_and_checks_its_tokens(checkpoint, kind):
    model = load_model(checkpoint(kind), dtype="bfloat16")
    kinds = {(x.ndim > 1, x.dtype.name) for x in jax.tree.leaves(model)}
    assert kinds == {(True, "bfloat16"), (False, "float32")}
    for tokens in ([], [[1]], [1.5], [272], [-1], "ab"):
        with pytest.raises(InputError, match="token"):
            model(tokens)
    with pytest.raises(InputError, match="a layer"):
        model.activations(job(3).prompt, layers=[99])


@pytest.mark.slow
def test_its_activations_are_those_of_transformers(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    folder, ids = checkpoint("qwen3_next"), job(20).prompt
    ours = jax.jit(lambda model: model.activations(ids, [1, 0]))(load_model(folder))
    with torch.no_grad():
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        theirs = network(torch.tensor([ids]), output_hidden_states=True).hidden_states
    for found, index in ((ours.layers[:, 1], 1), (ours.hidden, -1)):
        np.testing.assert_allclose(found, theirs[index][0], atol=2e-3)
