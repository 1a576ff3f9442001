"""Taking a checkpoint's MTP head out for training, and writing a copy with another head in it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float32

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.convert import copy_other_files, write_shards
from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.formats import FP8, expected_formats
from mtp_jax.checkpoint.layout import SCALES, layout
from mtp_jax.checkpoint.save import as_tensors
from mtp_jax.checkpoint.tensors import DTYPES, FP8_TENSOR, Tensor, array_tensor
from mtp_jax.config import FP8_BLOCK, ModelConfig
from mtp_jax.model.network import Weights, weight_shapes
from mtp_jax.utils.atomic import new_folder

_NEW_SHARD = "mtp.safetensors"
_FP8_MOST = 448.0
_UNQUANTISED = ("mtp.fc", "mtp.layers.0.mlp.gate", "mtp.layers.0.mlp.shared_expert_gate")


def read_head(contents: Contents, config: ModelConfig) -> Weights:
    """In float32, in host memory."""
    weights = {}
    shapes = weight_shapes(config)
    for path, pieces in layout(config, contents.tensors).items():
        if path.startswith("mtp."):
            weights[path] = np.empty(shapes[path], np.float32)
            for piece in pieces:
                values = contents.tensors[piece.tensor].whole().astype(np.float32)
                if scales := contents.tensors.get(piece.tensor + SCALES):
                    values *= _spread(scales.whole(), values.shape)
                weights[path][piece.index] = values
    return weights


def export_head(contents: Contents, config: ModelConfig, head: Weights, target: Path) -> None:
    """The new tensors take the old ones' names, types and shards; or else the backbone's types."""
    old = contents.tensors
    new = {}
    pieces = layout(config, old)
    formats = expected_formats(config, "bfloat16")
    quantised = {x.tensor for path in head if formats[path] == FP8 for x in pieces[path]}
    usual_scales = next((x.dtype for name, x in old.items() if name.endswith(SCALES)), "F32")
    for name, values in as_tensors(pieces, head).items():
        kind = old[name].dtype if name in old else FP8_TENSOR if name in quantised else "BF16"
        if kind == FP8_TENSOR:
            scales = old[name + SCALES].dtype if name in old else usual_scales
            new[name], new[name + SCALES] = _quantised(values, DTYPES[scales])
        else:
            new[name] = values.astype(DTYPES[kind])
    added = new.keys() - old.keys()
    with new_folder(target) as folder:
        copy_other_files(contents, folder)
        write_shards(_with(contents, {x: array_tensor(x, y) for x, y in new.items()}), folder)
        if added:
            _declare_head(folder / "config.json")


def _with(contents: Contents, new: dict[str, Tensor]) -> Contents:
    """Loaders pass over a shard that no index names, so without one the head joins the last."""
    added = sorted(new.keys() - contents.tensors.keys())
    index = contents.index
    shard = max(contents.shards.values()) if index is None else _NEW_SHARD
    if added and index is not None:
        listed = json.loads(index)
        listed["weight_map"] |= dict.fromkeys(added, shard)
        if isinstance((listed.get("metadata") or {}).get("total_size"), int | float):
            listed["metadata"]["total_size"] += sum(new[name].nbytes for name in added)
        index = json.dumps(listed, indent=2) + "\n"
    return replace(
        contents,
        tensors={**contents.tensors, **new},
        shards={**contents.shards, **dict.fromkeys(added, shard)},
        shard_metadata={shard: {"format": "pt"}} | contents.shard_metadata,
        index=index,
    )


def _declare_head(file: Path) -> None:
    """vLLM builds a head by the config, and takes a matrix for FP8 unless that exempts it."""
    config = read_json(file)
    before = read_json(file)
    text = config.get("text_config") or config
    if config["model_type"] != "qwen3_next":
        text["mtp_num_hidden_layers"] = 1
    if settings := text.get("quantization_config") or config.get("quantization_config"):
        exempt = settings["modules_to_not_convert"] = settings.get("modules_to_not_convert") or []
        exempt += [name for name in _UNQUANTISED if name not in exempt]
    if config != before:
        file.write_text(json.dumps(config, indent=2) + "\n")


def _quantised(values: Float32[np.ndarray, "*E m n"], dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    largest = np.abs(values)
    for axis in (-1, -2):
        largest = np.maximum.reduceat(largest, range(0, values.shape[axis], FP8_BLOCK), axis)
    scales = np.where(largest > 1e-30, largest / _FP8_MOST, 1).astype(dtype)
    scaled = (values / _spread(scales, values.shape)).clip(-_FP8_MOST, _FP8_MOST)
    return scaled.astype(jnp.float8_e4m3fn), scales


def _spread(scales: np.ndarray, shape: tuple[int, ...]) -> Float32[np.ndarray, "*E m n"]:
    each = scales.astype(np.float32).repeat(FP8_BLOCK, -2).repeat(FP8_BLOCK, -1)
    return each[..., : shape[-2], : shape[-1]]
