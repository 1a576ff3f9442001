"""`Policy`, the public class. See docs/rl.md."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.checkpoint.contents import list_tensors
from mtp_jax.checkpoint.layout import layout
from mtp_jax.engine.custom_programs import Setup
from mtp_jax.errors import InputError, require_bool, require_int, require_real
from mtp_jax.limits import BLOCK
from mtp_jax.llm import LLM, engine_of
from mtp_jax.policy import files
from mtp_jax.policy.batch import Batch, packed
from mtp_jax.policy.forward import forward, in_loops, loop_spec, stacked
from mtp_jax.policy.head import head_loss
from mtp_jax.policy.parameters import NewTensors, Parameters, Params
from mtp_jax.quant.base import QuantizedFormat
from mtp_jax.quant.storage import indexable
from mtp_jax.sampling.logits import GREEDY_BELOW

MAX_LORA_RANK = 256


class Evaluation(NamedTuple):
    """The result of `Policy.evaluate`. What was not asked for is None."""

    logprobs: Float32[Array, "B width"]
    entropy: Float32[Array, "B width"] | None  # Of the distribution that each token came from.
    head_loss: Float32[Array, ""] | None


class Policy:
    """The model of an `LLM` as a function of float32 parameters, which JAX can differentiate.

    Its log-probabilities have the bits that the engine gives once it holds `weights(params)`.
    `params` starts from the weights that the engine has now. With `lora_rank` it holds adapters,
    whose scale is `lora_alpha / lora_rank`, or else 1. With `train_head` it holds the MTP head too.
    """

    def __init__(
        self,
        llm: LLM,
        *,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        train_head: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(llm, LLM):
            raise InputError(f"llm must be an LLM, not {llm!r:.60}")
        engine = engine_of(llm)
        options, model = engine.options, engine.capacity.footprint
        if any(isinstance(one, QuantizedFormat) for one in model.formats.values()):
            raise InputError(
                "the checkpoint is quantised, and only unquantised weights can be trained"
            )
        if require_bool("train_head", train_head) and not model.config.has_head:
            raise InputError("train_head needs an engine that has an MTP head")
        if lora_rank is None and lora_alpha is not None:
            raise InputError("lora_alpha needs lora_rank")
        rank = None if lora_rank is None else require_int("lora_rank", lora_rank, 1, MAX_LORA_RANK)
        alpha = (
            rank if lora_alpha is None else require_real("lora_alpha", lora_alpha, 0, above=True)
        )
        self._source = None if options.load_format == "dummy" else options.folder()
        # These names keep each layer's experts in two tensors, as transformers does in memory.
        names = list(list_tensors(self._source)) if self._source else []
        pieces = layout(model.config, names, fused_experts=True)
        scale = (alpha or 1) / (rank or 1)
        self._parameters = Parameters(
            model.config, model.dtype, model.devices, pieces, rank, scale, train_head
        )
        self._seed = require_int("seed", seed, 0)
        self._setup = engine.setup
        self._frontend = engine.frontend
        self._max_model_len = llm.max_model_len
        self._name = str(options.model or self._source)
        with engine.exclusive(needs=["weights"]):
            self._frozen = self._frozen_from(engine.weight)
            self.params: Params = self._whole_params(engine.weight) | self._new_adapters()

    def batch(
        self, sequences: Sequence[Sequence[int]], prompt_lengths: Sequence[int] | None = None
    ) -> Batch:
        """Pad lists of ids to one of a few shapes. `prompt_lengths` affect only its `mask`."""
        listed = list(sequences)
        prompts = [0] * len(listed) if prompt_lengths is None else list(prompt_lengths)
        if not listed or len(prompts) != len(listed):
            raise InputError("a batch needs some sequences, and one prompt length for each")
        checked = [self._frontend.read_ids(ids, self._max_model_len) for ids in listed]
        pairs = zip(prompts, checked, strict=True)
        lengths = [require_int("a prompt's length", size, 0, len(ids)) for size, ids in pairs]
        return packed(checked, lengths, self._frozen)

    def logprobs(
        self, params: Params, batch: Batch, *, temperature: Any = None
    ) -> Float32[Array, "B width"]:
        """Entry t of a row is the log-probability of its token t. Entry 0 and the padding are 0.

        With a `temperature`, it is the processed one of a request that has no filter or penalty.
        """
        return self.evaluate(params, batch, temperature=temperature).logprobs

    def evaluate(
        self,
        params: Params,
        batch: Batch,
        *,
        temperature: Any = None,
        entropy: bool = False,
        head_loss: bool = False,
    ) -> Evaluation:
        """`logprobs`, and from the same pass the entropies or the MTP head's loss."""
        self._check(params)
        if not isinstance(batch, Batch):
            raise InputError(f"batch must come from Policy.batch, not {batch!r:.60}")
        if head_loss and not self._parameters.trains_head:
            raise InputError("head_loss needs Policy(llm, train_head=True)")
        if isinstance(temperature, Real):
            require_real("temperature", temperature, GREEDY_BELOW)
        elif temperature is not None and (head_loss or jnp.ndim(temperature)):
            raise InputError("temperature must be one number, and with head_loss a Python float")
        drafted_at = float(temperature or 1) if head_loss else None
        scale = None if temperature is None else jnp.asarray(temperature, jnp.float32)
        wanted = require_bool("entropy", entropy), drafted_at
        return evaluate(self._setup, self._parameters, *wanted, dict(params), batch, scale)

    def weights(self, params: Params) -> Mapping[str, Array]:
        """The tensors for `LLM.update_weights`: rounded, and with any adapters merged in."""
        self._check(params)
        # Otherwise the wait for a step in flight would be reported as the loading of weights.
        return NewTensors(self._parameters, jax.block_until_ready(params), self._frozen)

    def save(self, params: Params, folder: str | os.PathLike[str]) -> None:
        """Write a new checkpoint: the engine's own, with `weights(params)` in place."""
        self._check(params)
        if self._source is None:
            raise InputError("an engine with dummy weights has no checkpoint to copy")
        new = NewTensors(self._parameters, params, self._frozen, everything=True)
        files.save_checkpoint(Path(folder), self._source, self._parameters, new)

    def save_adapter(self, params: Params, folder: str | os.PathLike[str]) -> None:
        """Write a new folder with the adapters alone, in PEFT's format."""
        self._check(params)
        if not self._parameters.lora_rank:
            raise InputError("a policy without lora_rank has no adapters; use save")
        files.save_adapter(Path(folder), self._parameters, params, self._name)

    def load_adapter(self, folder: str | os.PathLike[str]) -> Params:
        """The adapters in a folder of PEFT's, as parameters. Their rank may be lower."""
        params = self._new_adapters()
        for name, factor in files.read_adapter(Path(folder), self._parameters).items():
            params[name] = params[name].at[: factor.shape[0], : factor.shape[1]].set(factor)
        return params

    def _check(self, params: Any) -> None:
        shapes = self._parameters.param_shapes
        if not isinstance(params, Mapping):
            raise InputError(f"params must be a dict like Policy.params, not {params!r:.60}")
        if odd := params.keys() ^ shapes.keys():
            name = min(odd, key=str)
            raise InputError(f"params {'lacks' if name in shapes else 'should not have'} {name}")
        for name, shape in shapes.items():
            if (jnp.shape(params[name]), jnp.result_type(params[name])) != (shape, jnp.float32):
                raise InputError(f"params must have {name} as float32 of shape {list(shape)}")

    def _frozen_from(self, weight: Any) -> dict[str, Array]:
        """Copies, since the engine's own will be overwritten by merged ones."""
        parameters, mesh = self._parameters, self._setup.mesh
        paths = {path: path for path in parameters.frozen}
        frozen = {}
        for key, group in in_loops(parameters.plan, paths, lambda *group: group).items():
            listed, shape = ([group], ()) if isinstance(group, str) else group
            values = _frozen_stack([weight(path) for path in listed], shape)
            sharding = mesh and jax.NamedSharding(mesh, loop_spec(parameters.plan, key))
            frozen[key] = jax.block_until_ready(jax.device_put(values, sharding))
        return frozen

    def _whole_params(self, weight: Any) -> Params:
        params = {}
        for name, paths in self._parameters.tensors_of(self._parameters.whole).items():
            tensor = self._parameters.as_tensor({path: weight(path) for path in paths})
            params[name] = jnp.array(tensor, jnp.float32, copy=True)
        return params

    def _new_adapters(self) -> Params:
        """As in PEFT, the first factor is random and the second is zero."""
        mesh = self._setup.mesh
        everywhere = mesh and jax.NamedSharding(mesh, jax.P())
        rng = np.random.default_rng(self._seed)
        adapters = {}
        for name, shape in self._parameters.param_shapes.items():
            if ".lora_" in name:
                bound = shape[1] ** -0.5 if ".lora_A." in name else 0
                values = rng.uniform(-bound, bound, shape).astype(np.float32)
                adapters[name] = jax.device_put(values, everywhere)
        return adapters


@partial(jax.jit, static_argnums=1)
def _frozen_stack(weights: list[Array], shape: tuple[int, ...]) -> Array:
    return jnp.copy(stacked(list(map(indexable, weights)), shape))


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def evaluate(
    setup: Setup,
    parameters: Parameters,
    with_entropy: bool,
    drafted_at: float | None,
    params: Params,
    batch: Batch,
    temperature: Float32[Array, ""] | None,
) -> Evaluation:
    """`drafted_at` is the temperature for the head's loss, if that is wanted."""
    # In the caller's program this may be a constant, which XLA would fold with other rounding.
    blocks = lax.optimization_barrier(batch.blocks)
    weights = parameters.for_loops(params, batch.frozen)
    most_blocks = batch.tokens.shape[1] // BLOCK
    scored, hidden = forward(
        setup,
        parameters.plan,
        parameters.prepared,
        weights,
        blocks,
        most_blocks,
        temperature,
        with_entropy,
    )
    logprobs, entropy = jax.tree.map(
        lambda x: jnp.where(batch.places < 0, 0, x[batch.places]), scored
    )
    if drafted_at is None:
        return Evaluation(logprobs, entropy, None)
    loss = head_loss(setup, parameters, params, weights, blocks, hidden, drafted_at)
    return Evaluation(logprobs, entropy, loss)
