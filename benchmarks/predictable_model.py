"""Writes GGUF files of published shapes whose MTP head really guesses most tokens.

Another engine's acceptance cannot be simulated, and with plain random weights it is zero. Here the
first layer's MLP decides the next token, and the head has a copy of it. The other layers only add
noise, whose strength sets the acceptance. The tokens are spread over the whole vocabulary, which
is the worst case for the shortlist. In `dense-common` they are all within it, which is the best.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mtp_jax.checkpoint.layout import layout
from mtp_jax.config import ModelConfig, parse_config
from mtp_jax.model.network import weight_shapes
from mtp_jax.tools.bench.engine_timer import COMMON_TOKENS
from testkit import PUBLISHED
from testkit.gguf_models import rewrite
from testkit.llama_cpp import convert

SHAPES = {"dense": "Qwen3.5-0.8B", "dense-common": "Qwen3.5-0.8B", "moe": "Qwen3.6-35B-A3B"}
MOE_LAYERS = 8
# Quantising takes long, so only this many experts are made, and the file has copies of them.
DISTINCT_EXPERTS = 16
EMBEDDING = 0.02  # Small beside the first MLP's output, or a token would predict itself.
NOISE = 0.017
_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")


def write_gguf(source: Path, programs: Path, file: Path, shape: str, recipe: str) -> None:
    """`source` is llama.cpp's source tree, and `recipe` is one of its own, such as Q4_K_M."""
    published = json.loads((PUBLISHED / SHAPES[shape] / "config.json").read_text())
    text = published["text_config"]
    experts = text.get("num_experts")
    if experts:
        text["layer_types"] = text["layer_types"][:MOE_LAYERS]
        text |= {"num_hidden_layers": MOE_LAYERS, "num_experts": DISTINCT_EXPERTS}
    work = file.with_suffix(".work")
    write_checkpoint(work, published, common=shape.endswith("common"))
    made = work / "bf16.gguf"
    convert(source, work, made, "qwen35")
    if recipe != "BF16":
        subprocess.run([programs / "llama-quantize", made, work / "small.gguf", recipe], check=True)
        made = work / "small.gguf"
    if experts:
        _with_more_experts(made, file, experts)
    else:
        made.rename(file)
    shutil.rmtree(work)


def _weights(config: ModelConfig) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    deciding = "layers.0.mlp." if isinstance(config.mlps[0], int) else "layers.0.mlp.shared_expert"
    made = {}
    for path, shape in weight_shapes(config).items():
        spread = (
            EMBEDDING if path in ("embed_tokens.weight", "lm_head.weight") else shape[-1] ** -0.5
        )
        if path.endswith(_OUTPUTS) and not path.startswith(deciding):
            spread *= 0 if path.startswith(("layers.0.", "mtp.")) else NOISE
        if len(shape) == 1:  # Every norm has a gain of 1.
            values = np.full(shape, path.endswith("linear_attn.norm.weight"))
        else:
            values = rng.standard_normal(shape, np.float32) * spread
        made[path] = values.astype(jnp.bfloat16)
    made |= {f"mtp.{path}": x for path, x in made.items() if path.startswith(deciding)}
    made["mtp.fc.weight"] = (EMBEDDING * np.eye(*made["mtp.fc.weight"].shape)).astype(jnp.bfloat16)
    return made


def write_checkpoint(folder: Path, published: dict[str, Any], *, common: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(published))
    config = parse_config(published)
    pieces = layout(config, ["model.language_model."])
    weights = _weights(config)
    if common:
        weights["embed_tokens.weight"][COMMON_TOKENS:] /= 2
    tensors = {
        piece.tensor: values[piece.index]
        for path, values in weights.items()
        for piece in pieces[path]
    }
    save_file(tensors, folder / "model.safetensors")
    # Every token is ASCII, because llama.cpp's server fails on text that is not UTF-8.
    tokens = ["t", "0", "Ċ", "<|endoftext|>"]
    tokens += [f"t{index}" for index in range(config.vocab_size - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("t", "0")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def _with_more_experts(source: Path, target: Path, experts: int) -> None:
    """The routers are drawn anew, so that every expert is chosen as often."""
    rng = np.random.default_rng(0)
    tensors = {}
    for tensor in gguf.GGUFReader(source).tensors:
        data = tensor.data
        if tensor.name.endswith("_exps.weight"):
            copies = np.tile(data, (experts // len(data), 1, 1))
            tensors[tensor.name] = copies, tensor.tensor_type.name
        elif tensor.name.endswith("ffn_gate_inp.weight"):
            router = rng.standard_normal((experts, data.shape[1]), np.float32) * data.std()
            tensors[tensor.name] = router.astype(jnp.bfloat16).astype(np.float32), "F32"
    rewrite(source, target, {"qwen35moe.expert_count": np.uint32(experts)}, tensors)
