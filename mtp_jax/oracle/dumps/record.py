"""Every layer's activations, from the engine's prefill. docs/porting.md lists the names."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.engine.probe import borrow_seat
from mtp_jax.engine.programs.jitted import program
from mtp_jax.engine.programs.prefill import PrefillBatch, PrefillPass
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.engine.runner import Runner
from mtp_jax.limits import BLOCK
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.residual import Residual, materialize

MAX_TOKENS = 1024  # Their logits and the head's take 2 GB with Qwen3.5's vocabulary.
METADATA = {"format": "mtp-jax dump", "version": "1"}


def activations(runner: Runner, tokens: list[int]) -> dict[str, np.ndarray]:
    """The engine must be idle, with nothing in its prefix cache."""
    seat = borrow_seat(tokens, spare=0)
    blocks = [
        jax.device_get(runner.run(_record, runner.prefill_batch([(seat, start)], (), 1)))
        for start in range(0, len(tokens), BLOCK)
    ]
    tensors = {"token_ids": np.array(tokens, np.int32)}
    for name in blocks[0]:
        first = int(name.startswith("mtp."))  # No hidden state comes before the first token.
        tensors[name] = np.concatenate([block[name] for block in blocks])[first : len(tokens)]
    for layer, recurrent_state in runner.state.slots.recurrent_state.items():
        tensors[f"layers.{layer}.state"] = (
            np.asarray(recurrent_state)[seat.slot].swapaxes(1, 2).copy()
        )
    return tensors


@partial(program, stateful=True)
def _record(
    setup: Setup, weights: Weights, state: State, batch: PrefillBatch
) -> tuple[State, dict[str, Array]]:
    model = assemble(setup.config, weights)
    run = _RecordingPass(setup, state, batch)
    tokens = batch.tokens.ravel()
    seen = run.seen
    seen["embeddings"] = model.embed(tokens, run)
    seen["hidden"] = model.hidden(tokens, run)
    seen["logits"] = model.logits(seen["hidden"], run)
    latest, before = run.carry(state.slots.hidden, seen["hidden"])
    if setup.config.has_head:
        previous, _ = run.lagged(before, seen["hidden"])
        seen["mtp.hidden"] = model.mtp(seen["embeddings"], previous, run)
        seen["mtp.logits"] = model.logits(seen["mtp.hidden"], run)
    return run.state(hidden=latest), seen


class _RecordingPass(PrefillPass):
    def __init__(self, setup: Setup, state: State, batch: PrefillBatch) -> None:
        super().__init__(setup, state, batch)
        self.seen: dict[str, Array] = {}
        self._layer = ""

    def add(
        self, layer: int, part: str, stream: Float32[Array, "T H"], x: Residual
    ) -> Float32[Array, "T H"]:
        self._layer = "mtp" if layer == self.setup.config.num_layers else f"layers.{layer}"
        x = self.seen[f"{self._layer}.{part}"] = self.join(materialize(x))
        stream = self.seen[f"{self._layer}.output"] = stream + x  # The MLP's comes last.
        return stream

    def route(
        self, scores: Float32[Array, "T E"], count: int
    ) -> tuple[Float32[Array, "T R"], Int32[Array, "T R"]]:
        best, chosen = super().route(scores, count)
        self.seen[f"{self._layer}.router_logits"] = scores
        self.seen[f"{self._layer}.experts"] = jnp.sort(chosen)
        return best, chosen
