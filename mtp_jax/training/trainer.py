"""One training loop, which saves as it goes and resumes where it stopped."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array
from jaxtyping import Int32

from mtp_jax.config import ModelConfig
from mtp_jax.model.network import Model, Weights, assemble
from mtp_jax.training.losses import Metrics


@dataclass(frozen=True)
class Stage:
    """What to train, on which loss, for how long."""

    loss: Callable[[Model, Array], tuple[Array, Metrics]]
    trains: Callable[[str], bool]  # Given a weight's path.
    steps: int
    learning_rate: float
    report_every: int = 100


def train(
    config: ModelConfig,
    weights: Weights,
    stage: Stage,
    batch: Callable[[int], Int32[np.ndarray, "rows T"]],
    held_out: Int32[np.ndarray, "held T"],
    folder: Path,
    report: Callable[[int, dict[str, float]], None],
) -> Weights:
    """Train on `batch(step)` for each step, keeping the latest state in `folder`."""
    frozen = {path: array for path, array in weights.items() if not stage.trains(path)}
    trained = {path: array for path, array in weights.items() if stage.trains(path)}
    optimiser = _optimiser(stage)

    def loss(trained: Weights, frozen: Weights, tokens: Array) -> tuple[Array, Metrics]:
        return stage.loss(assemble(config, trained | frozen), tokens)

    @partial(jax.jit, donate_argnums=0)
    def update(state: dict, frozen: Weights, rows: Array) -> tuple[dict, Array]:
        def add_row(total: Weights, tokens: Array) -> tuple[Weights, Metrics]:
            grads, metrics = jax.grad(loss, has_aux=True)(state["weights"], frozen, tokens)
            return jax.tree.map(lambda a, b: a + b / len(rows), total, grads), metrics

        grads, metrics = jax.lax.scan(add_row, jax.tree.map(jnp.zeros_like, state["weights"]), rows)
        updates, moments = optimiser.update(grads, state["moments"], state["weights"])
        new = {"weights": optax.apply_updates(state["weights"], updates), "moments": moments}
        return new, metrics["loss"].mean()

    @jax.jit
    def evaluate(trained: Weights, frozen: Weights, rows: Array) -> Metrics:
        return jax.tree.map(jnp.mean, jax.lax.map(lambda row: loss(trained, frozen, row)[1], rows))

    state = jax.tree.map(jnp.copy, {"weights": trained, "moments": optimiser.init(trained)})
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder.resolve(), options=options) as saves:
        if done := saves.latest_step() or 0:
            state = saves.restore(done, args=ocp.args.StandardRestore(state))
        losses = []
        for step in range(done + 1, stage.steps + 1):
            state, step_loss = update(state, frozen, batch(step))
            losses.append(float(step_loss))
            if step % stage.report_every == 0 or step == stage.steps:
                saves.save(step, args=ocp.args.StandardSave(state))
                metrics = evaluate(state["weights"], frozen, held_out)
                unseen = {f"held_out_{name}": float(value) for name, value in metrics.items()}
                report(step, {"loss": float(np.mean(losses)), **unseen})
                losses.clear()
    return state["weights"] | frozen


def _optimiser(stage: Stage) -> optax.GradientTransformation:
    """Muon for the projections and Adam for the rest; warm up, hold, then cool down."""

    def rate(step: Array) -> Array:
        done = (step + 1) / (stage.steps + 1)
        return stage.learning_rate * jnp.minimum(jnp.minimum(done / 0.03, (1 - done) / 0.6), 1)

    def matrix_axes(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
        return {
            path: optax.contrib.MuonDimensionNumbers(array.ndim - 1, array.ndim - 2)
            if "proj" in path or path == "mtp.fc.weight"
            else None
            for path, array in weights.items()
        }

    muon = optax.contrib.muon(
        rate,
        weight_decay=0.1,
        adam_b2=0.95,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=matrix_axes,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)
