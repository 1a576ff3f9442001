"""Records every layer's activations from the engine. docs/porting.md lists the tensors' names."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.engine.custom_programs import (
    Cache,
    DecodeBatch,
    PrefillBatch,
    Setup,
    State,
    program,
    recurrent_layers,
    window_rows,
)
from mtp_jax.engine.scoring import Scorer
from mtp_jax.limits import BLOCK
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.layer_ops import route_top_k
from mtp_jax.model.network import Model, Weights, assemble
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.oracle.dumps.noise import DTYPES, Noise, noise_of
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.scoring.rounding import Rounding, roundings, run_rounded

MAX_TOKENS = 1024  # With Qwen3.5's vocabulary, their logits and the MTP head's take 2 GB.
METADATA = {"format": "mtp-jax dump", "version": "1"}

Tensors = dict[str, Array]


def activations(
    scorer: Scorer,
    tokens: list[int],
    decode_from: int | None = None,
    rounding: Rounding | None = None,
) -> dict[str, np.ndarray]:
    """Run the model on `tokens`, and return the tensors of a dump.

    The first `decode_from` tokens (by default all) go through prefill, and the rest through decode,
    one in each step. A `rounding` makes the prefill rounded_prefill a lower precision.
    """
    prefilled = len(tokens) if decode_from is None else decode_from
    seq = scorer.place(tokens)
    steps = []
    for start in range(0, prefilled, BLOCK):
        length = min(prefilled - start, BLOCK)
        block = scorer.prefill_batch([(seq, start)], 1)
        block = block.replace(lengths=np.array([length], np.int32))
        recorded = jax.device_get(scorer.run(_prefill, block, rounding))
        steps.append({name: x[:length] for name, x in recorded.items()})
    if prefilled < len(tokens):
        batch = scorer.decode_batch([seq], 1)
        for token in tokens[prefilled:]:
            steps.append(jax.device_get(scorer.run(_decode, batch, np.array([token], np.int32))))
        # A token reaches the stored recurrent state only at the start of the following step.
        scorer.run(_decode, batch, np.zeros(1, np.int32))

    tensors = {"token_ids": np.array(tokens, np.int32)}
    for name in steps[0]:
        # The MTP head has no output at position 0, since no hidden state comes before it.
        first = 1 if name.startswith("mtp.") else 0
        tensors[name] = np.concatenate([step[name] for step in steps])[first:]
    states = np.asarray(scorer.state.slots.deltanet.recurrent_state)[seq.slot]
    for layer, state in zip(recurrent_layers(scorer.setup.config), states, strict=True):
        tensors[f"layers.{layer}.state"] = state.swapaxes(1, 2).copy()
    return tensors


def measure_noise(scorer: Scorer, dump: dict[str, np.ndarray]) -> dict[str, dict[str, Noise]]:
    """For each lower precision, the most that its imitations move each tensor of the dump."""
    tokens = dump["token_ids"].tolist()
    measured: dict[str, dict[str, Noise]] = {}
    for dtype in DTYPES:
        own = measured.setdefault(dtype, {})
        for rounding in roundings(Precision(dtype)):
            for name, rounded in activations(scorer, tokens, rounding=rounding).items():
                if name != "token_ids":
                    noise = noise_of(name, dump[name], rounded)
                    own[name] = Noise(*map(max, noise, own.get(name, noise)))
    return measured


class _Recorder:
    """The observer of a forward pass. It keeps what it is shown under the names of a dump."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.tensors: Tensors = {}

    def __call__(self, layer: LayerCursor, name: str, value: Residual) -> None:
        prefix = "mtp" if layer.first == self._config.num_layers else f"layers.{layer.first}"
        array = materialize(value)
        self.tensors[f"{prefix}.{name}"] = array
        mlp = self._config.mlp_of(layer.first)
        if name == "router_logits" and isinstance(mlp, Mixture):
            # The fused kernel does not return its choices, so they are derived again here.
            _, chosen = route_top_k(array, mlp.experts_per_token)
            self.tensors[f"{prefix}.experts"] = jnp.sort(chosen)


def _run_target(model: Model, ctx: ForwardContext, tokens: Int32[Array, " T"]) -> Tensors:
    recorder = _Recorder(model.config)
    embeddings = model.embed(tokens, ctx)
    hidden = model.hidden(tokens, replace(ctx, observe=recorder, loop=None))
    logits = model.logits(hidden, ctx)
    return recorder.tensors | {"embeddings": embeddings, "hidden": hidden, "logits": logits}


def _run_head(
    model: Model,
    ctx: ForwardContext,
    embeddings: Float32[Array, "T H"],
    previous: Float32[Array, "T H"],
) -> Tensors:
    if not model.config.has_head:
        return {}
    recorder = _Recorder(model.config)
    hidden = model.mtp(embeddings, previous, replace(ctx, observe=recorder))
    return recorder.tensors | {"mtp.hidden": hidden, "mtp.logits": model.logits(hidden, ctx)}


def _record_prefill(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch, rounding: Rounding | None
) -> tuple[State, Tensors]:
    """Prefill one block, with no sampling."""
    model = assemble(setup.config, weights)
    old = state.slots
    rows = batch.rows()

    def forward(ctx: ForwardContext) -> tuple[Tensors, Array]:
        tensors = _run_target(model, ctx, batch.tokens.ravel())
        last_hidden, hidden_before = rows.carry(old.hidden, tensors["hidden"])
        previous = rows.previous(hidden_before, tensors["hidden"])
        return tensors | _run_head(model, ctx, tensors["embeddings"], previous), last_hidden

    cache = Cache(setup, rows, state.pages, old.deltanet)
    if rounding is None:
        cache, (tensors, last_hidden) = cache.run(forward)
    else:
        decoded = jnp.zeros_like(rows.live)
        cache, (tensors, last_hidden) = run_rounded(cache, forward, rounding, decoded)
    new = old.replace(
        length=old.length.at[rows.slots].set(rows.starts + rows.lengths),
        hidden=last_hidden,
        deltanet=cache.deltanet.with_nothing_pending(rows.slots),
    )
    return state.replace(slots=new, pages=cache.pages), tensors


def _record_decode(
    setup: Setup, weights: Weights, state: State, batch: DecodeBatch, token: Int32[Array, " B"]
) -> tuple[State, Tensors]:
    """Run and commit one decode step that reads `token`, with no drafts and no sampling."""
    model = assemble(setup.config, weights)
    old = state.slots
    rows = window_rows(old.length, batch.slots, batch.tables, offset=0, width=1)

    def forward(ctx: ForwardContext) -> Tensors:
        tensors = _run_target(model, ctx, token)
        return tensors | _run_head(model, ctx, tensors["embeddings"], old.hidden[rows.slots, 0])

    cache, tensors = Cache(setup, rows, state.pages, old.deltanet).run(forward)
    new = old.replace(
        length=old.length.at[rows.slots].add(rows.lengths),
        hidden=old.hidden.at[rows.slots, 0].set(tensors["hidden"]),
        # Even if the logits are not finite, or the layers before the fault would seem wrong too.
        deltanet=cache.deltanet.commit(setup.kernels, rows, rows.lengths, finite=rows.lengths > 0),
    )
    return state.replace(slots=new, pages=cache.pages), tensors


_prefill = program(_record_prefill, stateful=True)
_decode = program(_record_decode, stateful=True)
