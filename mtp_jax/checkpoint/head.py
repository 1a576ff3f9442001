"""Reading a checkpoint's MTP head for training, and writing a copy with a new head in it."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.convert import copy_other_files, write_shards
from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.formats import expected_formats
from mtp_jax.checkpoint.layout import layout
from mtp_jax.checkpoint.load import read_weight
from mtp_jax.checkpoint.save import as_tensors
from mtp_jax.checkpoint.tensors import Tensor, array_tensor
from mtp_jax.checkpoint.validate import formats_of
from mtp_jax.config import QUANTIZATION_KEYS, ModelConfig
from mtp_jax.model.network import Weights, weight_shapes
from mtp_jax.quant.base import QuantizedFormat
from mtp_jax.quant.declarations import MODELOPT_SETTINGS, exempt
from mtp_jax.quant.dense import BFLOAT16
from mtp_jax.quant.registry import is_stored, stored_format
from mtp_jax.utils.atomic import new_folder

_NEW_SHARD = "mtp.safetensors"
# The matrices of a new head that stay in bfloat16 in a quantised checkpoint.
_UNQUANTIZED = ("mtp.fc", "mtp.layers.0.mlp.gate", "mtp.layers.0.mlp.shared_expert_gate")


def read_head(contents: Contents, config: ModelConfig) -> Weights:
    """The MTP head's weights, dequantised to float32, in host memory."""
    tensors = contents.tensors
    shapes = weight_shapes(config)
    pieces = {path: x for path, x in layout(config, tensors).items() if path.startswith("mtp.")}
    weights = {}
    for path, weight_format in formats_of(pieces, tensors, config, "float32").items():
        arrays = read_weight(weight_format, shapes[path], pieces[path], tensors)
        weights[path] = weight_format.decode(arrays)
    return weights


def export_head(contents: Contents, config: ModelConfig, head: Weights, target: Path) -> None:
    """Write a copy of the checkpoint to `target`, with `head` as its MTP head.

    Each tensor keeps the name, format and shard file of the one that it replaces. If there was no
    head, its matrices are quantised as the config says, and its other tensors are bfloat16.
    A GGUF file is copied as it is, and the head gets a file of its own.
    """
    if contents.gguf:
        from mtp_jax.checkpoint.gguf.writer import write_head

        with new_folder(target) as folder:
            copy_other_files(contents, folder)
            write_head(contents.gguf, config, head, folder)
        return
    old = contents.tensors
    pieces = layout(config, old)
    expected = expected_formats(config, "bfloat16")
    paths = {piece.tensor: path for path in head for piece in pieces[path]}
    arrays: dict[str, np.ndarray] = {}
    for name, values in as_tensors(pieces, head).items():
        if is_stored(name, old):
            weight_format = stored_format(name, values.shape[-1], old)
        elif isinstance(expected[paths[name]], QuantizedFormat):
            weight_format = expected[paths[name]]
        else:
            weight_format = BFLOAT16
        arrays |= weight_format.encode(name, values, old)
    new = {name: array_tensor(name, array) for name, array in arrays.items()}
    with new_folder(target) as folder:
        copy_other_files(contents, folder)
        write_shards(_with_tensors(contents, new), folder)
        if new.keys() - old.keys():
            _declare_head(folder / "config.json", config)


def _with_tensors(contents: Contents, new: dict[str, Tensor]) -> Contents:
    """The contents with some tensors replaced or added.

    Added tensors get a shard file of their own. Without an index, loaders would overlook that file,
    so they join the last existing one instead.
    """
    added = sorted(new.keys() - contents.tensors.keys())
    index = contents.index
    shard = max(contents.shards.values()) if index is None else _NEW_SHARD
    if added and index is not None:
        listed = json.loads(index)
        listed["weight_map"] |= dict.fromkeys(added, shard)
        metadata = listed.get("metadata")
        if isinstance(metadata, dict) and isinstance(metadata.get("total_size"), int | float):
            metadata["total_size"] += sum(new[name].nbytes for name in added)
        index = json.dumps(listed, indent=2) + "\n"
    return replace(
        contents,
        tensors={**contents.tensors, **new},
        shards={**contents.shards, **dict.fromkeys(added, shard)},
        shard_metadata={shard: {"format": "pt"}} | contents.shard_metadata,
        index=index,
    )


def _declare_head(file: Path, config: ModelConfig) -> None:
    """Record a new head in `config.json`.

    vLLM builds the head that the config describes, and assumes that every matrix in it is quantised
    unless the config exempts it.
    """
    before = read_json(file)
    published = deepcopy(before)
    text = published.get("text_config") or published
    if config.model_type != "qwen3_next":
        text["mtp_num_hidden_layers"] = 1
    places = (level.get(key) for key in QUANTIZATION_KEYS for level in (text, published))
    if settings := next(filter(None, places), None):
        exempt(settings, _UNQUANTIZED)
    if published != before:
        file.write_text(json.dumps(published, indent=2) + "\n")
    if beside := read_json(file.with_name(MODELOPT_SETTINGS), optional=True):
        exempt(beside, _UNQUANTIZED)
        file.with_name(MODELOPT_SETTINGS).write_text(json.dumps(beside, indent=2) + "\n")
