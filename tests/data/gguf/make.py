"""Makes the files in this folder with llama.cpp's own programs. See README.md."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from testkit.gguf_models import CONFIGS, FILES, FIXTURES, TEXTS, VOCAB
from testkit.llama_cpp import convert
from testkit.tiny import random_tensors, write_checkpoint

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PLAIN = ["<think>", "</think>"]
EVERY_TYPE = {
    "attn_qkv_gate": "iq4_xs",
    "ssm_out": "q4_k",
    "ssm_beta_alpha": "q8_0",
    "attn_q": "q5_k",
    "attn_k": "q5_1",
    "attn_v": "q5_0",
    "attn_output": "q6_k",
    "ffn_gate": "q4_0",
    "ffn_up": "iq4_nl",
    "ffn_down": "q4_1",
}
# The pre-tokenizer, the converter's options, the recipe, and the tensors that get another type.
RECIPES = {
    "qwen35": ("qwen35", [], "Q4_K_M", EVERY_TYPE),
    "qwen35moe": ("smollm", ["--no-mtp"], "Q4_K_M", {"0.ffn_up_exps": "q5_k"}),
    "qwen3next": ("qwen2", ["--fuse-qkv", "--fuse-gate-up-exps"], "Q5_1", {}),
    "qwen3": ("llama-bpe", ["--fuse-qkv"], "Q4_0", {"ffn_up": "f16", "ffn_down": "bf16"}),
    "llama": ("default", [], "Q8_0", {}),
}


def write_tokenizer(folder, name):
    (folder / "tokenizer.json").unlink()
    plain = [text for text in TEXTS if "<" not in text] * 2
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    if name == "llama":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(plain),
            model_prefix=folder / "tokenizer",
            model_type="bpe",
            vocab_size=VOCAB - 12,
            byte_fallback=True,
            normalization_rule_name="identity",
            user_defined_symbols=PLAIN,
        )
        return
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet}
    tokenizer.train_from_iterator(plain, trainers.BpeTrainer(vocab_size=VOCAB - 12, **options))
    tokenizer.add_tokens(PLAIN)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"bos_token": SPECIAL[0]}))


def make(name, source, programs, work):
    pre_tokenizer, options, recipe, types = RECIPES[name]
    tensors = random_tensors(CONFIGS[name])
    if name in ("qwen3", "llama"):  # llama.cpp knows no MTP head for these.
        tensors = {key: x for key, x in tensors.items() if not key.startswith("mtp.")}
    folder = write_checkpoint(work / name, CONFIGS[name], tensors)
    write_tokenizer(folder, name)
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')

    def quantised(file, *options):
        convert(source, folder, work / "bf16.gguf", pre_tokenizer, *options)
        changes = [x for key, kind in types.items() for x in ("--tensor-type", f"{key}.w={kind}")]
        command = programs / "llama-quantize", *changes, work / "bf16.gguf", file, recipe
        subprocess.run(command, check=True)

    if name != "qwen35moe":
        return quantised(FILES[name], *options)
    quantised(FIXTURES / f"mtp-{name}-Q4_K_M.gguf", "--mtp")
    quantised(work / "whole.gguf", *options)
    split = programs / "llama-gguf-split", "--split-max-tensors", "20"
    return subprocess.run([*split, work / "whole.gguf", FIXTURES / name], check=True)


def tokenised(name, programs, text):
    command = programs / "llama-tokenize", "-m", FILES[name], "--ids", "--no-escape", "--stdin"
    return json.loads(subprocess.check_output(command, input=text.encode()).splitlines()[-1])


if __name__ == "__main__":
    source, programs = (Path(argument).resolve() for argument in sys.argv[1:])
    with tempfile.TemporaryDirectory() as work:
        for name in CONFIGS:
            make(name, source, programs, Path(work))
    ids = {name: [tokenised(name, programs, text) for text in TEXTS] for name in CONFIGS}
    (FIXTURES / "tokenised.json").write_text(json.dumps(ids) + "\n")
