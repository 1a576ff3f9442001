"""Writes a checkpoint of Qwen3.5-0.8B's shape whose MTP head really guesses most tokens.

Usage: python benchmarks/predictable_model.py FOLDER

Another engine's acceptance cannot be simulated, and with plain random weights it is zero. Here the
first layer's MLP decides the next token, and the head has a copy of it. The other layers only add
noise, whose strength sets the acceptance. The tokens are spread over the whole vocabulary.
"""

import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.model.network import weight_shapes
from testkit import PUBLISHED

SHAPE = PUBLISHED / "Qwen3.5-0.8B"
EMBEDDING = 0.02  # Small beside the first MLP's output, or a token would predict itself.
NOISE = 0.017
_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight")


def weights() -> dict[str, np.ndarray]:
    config = read_config(SHAPE)
    rng = np.random.default_rng(0)
    made = {}
    for path, shape in weight_shapes(config).items():
        spread = EMBEDDING if path == "embed_tokens.weight" else shape[-1] ** -0.5
        if path.endswith(_OUTPUTS) and not path.startswith("layers.0.mlp"):
            spread *= NOISE if path.startswith("layers.") else 0
        if path.startswith("layers.0.linear_attn.out_proj"):
            spread = 0
        if len(shape) == 1:  # Every norm has a gain of 1.
            values = np.full(shape, path.endswith("linear_attn.norm.weight"))
        else:
            values = rng.standard_normal(shape, np.float32) * spread
        made[path] = values.astype(jnp.bfloat16)
    for name in ("gate_proj", "up_proj", "down_proj"):
        made[f"mtp.layers.0.mlp.{name}.weight"] = made[f"layers.0.mlp.{name}.weight"]
    made["mtp.fc.weight"] = (EMBEDDING * np.eye(*made["mtp.fc.weight"].shape)).astype(jnp.bfloat16)
    return made


def write_checkpoint(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(SHAPE / "config.json", folder)
    named = {
        path if path.startswith("mtp.") else f"model.language_model.{path}": values
        for path, values in weights().items()
    }
    save_file(named, folder / "model.safetensors")
    # Every token is ASCII, because llama.cpp's server fails on text that is not UTF-8.
    tokens = ["t", "0", "Ċ", "<|endoftext|>"]
    tokens += [f"t{index}" for index in range(read_config(SHAPE).vocab_size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("t", "0")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__))
