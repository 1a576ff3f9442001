"""A GGUF model's tensors under a checkpoint's names, with the converter's changes undone.

Each weight is one tensor, whichever way the file merges or interleaves them. A tensor that is not
known keeps its name, so that the loader refuses it.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float32, Int

from mtp_jax.checkpoint.gguf.config import ROPE_FACTORS
from mtp_jax.checkpoint.gguf.reader import GgufModel, Stored
from mtp_jax.checkpoint.layout import interleaved_rows
from mtp_jax.checkpoint.tensors import Tensor
from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.quant.base import FLOAT_TENSORS
from mtp_jax.quant.ggml import TYPES, HeadOrder

OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
IN_THE_HEAD = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_COPIES_FOR_THE_HEAD = "nextn.embed_tokens.weight", "nextn.shared_head_head.weight"
_SLICE_BYTES = 4 << 20

Rows = Int[np.ndarray, " _rows"]
Change = Callable[[Float32[np.ndarray, "..."]], Float32[np.ndarray, "..."]]


def names_in_a_layer(config: ModelConfig) -> dict[str, str]:
    """Our name for each of llama.cpp's, where the two stand for the same weight."""
    second_norm = "ffn_norm" if config.plain_gains else "post_attention_norm"
    modules = _MODULES | {second_norm: "post_attention_layernorm"}
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in modules.items()} | {
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
        "ffn_down_exps.weight": "mlp.experts.down_proj",
    }


@dataclass(frozen=True)
class GgufTensor(Tensor):
    """Its dtype may be a block type, and it then gives each row as bytes."""

    stored: Stored
    upper: Stored | None = None  # The second half of each expert's rows, if they are stored apart.
    rows: Rows | None = None  # Where its rows are in `stored`, or its elements if it is a vector.
    columns: HeadOrder | None = None  # Floats are put in order here, and blocks by their format.
    change: Change | None = None

    def whole(self) -> np.ndarray:
        return np.concatenate([part for _, part in self.slices()])

    def slices(self) -> Iterator[tuple[int, np.ndarray]]:
        stored = self.stored
        if len(stored.shape) == 3:
            yield from ((expert, self._expert(expert)[None]) for expert in range(self.shape[0]))
        elif len(stored.shape) == 1 or self.rows is not None:
            values = self._typed(stored.read()).reshape(*stored.shape[:-1], -1)
            yield 0, self._finished(values if self.rows is None else values[self.rows])
        else:
            step = max(_SLICE_BYTES // stored.row_bytes, 1)
            for start in range(0, stored.rows, step):
                some = stored.read(start, min(step, stored.rows - start))
                yield start, self._finished(self._typed(some))

    def _expert(self, expert: int) -> np.ndarray:
        """If the halves differ in type, the rows of the narrower one are padded."""
        height = self.stored.shape[1]
        halves = [x.read(expert * height, height) for x in (self.stored, self.upper) if x]
        width = max(half.shape[1] for half in halves)
        return self._typed(
            np.vstack([np.pad(x, ((0, 0), (0, width - x.shape[1]))) for x in halves])
        )

    def _typed(self, rows: np.ndarray) -> np.ndarray:
        return rows.view(FLOAT_TENSORS.get(self.dtype, np.uint8))

    def _finished(self, values: np.ndarray) -> np.ndarray:
        if self.dtype not in FLOAT_TENSORS:
            return values.reshape(-1, values.shape[-1])
        values = values[:, self.columns.places()] if self.columns else values
        values = self.change(values.astype(np.float32)) if self.change else values
        return values.reshape(-1, *self.shape[1:])

    def with_rows(self, rows: Rows) -> "GgufTensor":
        kept = rows if self.rows is None else self.rows[rows]
        return replace(self, shape=(len(rows), *self.shape[1:]), rows=kept)


def checkpoint_tensors(model: GgufModel, config: ModelConfig) -> dict[str, GgufTensor]:
    widest = max(config.conv_channels, config.query_heads * config.head_dim)
    if widest > max(max(stored.shape) for stored in model.tensors.values()):
        raise CheckpointError(
            f"{model.files[0]}: no tensor is as wide as the heads of its metadata"
        )
    tensors = {}
    layers: dict[int, dict[str, GgufTensor]] = {}
    for name, stored in model.tensors.items():
        tensor = GgufTensor(stored.shape, stored.type, stored)
        found = re.fullmatch(r"blk\.(0|[1-9]\d{0,5})\.(.+)", name)
        if found and int(found[1]) <= config.num_layers:
            layers.setdefault(int(found[1]), {})[found[2]] = tensor
        elif name != ROPE_FACTORS:
            tensors[OUTSIDE_LAYERS.get(name, name)] = tensor
    names = names_in_a_layer(config)
    for layer, own in layers.items():
        is_head = layer == config.num_layers
        _separate(own, layer, config)
        for name, tensor in own.items():
            if is_head and name in IN_THE_HEAD:
                tensors[f"mtp.{IN_THE_HEAD[name]}"] = tensor
            elif name in names:
                prefix = "mtp.layers.0" if is_head else f"model.layers.{layer}"
                tensors[f"{prefix}.{names[name]}"] = tensor
            elif name not in _COPIES_FOR_THE_HEAD:
                tensors[f"blk.{layer}.{name}"] = tensor
    if "mtp.fc.weight" in tensors and "model.norm.weight" in tensors:
        tensors.setdefault("mtp.norm.weight", tensors["model.norm.weight"])
    return {name: _as_published(name, tensor, config) for name, tensor in tensors.items()}


def _separate(tensors: dict[str, GgufTensor], layer: int, config: ModelConfig) -> None:
    """Cut up a layer's merged projections, and join its experts' gate and up projections."""

    def cut(merged: str, **parts: Rows) -> None:
        tensor = tensors.get(f"{merged}.weight")
        fits = tensor and tensor.shape[:-1] == (sum(map(len, parts.values())),)
        if tensor and fits and not any(f"{part}.weight" in tensors for part in parts):
            del tensors[f"{merged}.weight"]
            tensors.update({f"{part}.weight": tensor.with_rows(x) for part, x in parts.items()})

    def runs(**counts: int) -> dict[str, Rows]:
        ends = np.cumsum(list(counts.values()))
        return dict(zip(counts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    heads = config.value_heads
    if layer == config.num_layers or config.full_attention[layer]:
        queries = config.query_heads * config.head_dim * (1 + config.output_gate)
        keys = config.kv_heads * config.head_dim
        cut("attn_qkv", **runs(attn_q=queries, attn_k=keys, attn_v=keys))
    elif config.model_type == "qwen3_next":
        qkv, z, b, a = (interleaved_rows(letters, config) for letters in ("qkv", "z", "b", "a"))
        cut("ssm_in", attn_qkv=qkv, attn_gate=z)
        cut("ssm_ba", ssm_beta=b, ssm_alpha=a)
    else:
        values = heads * config.value_dim
        cut("attn_qkv_gate", **runs(attn_qkv=config.conv_channels, attn_gate=values))
        cut("ssm_beta_alpha", **runs(ssm_beta=heads, ssm_alpha=heads))

    gate, up = (tensors.get(f"ffn_{part}_exps.weight") for part in ("gate", "up"))
    if gate and up and gate.shape == up.shape and len(gate.shape) == 3:
        if gate.dtype != up.dtype and not {gate.dtype, up.dtype} <= TYPES.keys():
            raise CheckpointError(
                f"in layer {layer} the experts' gate is {gate.dtype} and their up projection is "
                f"{up.dtype}, but the two may differ only if both are quantised"
            )
        del tensors["ffn_gate_exps.weight"], tensors["ffn_up_exps.weight"]
        experts, height, inputs = gate.shape
        label = "+".join(dict.fromkeys([gate.dtype, up.dtype]))
        both = GgufTensor((experts, 2 * height, inputs), label, gate.stored, up.stored)
        tensors["ffn_gate_up_exps.weight"] = both


def _as_published(name: str, tensor: GgufTensor, config: ModelConfig) -> GgufTensor:
    module = name.removesuffix(".weight").rpartition(".")[2]
    rows = stored_rows(module, config)
    if rows is not None and len(rows) == tensor.shape[0]:
        tensor = tensor.with_rows(rows)
    if module == "out_proj" and _reorders_heads(config):
        order = HeadOrder(config.key_heads, config.value_heads, config.value_dim)
        return replace(tensor, columns=order)
    if module == "conv1d":
        return replace(tensor, shape=(tensor.shape[0], 1, *tensor.shape[1:]))
    if module == "shared_expert_gate":
        return replace(tensor, shape=(1, math.prod(tensor.shape)))
    if module == "A_log":
        return replace(tensor, change=_log_of_negated)
    if adds_one(name) and not config.plain_gains:
        return replace(tensor, change=lambda gain: gain - 1)
    return tensor


def adds_one(name: str) -> bool:
    """Whether a weight of the model is 1 less than the gain that llama.cpp stores for it."""
    return "norm" in name and not name.endswith("linear_attn.norm.weight")


def stored_rows(module: str, config: ModelConfig) -> Rows | None:
    """Where llama.cpp keeps each row of a module's weight, if it moves them."""
    if config.model_type == "llama" and module in ("q_proj", "k_proj"):
        # It rotates neighbouring dimensions together, and not those half a head apart.
        heads = config.query_heads if module == "q_proj" else config.kv_heads
        return np.arange(heads * config.head_dim).reshape(heads, -1, 2).swapaxes(1, 2).ravel()
    if not _reorders_heads(config):
        return None
    if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
        return HeadOrder(config.key_heads, config.value_heads, 1).places()
    values = HeadOrder(config.key_heads, config.value_heads, config.value_dim).places()
    if module in ("in_proj_qkv", "conv1d"):
        keys = config.conv_channels - len(values)
        return np.concatenate([np.arange(keys), keys + values])
    return values if module == "in_proj_z" else None


def _reorders_heads(config: ModelConfig) -> bool:
    return config.model_type != "qwen3_next" and config.key_heads != config.value_heads


def _log_of_negated(rates: Float32[np.ndarray, " heads"]) -> Float32[np.ndarray, " heads"]:
    if not (rates < 0).all():
        raise CheckpointError("a tensor ssm_a has a value that is not negative")
    return np.log(-rates.astype(float)).astype(np.float32)
