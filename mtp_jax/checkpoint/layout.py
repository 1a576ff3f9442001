"""Which published tensor holds which part of which weight. Loading and saving both follow it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import EllipsisType

import numpy as np
from jaxtyping import Int

from mtp_jax.config import ModelConfig
from mtp_jax.model.network import weight_shapes
from mtp_jax.quant.base import Shape
from mtp_jax.quant.registry import scales_activations


def is_loaded(tensor: str) -> bool:
    """False for the vision tower, the scales of activations, and RoPE's table in an old Llama."""
    is_vision = "visual" in tensor.split(".")[:3]
    return not (is_vision or scales_activations(tensor) or tensor.endswith("rotary_emb.inv_freq"))


@dataclass(frozen=True)
class Piece:
    """A part of a weight: `weight[index] = tensor[rows]`, or the whole tensor if `rows` is None.

    The name and the shape are those of an unquantised checkpoint. A quantised format derives the
    names and shapes of its own tensors from them.
    """

    tensor: str
    tensor_shape: Shape
    index: tuple[int | slice, ...] | EllipsisType = ...
    rows: np.ndarray | None = None
    # The model's norms scale by 1 + weight, so the weight is 1 less than a tensor that is a gain.
    # In float32 that keeps every bit of a bfloat16 gain from 2^-16 up, and any other within 2^-24.
    is_gain: bool = False


def layout(
    config: ModelConfig, names: Collection[str] = (), *, fused_experts: bool = False
) -> dict[str, list[Piece]]:
    """The pieces of each weight, by its path.

    The `names` of a checkpoint's tensors show which prefix it uses, and whether each layer's
    experts are stored in one tensor or one by one. `fused_experts` overrules the second.
    """
    nested = any(name.startswith("model.language_model.") for name in names)
    prefix = "model.language_model." if nested else "model."
    pieces = {}
    for path, shape in weight_shapes(config).items():
        name = path if path.startswith(("mtp.", "lm_head.")) else prefix + path
        pieces[path] = list(
            _pieces(name, shape, config, [name] if fused_experts and ".experts." in name else names)
        )
    return pieces


def _pieces(
    name: str, shape: Shape, config: ModelConfig, names: Collection[str]
) -> Iterator[Piece]:
    parent, _, module = name.removesuffix(".weight").rpartition(".")
    fused = f"{parent}.gate_up_proj" in names or f"{parent}.down_proj" in names
    if parent.endswith(".experts") and not fused:
        yield from _separate_experts(parent, module, shape)
    elif module.startswith("in_proj_") and config.model_type == "qwen3_next" and name not in names:
        yield _interleaved(parent, module.removeprefix("in_proj_"), config)
    else:
        yield Piece(name, shape, is_gain=config.plain_gains and "norm" in module)


def _separate_experts(parent: str, module: str, shape: Shape) -> Iterator[Piece]:
    experts, rows, columns = shape
    projections = ("gate_proj", "up_proj") if module == "gate_up_proj" else (module,)
    height = rows // len(projections)
    for expert in range(experts):
        for position, projection in enumerate(projections):
            index = (expert, slice(position * height, (position + 1) * height))
            yield Piece(f"{parent}.{expert}.{projection}.weight", (height, columns), index)


def _interleaved(parent: str, letters: str, config: ModelConfig) -> Piece:
    stored, widths = _interleaved_widths(letters, config)
    shape = config.key_heads * sum(widths), config.hidden_size
    return Piece(f"{parent}.in_proj_{stored}.weight", shape, rows=interleaved_rows(letters, config))


def interleaved_rows(letters: str, config: ModelConfig) -> Int[np.ndarray, " rows"]:
    """The rows of the DeltaNet inputs that `letters` name: `qkv`, `z`, `b` or `a`.

    Qwen3-Next stores q, k, v and z in one tensor and b and a in another, interleaved by key head.
    """
    stored, widths = _interleaved_widths(letters, config)
    rows = np.arange(config.key_heads * sum(widths)).reshape(config.key_heads, -1)
    parts = np.split(rows, np.cumsum(widths)[:-1], axis=1)
    return np.concatenate([parts[stored.index(letter)].ravel() for letter in letters])


def _interleaved_widths(letters: str, config: ModelConfig) -> tuple[str, list[int]]:
    """The letters of the tensor that holds these, and the rows that a key head has of each."""
    group = config.value_heads // config.key_heads
    if letters in ("b", "a"):
        return "ba", [group, group]
    values = group * config.value_dim
    return "qkvz", [config.key_dim, config.key_dim, values, values]
