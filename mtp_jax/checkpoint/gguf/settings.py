"""What a GGUF model would have in a checkpoint's folder: its small files, and its tensors."""

import json
from pathlib import Path
from typing import Any

from mtp_jax.checkpoint.gguf import tokenizer
from mtp_jax.checkpoint.gguf.config import published_config
from mtp_jax.checkpoint.gguf.reader import read_model
from mtp_jax.checkpoint.gguf.tensors import GgufTensor, checkpoint_tensors
from mtp_jax.config import parse_config
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.quant.base import FLOAT_TENSORS

_FROM_METADATA = {
    "generation_config.json": tokenizer.generation_config,
    "tokenizer.json": tokenizer.tokenizer_json,
    "tokenizer_config.json": tokenizer.tokenizer_config,
}


def file_names(model: Path) -> list[str]:
    names = ["config.json", *_FROM_METADATA]
    has_tokenizer = tokenizer.has_tokenizer(read_model(model).metadata)
    return [name for name in names if has_tokenizer or not name.startswith("tokenizer")]


def file_text(model: Path, name: str) -> str:
    """The text of one of the `file_names`."""
    try:
        if name == "config.json":
            return json.dumps(_config_with_types(model), indent=2)
        return json.dumps(_FROM_METADATA[name](read_model(model).metadata))
    except CheckpointError:
        raise
    except InputError as error:
        raise CheckpointError(f"{model}: {error}") from None


def gguf_tensors(model: Path) -> dict[str, GgufTensor]:
    read = read_model(model)
    return checkpoint_tensors(read, parse_config(published_config(read)))


def _config_with_types(model: Path) -> dict[str, Any]:
    """It declares the type of each quantised weight, for what goes by the config alone."""
    config = published_config(read_model(model))
    types = {
        name.removeprefix("model."): tensor.dtype
        for name, tensor in gguf_tensors(model).items()
        if tensor.dtype not in FLOAT_TENSORS
    }
    return config | {"quantization_config": {"quant_method": "gguf", "types": types}}
