"""Finding a model's GGUF files, and refusing those that are damaged or not supported."""

import os
import random
import shutil
import time
from fnmatch import fnmatch
from pathlib import PurePosixPath

import gguf
import huggingface_hub
import numpy as np
import pytest

from mtp_jax import LLM, CheckpointError
from mtp_jax.checkpoint.fingerprint import fingerprint
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.gguf.names import choose_head, choose_model
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.text.frontend import Frontend
from testkit.gguf_models import FILES, FIXTURES, rewrite

PUBLISHED = [
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-IQ4_XS.gguf",
    "m.f16.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "mmproj-BF16.gguf",
    "imatrix_unsloth.gguf",
    "mtp-M-Q8_0.gguf",
    "mtp-M-BF16.gguf",
    "mtp-Other-Q4_K_M.gguf",
    "README.md",
]


def checked(file):
    found = find_folder(file)
    return Checkpoint.check(found, read_config(found), "float32")


@pytest.mark.parametrize(
    ("quantisation", "chosen", "head"),
    [
        ("Q4_K_M", 0, "mtp-M-Q8_0.gguf"),
        ("ud-q4_k_m", 1, "mtp-M-Q8_0.gguf"),
        ("Q4_K_XL", 2, "mtp-M-Q8_0.gguf"),
        ("M-IQ4_XS.gguf", 3, "mtp-M-Q8_0.gguf"),
        ("F16", 4, None),
        ("BF16", 5, "mtp-M-BF16.gguf"),
    ],
)
def test_a_quantisation_names_one_model_and_its_head(quantisation, chosen, head):
    files = list(map(PurePosixPath, PUBLISHED))
    assert choose_model(files, quantisation, "there") == files[chosen]
    assert choose_head(files, files[chosen], has_head=False) == (head and PurePosixPath(head))
    assert choose_head(files, files[chosen], has_head=True) is None


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [(None, "several GGUF models.*M-IQ4_XS"), ("Q4_K", "no GGUF model in Q4_K, but has .*Q4_K_M")],
)
def test_an_unclear_choice_lists_the_models(quantisation, message):
    with pytest.raises(CheckpointError, match=message):
        choose_model(map(PurePosixPath, PUBLISHED), quantisation, "there")


def test_a_model_is_found_by_any_part_by_its_folder_and_without_a_suffix(tmp_path):
    for file in FIXTURES.glob("*qwen35moe*"):
        shutil.copy(file, tmp_path)
    first = tmp_path / FILES["qwen35moe"].name
    second = tmp_path / "qwen35moe-00002-of-00002.gguf"
    assert find_folder(tmp_path) == find_folder(second) == first
    with_head = fingerprint(first)
    next(tmp_path.glob("mtp-*")).unlink()
    assert not checked(first).config.has_head
    assert fingerprint(first) != with_head
    second.unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.gguf is missing"):
        LLM(first)
    with pytest.raises(CheckpointError, match="is one of 2 parts"):
        LLM(first.rename(tmp_path / "renamed.gguf"))
    blob = shutil.copy(FILES["llama"], tmp_path / "sha256-0123")
    assert checked(blob).config.model_type == "llama"
    with pytest.raises(CheckpointError, match=r"models/typo\.gguf does not exist"):
        LLM("models/typo.gguf")


def test_the_hub_serves_only_the_files_of_one_quantisation(monkeypatch, tmp_path):
    served = {
        "Q4_K_M/M-Q4_K_M-00001-of-00002.gguf": "qwen35moe-00001-of-00002.gguf",
        "Q4_K_M/M-Q4_K_M-00002-of-00002.gguf": "qwen35moe-00002-of-00002.gguf",
        "mtp-M-Q8_0.gguf": "mtp-qwen35moe-Q4_K_M.gguf",
        "M-UD-Q4_K_M.gguf": "llama.gguf",
    }

    def download(repository, revision, allow_patterns):
        for name, source in served.items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                shutil.copy(FIXTURES / source, tmp_path / name)
        return str(tmp_path)

    def offline(repository, revision):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(served))
    with pytest.raises(CheckpointError, match="owner/name has several GGUF models"):
        find_folder("owner/name")
    assert checked("owner/name:Q4_K_M").config.has_head
    assert not (tmp_path / "M-UD-Q4_K_M.gguf").exists()
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert checked("owner/name:Q4_K_M").config.has_head


ONES = np.ones(64, np.float32), "F32"


@pytest.mark.parametrize(
    ("name", "metadata", "tensors", "message"),
    [
        ("llama", {"general.architecture": "gemma3"}, {}, "architecture is 'gemma3'"),
        ("llama", {"llama.expert_count": 8}, {}, "llama.expert_count=8 is not supported"),
        ("llama", {"llama.attention.sliding_window": 64}, {}, "sliding_window=64"),
        ("llama", {"llama.rope.scaling.type": "linear"}, {}, "type='linear'"),
        ("llama", {"llama.block_count": None}, {}, "block_count must be"),
        ("llama", {"llama.block_count": 3}, {}, "missing tensors"),
        ("llama", {"tokenizer.ggml.model": "bert"}, {}, "tokenizer.ggml.model must be"),
        ("llama", {"tokenizer.ggml.eos_token_id": 512}, {}, "eos_token_id must be"),
        ("llama", {}, {"rope_freqs.weight": (np.full(16, 2, "f4"), "F32")}, "not Llama 3's"),
        ("llama", {}, {"blk.0.attn_q.bias": ONES}, "unused tensors: blk.0.attn_q.bias"),
        ("llama", {}, {"blk.1.ffn_up.weight": None}, "missing tensors: .*1.mlp.up_proj"),
        ("qwen3", {"tokenizer.ggml.pre": "tekken"}, {}, "tokenizer.ggml.pre must be .*tekken"),
        ("qwen3", {}, {"output.weight": (np.ones((2, 84), "u1"), "Q2_K")}, "output.weight is Q2_K"),
        ("qwen3next", {"prism.hadamard.version": 1}, {}, "Hadamard"),
        ("qwen3next", {"qwen3next.attention.head_count_kv": [0, 2]}, {}, "Ollama's dialect"),
        ("qwen3next", {}, {"blk.0.ssm_dt": ONES}, "Ollama's dialect"),
        ("qwen3next", {}, {"blk.0.ssm_a": (np.ones(8, "f4"), "F32")}, "ssm_a .* not negative"),
        ("qwen3next", {}, {"blk.0.ssm_ba.weight": ONES}, "missing tensors"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, name, metadata, tensors, message):
    with pytest.raises(CheckpointError, match=message):
        LLM(rewrite(FILES[name], tmp_path / "changed.gguf", metadata, tensors))


def test_a_head_that_the_metadata_promises_may_be_absent(tmp_path):
    names = [tensor.name for tensor in gguf.GGUFReader(FILES["qwen3next"]).tensors]
    head = {name: None for name in names if name.startswith("blk.2.")}
    assert not checked(rewrite(FILES["qwen3next"], tmp_path / "a.gguf", {}, head)).config.has_head
    with pytest.raises(CheckpointError, match="missing tensors"):
        LLM(FIXTURES / "mtp-qwen35moe-Q4_K_M.gguf")


@pytest.mark.parametrize("size", [0, 3, 20, 3000, 100_000, -40])
def test_a_file_that_is_cut_off_is_refused(tmp_path, size):
    (tmp_path / "cut.gguf").write_bytes(FILES["qwen3"].read_bytes()[:size])
    with pytest.raises(CheckpointError, match="cut off"):
        LLM(tmp_path / "cut.gguf")


def test_a_damaged_header_is_refused_quickly_or_is_harmless(tmp_path):
    """Whatever is accepted is read whole. The changes avoid the vocabulary, which is most of it."""
    original = FILES["qwen3next"].read_bytes()
    tokens, listed = original.index(b"tokenizer.ggml.tokens"), original.index(b"output.weight")
    places = [*range(tokens + 60), *range(listed - 8, listed + 2500)]
    rng = random.Random(0)
    refused = 0
    for attempt in range(150):
        damaged = bytearray(original)
        damaged[rng.choice(places)] = rng.choice([0, 1, 9, 127, 255])
        file = tmp_path / "damaged.gguf"
        file.write_bytes(damaged)
        os.utime(file, (attempt, attempt))
        start = time.process_time()
        try:
            checkpoint = checked(file)
            Frontend(file, checkpoint.config.vocab_size)
            for tensor in checkpoint.tensors.values():
                tensor.whole()
        except CheckpointError:
            refused += 1
        assert time.process_time() - start < 5
    assert refused > 75
