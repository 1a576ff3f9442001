"""New values for the weights of a running engine, which must keep their shapes and types."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.formats import Formats
from mtp_jax.checkpoint.layout import VISION, layout
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.tensors import Tensor, array_tensor
from mtp_jax.config import ModelConfig
from mtp_jax.errors import CheckpointError, InputError

NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
_OUTPUT = "lm_head.weight"


def checked_update(
    new: NewWeights,
    config: ModelConfig,
    formats: Formats,
    dtype: str,
    overrides: Mapping[str, Any] | None,
) -> Checkpoint:
    """Its `pieces` are those of the weights that `new` replaces."""
    whole = isinstance(new, str | os.PathLike)
    tensors = _in_folder(new, config, overrides) if whole else _in_arrays(new)
    tensors = {name: x for name, x in tensors.items() if not name.startswith(VISION)}
    has_head = any(name.startswith("mtp.") for name in tensors)
    if has_head and not config.has_head:
        warnings.warn("the engine has no MTP head, so the new one is left out", stacklevel=3)
        tensors = {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
    if whole and config.has_head and not has_head:
        warnings.warn(f"{new} has no MTP head, so the old one goes on drafting", stacklevel=3)
    if config.tied_embeddings and _OUTPUT in tensors:
        _check_tied(tensors.pop(_OUTPUT), tensors)

    paths = [
        path
        for path, pieces in layout(config, tensors).items()
        if any(piece.tensor in tensors for piece in pieces)
        or (whole and (has_head or not path.startswith("mtp.")))
    ]
    update = Checkpoint.of_some(tensors, config, dtype, paths)
    for path, kind in update.formats.items():
        if kind != formats[path]:
            raise CheckpointError(
                f"{update.pieces[path][0].tensor} would be held as {kind}, but the engine was "
                f"compiled for {formats[path]}; convert it, or make a new LLM"
            )
    return replace(update, formats=formats)


def _in_folder(
    model: Any, config: ModelConfig, overrides: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    folder = find_folder(model)
    theirs = read_config(folder, overrides)
    for name in (x.name for x in fields(config)):
        told_by_tensors = name in ("has_head", "tied_embeddings", "unquantised")
        if not told_by_tensors and getattr(theirs, name) != getattr(config, name):
            raise CheckpointError(
                f"{folder} is of another model: its {name} is {getattr(theirs, name)!s:.80}, "
                f"not {getattr(config, name)!s:.80}"
            )
    return list_tensors(folder)


def _in_arrays(arrays: Any) -> dict[str, Tensor]:
    try:
        named = dict(arrays)
    except (TypeError, ValueError):
        named = {}
    if not named or not all(isinstance(name, str) for name in named):
        raise InputError(f"give a folder, or arrays by their tensors' names; not {arrays!r:.60}")
    return {name: array_tensor(name, array) for name, array in named.items()}


def _check_tied(output: Tensor, tensors: Mapping[str, Tensor]) -> None:
    """Trainers list a tied matrix under both of its names."""
    table = next((x for name, x in tensors.items() if name.endswith("embed_tokens.weight")), None)
    if not (
        table
        and (table.shape, table.dtype) == (output.shape, output.dtype)
        and np.array_equal(table.whole(), output.whole())
    ):
        raise CheckpointError(f"the engine's embedding is tied, so {_OUTPUT} must come equal to it")
