"""Writing an MTP head to a GGUF file of its own, as llama.cpp's converter does with `--mtp`."""

from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from jaxtyping import Float32

from mtp_jax.checkpoint.gguf.names import own_head_file
from mtp_jax.checkpoint.gguf.reader import read_model
from mtp_jax.checkpoint.gguf.tensors import (
    IN_THE_HEAD,
    OUTSIDE_LAYERS,
    adds_one,
    names_in_a_layer,
    stored_rows,
)
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights
from mtp_jax.model.sharding import module_of
from mtp_jax.quant import dequantize
from mtp_jax.quant.ggml import TYPES, GgmlFormat

_QUANTISED = GgmlFormat("Q8_0")


def write_head(source: Path, config: ModelConfig, head: Weights, folder: Path) -> None:
    """Write the head for the model `source` into `folder`, with its matrices in Q8_0."""
    model = read_model(source)
    architecture = model.metadata["general.architecture"]
    writer = gguf.GGUFWriter(own_head_file(folder / source.name), architecture)
    writer.add_block_count(config.num_layers + 1)
    writer.add_nextn_predict_layers(1)
    if config.is_recurrent:
        recurrent = [not full for full in (*config.full_attention, True)]
        writer.add_array(f"{architecture}.attention.recurrent_layers", recurrent)
    for key, value in model.metadata.items():
        kind, *element = model.value_types[key]
        is_layout = key.startswith("split.") or key == "general.alignment"
        is_empty_list = kind == ValueType.ARRAY and not value  # The package cannot write one.
        if not (is_layout or is_empty_list or key in writer.kv_data[0]):
            writer.add_key_value(key, value, kind, *element)
    for name in sorted(OUTSIDE_LAYERS.keys() & model.tensors.keys()):
        stored = model.tensors[name]
        rows = stored.read().reshape(*stored.shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=TensorType[stored.type])
    for name, values in _head_tensors(config, head):
        is_router = name.endswith("ffn_gate_inp.weight")
        if values.ndim == 1 or is_router or values.shape[-1] % TYPES[_QUANTISED.type].inputs:
            writer.add_tensor(name, values)
        else:
            blocks = _QUANTISED.encode(name, values, {})[name]
            writer.add_tensor(name, blocks, raw_dtype=TensorType[_QUANTISED.type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _head_tensors(
    config: ModelConfig, head: Weights
) -> Iterator[tuple[str, Float32[np.ndarray, "..."]]]:
    names = {f"mtp.{ours}": theirs for theirs, ours in IN_THE_HEAD.items()}
    names |= {f"mtp.layers.0.{ours}": theirs for theirs, ours in names_in_a_layer(config).items()}
    for path, weight in head.items():
        values = np.asarray(dequantize(weight), np.float32)
        name = f"blk.{config.num_layers}.{names[path]}"
        if (rows := stored_rows(module_of(path), config)) is not None:
            values = values[np.argsort(rows)]
        if module_of(path) == "gate_up_proj":
            for part, half in zip(("gate", "up"), np.split(values, 2, 1), strict=True):
                yield name.replace("gate_up", part), np.ascontiguousarray(half)
        elif module_of(path) == "shared_expert_gate":
            yield name, values[0]
        else:
            yield name, values + 1 if adds_one(path) else values
