"""A policy's files: LoRA adapters as PEFT saves them, and whole checkpoints."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax import Array

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.convert import check_target, convert, write_safetensors
from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.layout import Piece, layout
from mtp_jax.checkpoint.shards import listed_in
from mtp_jax.checkpoint.tensors import ComputedTensor
from mtp_jax.errors import CheckpointError, InputError, require_int, require_real
from mtp_jax.policy.parameters import NewTensors, Parameters
from mtp_jax.quant.base import FLOAT_TENSORS
from mtp_jax.utils.atomic import new_folder

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model.model."  # That of the layers of an `AutoModelForCausalLM` in PEFT.
# With any of these, an adapter is more than two factors of one rank and one scale.
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "lora_bias"),
    *("layer_replication", "alora_invocation_tokens"),
)


def save_adapter(
    folder: Path, parameters: Parameters, params: Mapping[str, Any], base: str
) -> None:
    factors = {name: np.asarray(x) for name, x in params.items() if ".lora_" in name}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": parameters.lora_rank,
        "lora_alpha": parameters.lora_scale * (parameters.lora_rank or 0),
        "target_modules": sorted({name.split(".")[-3] for name in factors}),
    }
    with new_folder(folder) as new:
        (new / _CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        named = {_PREFIX + _from_the_layers_on(name): factor for name, factor in factors.items()}
        write_safetensors(named, new / _TENSORS, {"format": "pt"})


def read_adapter(folder: Path, parameters: Parameters) -> dict[str, np.ndarray]:
    """The factors that the folder has, scaled and padded to suit the policy's rank and alpha."""
    settings = read_json(folder / _CONFIG)
    if settings.get("peft_type") != "LORA":
        raise CheckpointError(f"{folder}: peft_type is {settings.get('peft_type')!r:.40}, not LORA")
    if unsupported := next(filter(settings.get, _UNSUPPORTED), None):
        raise CheckpointError(f"{folder}: {unsupported} is not supported")
    rank = require_int(f"{folder}: r", settings.get("r"), 1)
    if rank > (parameters.lora_rank or 0):
        raise CheckpointError(f"{folder} has the rank {rank}, so it needs lora_rank={rank}")
    alpha = require_real(f"{folder}: lora_alpha", settings.get("lora_alpha"), 0)
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    ours = {_from_the_layers_on(name): name for name in parameters.param_shapes if ".lora_" in name}
    factors = {}
    for theirs, tensor in listed_in(folder / _TENSORS):
        name = ours.get(_from_the_layers_on(theirs))
        if name is None:
            raise CheckpointError(f"{folder} has {theirs:.120}, for which there is no adapter here")
        if name in factors:
            raise CheckpointError(f"{folder} has {theirs:.120} twice, under different prefixes")
        rows, columns = parameters.param_shapes[name]
        is_b = ".lora_B." in name
        shape = (rows, rank) if is_b else (rank, columns)
        if tensor.shape != shape or tensor.dtype not in FLOAT_TENSORS:
            raise CheckpointError(f"{folder}: {theirs} must be floats of shape {list(shape)}")
        factors[name] = tensor.whole().astype(np.float32)
        if is_b:
            factors[name] *= np.float32(scale / parameters.lora_scale)
    for name in factors:
        other = re.sub(r"\.lora_[AB]\.", ".lora_B." if ".lora_A." in name else ".lora_A.", name)
        if other not in factors:
            raise CheckpointError(f"{folder} lacks {other}")
    return factors


def _from_the_layers_on(name: str) -> str:
    """transformers has a class with the vision tower and one without, whose prefixes differ."""
    return re.sub(r"^(base_model\.|model\.|language_model\.)*", "", name)


def _part(new: NewTensors, name: str, piece: Piece) -> Array:
    """The checkpoint may hold the experts one by one."""
    return new[name][piece.index].reshape(piece.tensor_shape)


def save_checkpoint(folder: Path, source: Path, parameters: Parameters, new: NewTensors) -> None:
    """A copy of the checkpoint at `source` with the new tensors, each as the engine gets it."""
    contents = Contents.of(source)
    if contents.gguf:
        raise InputError("the model is a GGUF file, so convert it before you train it")
    check_target(source, folder)
    tensors = dict(contents.tensors)
    for path, pieces in layout(parameters.config, tensors).items():
        name = parameters.pieces[path][0].tensor
        for piece in pieces if name in new else ():
            dtype, compute = new.tensor(name).dtype, partial(_part, new, name, piece)
            tensors[piece.tensor] = ComputedTensor(piece.tensor_shape, dtype, compute)
    convert(replace(contents, tensors=tensors), folder, "safetensors")
