"""The trainer's float32 parameters, and the weights that they stand for.

The policy and the engine both get their weights from here, so they round them alike. An adapter is
merged into its matrix before that is rounded.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Shaped

from mtp_jax.checkpoint.layout import Piece
from mtp_jax.checkpoint.on_device import assembled, mesh_order, rounded
from mtp_jax.checkpoint.tensors import ComputedTensor, LazyArrays, spelled
from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Weights, weight_shapes
from mtp_jax.model.sharding import module_of
from mtp_jax.ops.dense import no_fma
from mtp_jax.policy.forward import Plan, in_loops, places_in_loops, plan_of, stacked
from mtp_jax.quant.storage import float_dtype, stored_dtype, unpack
from mtp_jax.quant.trainable import LowRank, Trainable

Params = dict[str, Any]
"""Float32 arrays by the names of their tensors."""


def adapter_names(tensor: str) -> tuple[str, str]:
    """The names of a tensor's two factors, as PEFT has them but for its prefix."""
    module = tensor.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


@dataclass(frozen=True, eq=False)
class Parameters:
    """Which weights are trained, and how. A weight that is neither whole nor adapted is frozen."""

    config: ModelConfig  # Of the whole model.
    dtype: str
    devices: int
    pieces: Mapping[str, list[Piece]]  # Each weight is one piece, since the experts are fused.
    lora_rank: int | None
    lora_scale: float
    trains_head: bool

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return weight_shapes(self.config)

    @cached_property
    def plan(self) -> Plan:
        return plan_of(list(zip(self.config.full_attention, self.config.mlps, strict=True)))

    @cached_property
    def whole(self) -> list[str]:
        """The paths of the weights of which every entry is a parameter."""
        trains = {True: self.trains_head, False: self.lora_rank is None}
        return [path for path in self.shapes if trains[path.startswith("mtp.")]]

    @cached_property
    def adapted(self) -> list[str]:
        """With LoRA, every projection of the target model but those of the routed experts."""
        layers = [path for path in self.shapes if path.startswith("layers.") and self.lora_rank]
        return [path for path in layers if "proj" in module_of(path) and ".experts." not in path]

    @property
    def frozen(self) -> list[str]:
        """The target model's weights that are not parameters, with or without an adapter."""
        return [path for path in self.shapes if self.lora_rank and not path.startswith("mtp.")]

    def tensors_of(self, paths: list[str]) -> dict[str, list[str]]:
        """The weights that each of their tensors holds."""
        found: dict[str, list[str]] = {}
        for path in paths:
            found.setdefault(self.pieces[path][0].tensor, []).append(path)
        return found

    @cached_property
    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        pieces = self.pieces
        shapes = {pieces[path][0].tensor: pieces[path][0].tensor_shape for path in self.whole}
        for path in self.adapted:
            rows, inputs = pieces[path][0].tensor_shape
            a, b = adapter_names(pieces[path][0].tensor)
            shapes |= {a: (self.lora_rank or 0, inputs), b: (rows, self.lora_rank or 0)}
        return shapes

    def stored(self, path: str) -> np.dtype:
        """The dtype in which a weight is held once it has been trained."""
        return stored_dtype(jnp.dtype(self.dtype if len(self.shapes[path]) > 1 else "float32"))

    def for_loops(self, params: Params, frozen: Weights) -> Weights:
        """The target model's weights as `forward` takes them, for `prepared` to finish."""
        if self.lora_rank is None:
            weights = {path: self._whole(path, params) for path in self.whole}
            target = {path: x for path, x in weights.items() if not path.startswith("mtp.")}
            return in_loops(self.plan, target, stacked)
        adapters = {path: self._adapter(path, params) for path in self.adapted}
        adapters = in_loops(self.plan, adapters, stacked)
        return {
            path: Trainable(value, adapters.get(path)) if len(self.shapes[path]) > 1 else value
            for path, value in frozen.items()
        }

    def prepared(self, weight: Any) -> Any:
        if not (isinstance(weight, Trainable) and isinstance(weight.source, LowRank)):
            return weight
        adapter = lax.stop_gradient(weight.source)
        return weight.replace(value=merged(weight.value, adapter, self.dtype))

    def tensor(self, name: str, paths: list[str], params: Params, frozen: Weights) -> Array:
        """A tensor for the engine, in the dtype in which that will hold it."""
        if name in params:
            return _as_floats(params[name], self.stored(paths[0]))
        weights = {}
        for path in paths:
            weight = self._frozen_weight(path, frozen)
            if path in self.adapted:
                weight = merged(weight, self._adapter(path, params), self.dtype)
            weights[path] = weight
        return self.as_tensor(weights).astype(float_dtype(self.stored(paths[0])))

    def as_tensor(self, weights: Mapping[str, Shaped[Array, "..."]]) -> Array:
        """The tensor that holds these weights, which are given as the devices hold them."""
        parts = []
        for path, weight in weights.items():
            order = self._order(path)
            weight = weight if order is None else weight[np.unique(order, return_index=True)[1]]
            parts.append(unpack(weight))
        pieces = [self.pieces[path][0] for path in weights]
        if pieces[0].rows is None:
            return parts[0] + 1 if pieces[0].is_gain else parts[0]
        return jnp.concatenate(parts)[np.argsort(np.concatenate([one.rows for one in pieces]))]

    def natural(self, path: str, params: Params) -> Float32[Array, "..."]:
        """A whole weight, neither rounded nor arranged for a mesh."""
        return assembled(self.pieces[path], params, self.shapes[path])

    def _frozen_weight(self, path: str, frozen: Weights) -> Array:
        if not path.startswith("layers."):
            return frozen[path]
        _, layer, rest = path.split(".", 2)
        first, index = places_in_loops(self.plan)[int(layer)]
        return _entry(frozen[f"layers.{first}.{rest}"], index, len(self.shapes[path]))

    def _order(self, path: str) -> np.ndarray | None:
        return mesh_order(path, self.shapes[path], self.config, self.devices)

    def _whole(self, path: str, params: Params) -> Any:
        weight, order = self.natural(path, params), self._order(path)
        weight = weight if order is None else weight[order]
        if weight.ndim == 1:
            return weight
        return Trainable(rounded(lax.stop_gradient(weight), self.stored(path)), weight)

    def _adapter(self, path: str, params: Params) -> LowRank:
        (piece,) = self.pieces[path]
        a, b = (params[name] for name in adapter_names(piece.tensor))
        for rows in (piece.rows, self._order(path)):
            b = b if rows is None else b[rows]
        return LowRank(a, b * self.lora_scale)


@partial(jax.jit, static_argnums=2)
def merged(base: Shaped[Array, "m n"], adapter: LowRank, dtype: str) -> Shaped[Array, "m n"]:
    """The rank's terms are added in order, since a matmul's order would depend on the program."""
    a, b = lax.optimization_barrier(adapter)
    terms = (no_fma(b[:, index, None] * a[index]) for index in range(len(a)))
    total = unpack(base).astype(jnp.float32) + reduce(jnp.add, terms)
    return lax.optimization_barrier(rounded(total, stored_dtype(jnp.dtype(dtype))))


@partial(jax.jit, static_argnums=2)
def _entry(stack: Array, index: Any, axes: int) -> Array:
    return stack.reshape(-1, *stack.shape[-axes:])[index]


@partial(jax.jit, static_argnums=1)
def _as_floats(tensor: Array, stored: np.dtype) -> Array:
    return unpack(rounded(tensor, stored))


class NewTensors(LazyArrays):
    """The tensors that some parameters change."""

    def __init__(
        self, parameters: Parameters, params: Params, frozen: Weights, *, everything: bool = False
    ) -> None:
        """With `everything`, it also has the frozen tensors that no adapter changes."""
        self._parameters = parameters
        self._params = dict(params)
        self._frozen = frozen
        others = parameters.frozen if everything else parameters.adapted
        self._paths = parameters.tensors_of([*parameters.whole, *others])

    def __getitem__(self, name: str) -> Array:
        return self._parameters.tensor(name, self._paths[name], self._params, self._frozen)

    def __contains__(self, name: object) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def tensor(self, name: str) -> ComputedTensor:
        path = self._paths[name][0]
        shape = self._parameters.pieces[path][0].tensor_shape
        dtype = spelled(float_dtype(self._parameters.stored(path)))
        return ComputedTensor(shape, dtype, partial(self.__getitem__, name))
