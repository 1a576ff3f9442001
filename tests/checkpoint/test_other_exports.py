"""Checkpoints as ModelOpt, pruning tools and the `speculators` library write them."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.shards import shard_tensors
from mtp_jax.config import parse_config
from mtp_jax.drafters.dflash.config import parse_dflash_config
from mtp_jax.quant import dequantize
from mtp_jax.quant.declarations import declared_formats, exempt
from testkit import PUBLISHED
from testkit.dflash_models import MIXED, settings, write_drafter
from testkit.quantised_models import CONFIG, fixture, whole_model
from testkit.rig import Rig, job
from testkit.tiny import CONFIGS, VOCAB, random_tensors, write_checkpoint

DOWN = "layers.0.mlp.down_proj"


def loaded(folder):
    weights = Checkpoint.check(folder, read_config(folder), "float32").weights(None)
    return {path: np.asarray(dequantize(weight)) for path, weight in weights if "proj" in path}


def as_exported(name, array):
    """ModelOpt gives the scales of blocks four axes."""
    return array[:, None, :, None] if name.endswith("weight_scale") else array


@pytest.mark.parametrize(
    ("algorithm", "same_as"),
    [("W8A16_FP8", "fp8-tensor"), ("fp8_pb_wo", "fp8-block"), ("INT8_PB_WO", "int8-plain")],
)
def test_modelopts_other_formats_are_ones_that_we_hold(tmp_path, algorithm, same_as):
    tensors, theirs = fixture(same_as)
    published = CONFIG | {"quantization_config": theirs}
    expected = loaded(write_checkpoint(tmp_path / "a", published, whole_model(tensors)))
    if same_as == "fp8-block":
        tensors = {name: as_exported(name, array) for name, array in tensors.items()}
    published["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    folder = write_checkpoint(tmp_path / "b", published, whole_model(tensors))
    np.testing.assert_equal(loaded(folder), expected)
    held = Checkpoint.check(folder, read_config(folder), "float32").formats
    declared = expected_formats(read_config(folder), "float32")
    assert declared[f"{DOWN}.weight"].label == held[f"{DOWN}.weight"].label


def nested():
    own = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head", "mtp"]}
    return {"producer": {"name": "modelopt", "version": "0.29.0"}, "quantization": own}


@pytest.mark.parametrize(
    ("config", "beside"),
    [
        ({}, nested()),
        ({"quantization_config": nested()}, None),
        ({"quantization_config": nested()["quantization"]}, None),
        ({"quantization_config": nested() | {"quant_method": "ModelOpt_FP8"}}, None),
        (
            {
                "compression_config": fixture("fp8-tensor")[1]
                | {"quant_method": "compressed_tensors"}
            },
            None,
        ),
    ],
    ids=range(5),
)
def test_older_ways_to_declare_a_quantisation(tmp_path, config, beside):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    stated = json.loads(json.dumps(read_config(tmp_path).quantization))
    declared = declared_formats(stated)
    assert (declared(DOWN).label, declared("lm_head")) == ("FP8", None)
    exempt(stated, [DOWN])
    assert declared_formats(stated)(DOWN) is None


def test_a_format_of_modelopts_that_we_lack_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "MXFP8"}}')
    with pytest.raises(CheckpointError, match=r"hf_quant_config.json.*MXFP8"):
        read_config(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("padded")
def test_a_pruned_models_head_keeps_all_its_experts(tmp_path):
    full = CONFIGS["qwen3_next"]
    pruned = full | {"num_experts": full["num_experts"] // 2}
    head = {name: x for name, x in random_tensors(full).items() if name.startswith("mtp.")}
    tensors = random_tensors(pruned) | head
    rig = Rig(write_checkpoint(tmp_path, pruned, tensors), dtype="float32")
    config = rig.runner.setup.config
    assert config.mlp_of(config.num_layers) == parse_config(full).mlps[-1]
    rig.check([job(20)], k=2)
    before = rig.llm.draft_logits(job(20).prompt, 4)
    kept = tuple(f"experts.{at}." for at in range(pruned["num_experts"]))
    cut = {name: x for name, x in head.items() if ".experts." in name}
    rig.llm.update_weights({n: x * any(one in n for one in kept) for n, x in cut.items()})
    assert not np.array_equal(rig.llm.draft_logits(job(20).prompt, 4), before)
    rig.llm.update_weights(tmp_path)
    np.testing.assert_array_equal(rig.llm.draft_logits(job(20).prompt, 4), before)


def test_the_config_of_a_drafter_that_speculators_converted():
    published = json.loads((PUBLISHED / "speculators-dflash" / "config.json").read_text())
    config = parse_dflash_config(published)
    config.require_fits(read_config(PUBLISHED / "Qwen3.6-35B-A3B"))
    assert (config.target_layer_ids, config.block_size) == ((1, 10, 19, 28, 37), 16)
    assert (config.causal, config.rope.rope_scaling.factor) == ((False,) * 8, 64)


def in_speculators_layout(folder, source, **more):
    """The drafter at `source`, with the even tokens as a vocabulary of its own."""
    layer = settings("dflash", **MIXED)
    own = layer.pop("dflash_config")
    del layer["architectures"], layer["num_target_layers"]
    published = {"speculators_model_type": "dflash", "transformer_layer_config": layer}
    published |= {"aux_hidden_state_layer_ids": [1], "draft_vocab_size": VOCAB // 2}
    published |= {key: own[key] for key in ("block_size", "mask_token_id")}
    tensors = {name: x.whole() for name, x in shard_tensors(source).items()}
    tensors |= {"d2t": np.arange(VOCAB // 2), "t2d": np.arange(VOCAB) % 2 == 0, **more}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(published))
    save_file(tensors, folder / "model.safetensors")
    return {"method": "dflash", "model": folder}


@pytest.mark.slow
@pytest.mark.usefixtures("padded")
def test_a_drafter_with_a_vocabulary_of_its_own(rig, tmp_path):
    usual = write_drafter(tmp_path / "a", settings("dflash", target_layer_ids=[0], **MIXED))
    output = shard_tensors(rig.folder)["lm_head.weight"].whole()
    more = {"lm_head.weight": output[::2].copy(), "embed_tokens.weight": output}
    own = in_speculators_layout(tmp_path / "b", tmp_path / "a", **more)
    rigs = [Rig(rig.folder, dtype="float32", speculative_config=one) for one in (usual, own)]
    whole, part = (one.llm.draft_logits(job(90).prompt, 3) for one in rigs)
    np.testing.assert_allclose(part[:, ::2], whole[:, ::2], atol=1e-5)
    assert (part[:, 1::2] == -jnp.inf).all()
    rigs[1].check([job(20), job(9, temperature=0)], k=3)

    twice = more | {"d2t": -np.arange(VOCAB // 2)}
    with pytest.raises(CheckpointError, match="d2t must be integers that map"):
        LLM(
            rig.folder,
            speculative_config=in_speculators_layout(tmp_path / "c", tmp_path / "a", **twice),
        )
