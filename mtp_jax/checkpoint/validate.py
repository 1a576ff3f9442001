"""Checking a checkpoint's tensor names, shapes and dtypes against its config. No data is read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mtp_jax.checkpoint.formats import Formats, dense_format, expected_formats
from mtp_jax.checkpoint.layout import Piece, is_loaded, layout
from mtp_jax.config import MAX_EXPERTS, Mixture, ModelConfig
from mtp_jax.errors import CheckpointError
from mtp_jax.model.network import weight_shapes
from mtp_jax.quant.base import QuantizedFormat, Shape, Tensors, TensorSpec, WeightFormat
from mtp_jax.quant.dense import BFLOAT16
from mtp_jax.quant.grouped import GroupedFormat
from mtp_jax.quant.integers import Gptq
from mtp_jax.quant.registry import is_stored, stored_format

_NAMES_SHOWN = 5
_HEAD_ROUTER = "mtp.layers.0.mlp.gate.weight"


def match(
    config: ModelConfig, tensors: Tensors, *, with_head: bool = True
) -> tuple[ModelConfig, dict[str, list[Piece]]]:
    """Check a whole checkpoint, and return its layout and the config as its tensors complete it.

    Only the tensors show whether there is an MTP head. An output matrix that is present is used
    even if the config ties it to the embedding, as transformers does.
    """
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if is_loaded(name) and (with_head or not name.startswith("mtp."))
    }
    config = replace(
        config,
        has_head=any(name.startswith("mtp.") for name in tensors),
        head_experts=_head_experts(config, tensors),
        tied_embeddings=config.tied_embeddings and not is_stored("lm_head.weight", tensors),
    )
    pieces = layout(config, tensors)
    check_tensors(pieces, tensors)
    return config, pieces


def _head_experts(config: ModelConfig, tensors: Tensors) -> int | None:
    """The rows of the head's router, if they are not what the config says."""
    last = config.mlps[-1]
    router = tensors.get(_HEAD_ROUTER) or tensors.get(f"{_HEAD_ROUTER}_packed")
    if not (isinstance(last, Mixture) and router and len(router.shape) == 2):
        return None
    rows = router.shape[0]
    return rows if rows != last.experts and last.experts_per_token <= rows <= MAX_EXPERTS else None


def check_tensors(pieces: Mapping[str, list[Piece]], tensors: Tensors) -> None:
    """Require that `tensors` are exactly the ones that `pieces` need, in their own formats."""
    expected: dict[str, TensorSpec] = {}
    for parts in pieces.values():
        for piece in parts:
            weight_format = _stored_format(piece, tensors)
            if isinstance(weight_format, GroupedFormat) and len(piece.tensor_shape) != 2:
                raise CheckpointError(
                    f"{piece.tensor} is {weight_format.label}, but not a single matrix"
                )
            expected |= weight_format.tensor_specs(piece.tensor, piece.tensor_shape)
    faults = {
        "missing": [name for name in expected if name not in tensors],
        "unused": [name for name in tensors if name not in expected],
        "misshapen": [
            f"{name} is {list(tensors[name].shape)} where the config gives {list(spec.shape)}"
            for name, spec in expected.items()
            if name in tensors and not spec.fits(tensors[name].shape)
        ],
    }
    messages = [f"{kind} tensors: {_first_few(names)}" for kind, names in faults.items() if names]
    if messages:
        raise CheckpointError("; ".join(messages))
    for name, spec in expected.items():
        if tensors[name].dtype not in spec.dtypes:
            allowed = " or ".join(spec.dtypes)
            raise CheckpointError(f"tensor {name} is {tensors[name].dtype}, not {allowed}")


def formats_of(
    pieces: Mapping[str, list[Piece]], tensors: Tensors, config: ModelConfig, dtype: str
) -> Formats:
    """The format in which the devices will hold each weight of `pieces`."""
    shapes = weight_shapes(config)
    declared = expected_formats(config, dtype)
    formats = {}
    for path, parts in pieces.items():
        stored = {piece.tensor: _stored_format(piece, tensors) for piece in parts}
        found = _format_of(path, shapes[path], stored, dtype)
        if isinstance(found, Gptq) and isinstance(expected := declared[path], Gptq):
            found = replace(found, declared_symmetric=expected.declared_symmetric)
        formats[path] = found
    return formats


def _stored_format(piece: Piece, tensors: Tensors) -> WeightFormat:
    return stored_format(piece.tensor, piece.tensor_shape[-1], tensors)


def _format_of(
    path: str, shape: Shape, stored: Mapping[str, WeightFormat], dtype: str
) -> WeightFormat:
    """A quantised weight keeps its format, and so does a bfloat16 matrix. Others take `dtype`."""
    for name, weight_format in stored.items():
        if not isinstance(weight_format, QuantizedFormat):
            continue
        finding = f"tensor {name} is {weight_format.label}"
        if len(shape) == 1 or path.endswith("conv1d.weight"):
            raise CheckpointError(f"{finding}, but only a matrix may be quantised")
        for other, other_format in stored.items():
            if other_format != weight_format:
                raise CheckpointError(f"{finding}, but {other} beside it is not in the same format")
        return weight_format
    all_bfloat16 = all(weight_format == BFLOAT16 for weight_format in stored.values())
    return dense_format(shape, "bfloat16" if all_bfloat16 else dtype)


def _first_few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    hidden = len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
