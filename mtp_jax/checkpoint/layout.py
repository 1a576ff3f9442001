"""Which published tensor holds which part of which weight. Loading and saving both follow it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from types import EllipsisType

import numpy as np

from mtp_jax.config import FP8_BLOCK, ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.model.network import weight_shapes

Shape = tuple[int, ...]
SCALES = "_scale_inv"
"""Ends the name of an FP8 tensor's scales. Despite the name, they multiply."""
VISION = ("model.visual.", "visual.")


@dataclass(frozen=True)
class Piece:
    """`weight[index] = tensor[rows]`, or the whole tensor when `rows` is None."""

    tensor: str
    tensor_shape: Shape
    index: tuple[int | slice, ...] | EllipsisType = ...
    rows: np.ndarray | None = None


def layout(config: ModelConfig, names: Collection[str] = ()) -> dict[str, list[Piece]]:
    """The pieces of each weight. `names` tell the prefix and, layer by layer, the experts' form."""
    nested = any(name.startswith("model.language_model.") for name in names)
    prefix = "model.language_model." if nested else "model."
    return {
        path: list(
            _pieces(
                path if path.startswith(("mtp.", "lm_head.")) else prefix + path,
                shape,
                config,
                names,
            )
        )
        for path, shape in weight_shapes(config).items()
    }


def _pieces(
    name: str, shape: Shape, config: ModelConfig, names: Collection[str]
) -> Iterator[Piece]:
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    if parent.endswith(".experts") and not (
        f"{parent}.gate_up_proj" in names or f"{parent}.down_proj" in names
    ):
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        height = shape[1] // len(parts)
        for expert in range(shape[0]):
            for at, part in enumerate(parts):
                index = expert, slice(at * height, (at + 1) * height)
                yield Piece(f"{parent}.{expert}.{part}.weight", (height, shape[2]), index)
    elif leaf.startswith("in_proj_") and config.model_type == "qwen3_next":
        yield _grouped(parent, leaf.removeprefix("in_proj_"), config)
    else:
        yield Piece(name, shape)


def _grouped(parent: str, letters: str, config: ModelConfig) -> Piece:
    """Qwen3-Next stores q, k, v and z in one tensor, and b and a in one, key head by key head."""
    group = config.value_heads // config.key_heads
    keys = config.key_dim
    values = group * config.value_dim
    stored, widths = (
        ("ba", [group] * 2) if letters in "ba" else ("qkvz", [keys, keys, values, values])
    )
    rows = np.arange(config.key_heads * sum(widths)).reshape(config.key_heads, -1)
    parts = dict(zip(stored, np.split(rows, np.cumsum(widths)[:-1], axis=1), strict=True))
    wanted = np.concatenate([parts[letter].ravel() for letter in letters])
    return Piece(f"{parent}.in_proj_{stored}.weight", (rows.size, config.hidden_size), rows=wanted)


def match(
    config: ModelConfig,
    found: Mapping[str, Shape],
    fp8: Collection[str] = (),
    *,
    with_head: bool = True,
) -> tuple[ModelConfig, dict[str, list[Piece]]]:
    """Check a checkpoint's tensors against its config, and settle what only they can tell.

    Exactly the tensors in `fp8` must have scales. An output matrix that is present is used even if
    the config ties it, as transformers does.
    """
    skipped = VISION if with_head else (*VISION, "mtp.")
    found = {name: shape for name, shape in found.items() if not name.startswith(skipped)}
    config = replace(
        config,
        has_head=any(name.startswith("mtp.") for name in found),
        tied_embeddings=config.tied_embeddings and "lm_head.weight" not in found,
    )
    pieces = layout(config, found)
    check_tensors(pieces, found, fp8)
    return config, pieces


def check_tensors(
    pieces: Mapping[str, list[Piece]], found: Mapping[str, Shape], fp8: Collection[str]
) -> None:
    expected = {piece.tensor: piece.tensor_shape for parts in pieces.values() for piece in parts}
    expected |= {
        name + SCALES: (*shape[:-2], *(-(-size // FP8_BLOCK) for size in shape[-2:]))
        for name, shape in expected.items()
        if name in fp8
    }
    faults = {
        "missing": [name for name in expected if name not in found],
        "unused": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {list(found[name])} where the config gives {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    if any(faults.values()):
        raise CheckpointError(
            "; ".join(f"{kind} tensors: {_some(names)}" for kind, names in faults.items() if names)
        )


def _some(names: list[str], shown: int = 5) -> str:
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
