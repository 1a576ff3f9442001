"""Every published layout loads to the same weights, and every fault gets an error that names it."""

import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint import shards
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.save import save_weights
from mtp_jax.checkpoint.tensors import ArrayTensor
from mtp_jax.checkpoint.validate import match
from testkit import PUBLISHED
from testkit.listed import listed_tensors
from testkit.rig import Rig, job, outcome
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

NEXT = CONFIGS["qwen3_next"]
MOE = CONFIGS["qwen3_5_moe"]


def load(folder, dtype="float32"):
    return dict(Checkpoint.check(folder, read_config(folder), dtype).weights(None))


def assert_same_weights(ours, theirs):
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_array_equal(ours[path], theirs[path], path, strict=True)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen3-Next-80B-A3B-Instruct", 75944),
        ("Qwen3.5-0.8B", 488),
        ("Qwen3.5-35B-A3B", 1811),
        ("Qwen3.6-27B", 1199),
        ("Qwen3.6-35B-A3B", 1045),
    ],
)
def test_every_published_name_and_shape_is_accepted(name, count):
    config = read_config(PUBLISHED / name)
    listed = listed_tensors(PUBLISHED / name, config)
    found = {name: ArrayTensor(shape, dtype, None) for name, shape, dtype in listed}
    config, pieces = match(config, found)
    used = {piece.tensor for parts in pieces.values() for piece in parts}
    assert len(found) == count
    assert used == {name for name in found if ".visual." not in name}
    assert (config.has_head, config.tied_embeddings) == (True, name == "Qwen3.5-0.8B")


def test_the_flat_config_of_the_largest_relative():
    config = read_config(PUBLISHED / "Qwen3.8-2.4T-A95B")
    assert (config.model_type, config.value_heads // config.key_heads) == ("qwen3_5_moe", 8)


def with_experts_apart(tensors):
    apart = {}
    for name, tensor in tensors.items():
        parent, _, leaf = name.rpartition(".")
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(leaf)
        for expert, matrix in enumerate(tensor if parts else ()):
            for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                apart[f"{parent}.{expert}.{part}.weight"] = rows
        if not parts:
            apart[name] = tensor
    return apart


def with_the_heads_experts_fused(tensors):
    parent = "mtp.layers.0.mlp.experts"
    tensors = dict(tensors)

    def stack(part):
        return np.stack([tensors.pop(f"{parent}.{expert}.{part}.weight") for expert in range(8)])

    gate_up = np.concatenate([stack("gate_proj"), stack("up_proj")], axis=1)
    tensors[f"{parent}.down_proj"] = stack("down_proj")
    tensors[f"{parent}.gate_up_proj"] = gate_up
    return tensors


def test_every_layout_gives_the_same_weights(tmp_path, checkpoint):
    tensors = random_tensors(MOE)
    expected = load(checkpoint("qwen3_5_moe"))
    flat = {name.replace(".language_model", ""): tensor for name, tensor in tensors.items()}
    variants = [
        (MOE, with_experts_apart(tensors)),
        (MOE, with_the_heads_experts_fused(tensors)),
        (MOE, tensors | {"model.visual.pos_embed.weight": np.zeros((3, 3), np.float32)}),
        (MOE["text_config"], flat),
    ]
    for index, variant in enumerate(variants):
        assert_same_weights(load(write_checkpoint(tmp_path / str(index), *variant)), expected)


def shard(folder, names):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {tensor: names[at % len(names)] for at, tensor in enumerate(tensors)}
    for name in names:
        save_file({key: tensors[key] for key in tensors if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.fixture
def folder(tmp_path, checkpoint):
    return shutil.copytree(checkpoint("qwen3_next"), tmp_path / "model")


def test_shards_are_named_by_the_index_and_read_in_slices(folder, monkeypatch):
    expected = load(folder)
    shard(folder, ["layers-7.safetensors", "model.safetensors-00001-of-00001.safetensors"])
    (folder / "stray.safetensors").write_text("not in the index")
    monkeypatch.setattr(shards, "_SLICE", 1000)
    assert_same_weights(load(folder), expected)


def test_float32_tensors_stay_exact_in_float32_and_are_rounded_in_bfloat16(tmp_path):
    tensors = {name: x.astype(np.float32) * 1.001 for name, x in random_tensors(NEXT).items()}
    folder = write_checkpoint(tmp_path, NEXT, tensors)
    name = "lm_head.weight"
    np.testing.assert_array_equal(load(folder)[name], tensors[name])
    np.testing.assert_array_equal(
        load(folder, "bfloat16")[name], tensors[name].astype(jnp.bfloat16)
    )


def test_saving_gives_back_the_published_tensors(folder):
    before = load_file(folder / "model.safetensors")
    save_weights(folder, read_config(folder), load(folder))
    rounded = {name: tensor.astype(jnp.bfloat16) for name, tensor in before.items()}
    assert_same_weights(load_file(folder / "model.safetensors"), rounded)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("model.layers.0.linear_attn.in_proj_ba.weight", None, "missing"),
        ("model.layers.1.mlp.experts.7.up_proj.weight", None, "missing"),
        ("lm_head.weight", None, "missing"),
        ("mtp.fc.weight", None, "missing"),
        ("mtp.layers.0.self_attn.k_norm.weight", None, "missing"),
        ("model.layers.2.input_layernorm.weight", np.zeros(96, np.float32), "unused"),
        ("mtp.fc.weight_scale_inv", np.zeros((1, 2), np.float32), "unused"),
        ("mtp.fc.weight", np.zeros((192, 96), np.float32), "misshapen"),
        ("model.norm.weight", np.zeros(96, np.int8), "tensor"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, name, tensor, fault):
    tensors = {
        key: x for key, x in (random_tensors(NEXT) | {name: tensor}).items() if x is not None
    }
    with pytest.raises(CheckpointError, match=f"{fault}.* {name}"):
        LLM(write_checkpoint(tmp_path, NEXT, tensors))


@pytest.mark.parametrize("kept", [None, 0, 5, 100, -1])
def test_a_missing_or_cut_off_shard_is_named(folder, kept):
    shard(folder, ["one.safetensors", "two.safetensors"])
    data = (folder / "two.safetensors").read_bytes()
    (folder / "two.safetensors").unlink()
    if kept is not None:
        (folder / "two.safetensors").write_bytes(data[:kept])
    with pytest.raises(CheckpointError, match=r"two\.safetensors is (missing|cut off)"):
        LLM(folder)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(CheckpointError, match="not a file in its folder"):
        LLM(folder)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen4_exp"}, "qwen4_exp"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised"),
    ],
)
def test_a_bad_config_is_named(folder, change, cause):
    (folder / "config.json").write_text(json.dumps(NEXT | change))
    with pytest.raises(CheckpointError, match=f"config.json.*{cause}"):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("data", [b"", b'{"a": ', b"[]", b"\xff\xfd", b"version https://git-lfs"])
def test_a_damaged_settings_file_is_named(folder, name, data):
    (folder / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=name):
        LLM(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_an_editor_saved_it(folder, encoding):
    expected = read_config(folder)
    (folder / "config.json").write_text(json.dumps(NEXT, indent=2), encoding, newline="\r\n")
    assert read_config(folder) == expected


@pytest.mark.parametrize("bug", [TypeError, ValueError])
def test_a_bug_in_reading_a_config_is_not_blamed_on_the_checkpoint(folder, monkeypatch, bug):
    monkeypatch.setattr("mtp_jax.config._rope_scaling", Mock(side_effect=bug("planted")))
    with pytest.raises(bug, match="planted") as raised:
        read_config(folder)
    assert raised.type is bug


@pytest.mark.parametrize(
    ("failure", "expected"), [(OSError, CheckpointError), (TypeError, TypeError)]
)
def test_only_a_failed_download_is_blamed_on_the_hub(monkeypatch, failure, expected):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=failure("planted")))
    with pytest.raises(expected, match="planted"):
        LLM("someone/model")


def test_a_hub_id_is_fetched_settings_first(folder, monkeypatch):
    asked = []

    def download(repository, revision, allow_patterns):
        asked.append((repository, "*.safetensors" in allow_patterns))
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    LLM("someone/model")
    (folder / "config.json").write_text('{"model_type": "gemma"}')
    with pytest.raises(CheckpointError, match="gemma"):
        LLM("someone/other")
    assert asked == [
        ("someone/model", False),
        ("someone/model", True),
        ("someone/other", False),
    ]


@pytest.mark.slow
def test_a_checkpoint_with_no_head_generates_and_says_why_it_cannot_draft(tmp_path, rig):
    tensors = random_tensors(NEXT)
    headless = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    folder = write_checkpoint(tmp_path / "none", NEXT, headless)
    one = job(9)
    with pytest.raises(CheckpointError, match=r"no MTP head.*mtp\.fc\.weight"):
        LLM(folder, num_speculative_tokens=2)
    assert LLM(folder)._engine.k == 0

    del tensors["mtp.norm.weight"]
    damaged = write_checkpoint(tmp_path / "damaged", NEXT, tensors)
    with pytest.warns(UserWarning, match=r"mtp\.norm\.weight"):
        without_one = Rig(damaged, dtype="float32", num_speculative_tokens=0)
    for plain in (Rig(folder, dtype="float32"), without_one):
        assert outcome(plain.reference(one)) == outcome(rig.reference(one))
        with pytest.raises(CheckpointError, match="no MTP head"):
            plain.llm.draft_logits([1, 2], 1)


PEAK = r"""
import re, sys
from pathlib import Path
import jax
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.formats import shard_shapes
from mtp_jax.engine.weights import WeightStore
from mtp_jax.ops.kernels import Kernels

def resident(key):
    return 1024 * int(re.search(key + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

jax.devices()
before = resident("VmRSS")
folder = Path(sys.argv[1])
source = Checkpoint.check(folder, read_config(folder), sys.argv[2])
store = WeightStore(shard_shapes(source.config, source.formats, 1), Kernels(), None)
store.replace([], source.weights(None))
print(resident("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_peaks_under_1_3_times_the_weights(tmp_path):
    """The hardest case: one tensor is nearly the whole checkpoint."""
    published = CONFIGS["qwen3_5"]["text_config"]
    tensors = random_tensors(published)
    tensors["model.embed_tokens.weight"] = np.ones((2_000_000, 96), jnp.bfloat16)
    write_checkpoint(tmp_path, published | {"vocab_size": 2_000_000}, tensors)
    size = (tmp_path / "model.safetensors").stat().st_size
    for dtype in ("bfloat16", "float32"):
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, tmp_path, dtype]))
        assert size < peak < 1.3 * size
    (tmp_path / "model.safetensors").unlink()
