"""Which files and tensors of a folder or a hub model are read, where there is a choice."""

import json
from fnmatch import fnmatch

import pytest
from safetensors.numpy import save_file

from mtp_jax import LLM, CheckpointError, InputError
from mtp_jax.checkpoint.contents import Contents, list_tensors
from mtp_jax.checkpoint.convert import convert
from mtp_jax.checkpoint.folder import INDEX, read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.text.tokenizer import Tokenizer
from testkit.tiny import CONFIGS, random_tensors, write_checkpoint

NEXT = CONFIGS["qwen3_next"]
NORM = "model.norm.weight"
OLD = random_tensors(NEXT)
NEW_NORM = OLD[NORM] * 2


def write_index(folder, changes=()):
    weight_map = dict.fromkeys(OLD, "old.safetensors") | dict(changes)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def sharded(tmp_path):
    folder = write_checkpoint(tmp_path / "model", NEXT)
    (folder / "model.safetensors").rename(folder / "old.safetensors")
    write_index(folder)
    return folder


def has_the_new_norm(folder):
    return (list_tensors(folder)[NORM].whole() == NEW_NORM).all()


def test_a_model_saved_again_as_one_file_must_lose_its_old_shards(sharded, tmp_path):
    save_file(OLD | {NORM: NEW_NORM}, sharded / "model.safetensors")
    with pytest.raises(CheckpointError, match="remove the older weights"):
        LLM(sharded)  # transformers would read the one file, and vLLM the shards.
    (sharded / "old.safetensors").unlink()
    assert has_the_new_norm(sharded)
    convert(Contents.of(sharded), tmp_path / "copy", "safetensors")
    assert [file.name for file in (tmp_path / "copy").glob("*safetensors*")] == [
        "model.safetensors"
    ]


@pytest.mark.parametrize("shard", ["a.safetensors", "z.safetensors", "model.safetensors"])
def test_the_index_decides_between_two_copies_of_a_tensor(sharded, shard):
    save_file({NORM: NEW_NORM}, sharded / shard)
    write_index(sharded, {NORM: shard})
    assert has_the_new_norm(sharded)


def test_a_tensor_that_is_not_where_the_index_says_is_refused(sharded):
    save_file({"model.visual.weight": NEW_NORM}, sharded / "new.safetensors")
    write_index(sharded, {NORM: "new.safetensors"})
    with pytest.raises(CheckpointError, match=f"{NORM} in new.safetensors, which lacks it"):
        LLM(sharded)


def test_safetensors_beside_orbax_are_refused(sharded, tmp_path):
    convert(Contents.of(sharded), tmp_path / "orbax", "orbax")
    save_file(OLD, tmp_path / "orbax" / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"both orbax\.json and model\.safetensors"):
        LLM(tmp_path / "orbax")


@pytest.mark.parametrize("prefix", ["", "model.", "model.language_model."])
def test_the_vision_tower_is_skipped_under_any_prefix(tmp_path, prefix):
    write_checkpoint(tmp_path, NEXT, OLD | {f"{prefix}visual.merger.norm.weight": NEW_NORM})
    assert Checkpoint.check(tmp_path, read_config(tmp_path), "bfloat16").config.has_head


def test_only_files_that_are_read_are_asked_of_the_hub_at_the_revision(sharded, monkeypatch):
    """Without a network, the hub's library fails if any file that is asked for is not cached."""
    unread = ["vocab.json", "preprocessor_config.json", "consolidated.safetensors", "a/config.json"]

    def download(repository, revision, allow_patterns):
        assert revision == "v2"
        assert not [x for x in unread for pattern in allow_patterns if fnmatch(x, pattern)]
        return str(sharded)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    LLM("someone/model", revision="v2")
    with pytest.raises(InputError, match="revision='v2' needs a hub id"):
        LLM(sharded, revision="v2")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3"])
@pytest.mark.parametrize(
    "named", [None, "Qwen2TokenizerFast", "Qwen3_5Tokenizer", "PreTrainedTokenizerFast"]
)
def test_text_is_split_into_words_as_transformers_does(tmp_path, kind, named):
    """The file neither splits nor normalises, and its tokens span words and combining marks."""
    import tokenizers
    import transformers

    text = "नमस्ते दुनिया สวัสดีครับ cafe\u0301 it's 1234"
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trained.train_from_iterator([text, *text.split()] * 2, vocab_size=400, show_progress=False)
    trained.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[kind]))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": named}))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert Tokenizer(tmp_path).encode(text, 999) == expected
    is_as_saved = named == "PreTrainedTokenizerFast" and "qwen3_5" not in kind
    assert (trained.encode(text).ids == expected) == is_as_saved
