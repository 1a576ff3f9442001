"""One training loop, which saves as it goes and resumes where it stopped."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax import Array

from mtp_jax.config import ModelConfig
from mtp_jax.errors import InputError
from mtp_jax.model.network import Model, Weights, assemble
from mtp_jax.training.backbone_loss import Metrics
from mtp_jax.utils.progress import progress_bar

Rows = Any
"""A pytree of arrays with a leading axis of rows, each of which the loss takes alone."""


@dataclass(frozen=True)
class Stage:
    """What to train, on which loss, for how long."""

    loss: Callable[[Model, Any], tuple[Array, Metrics]]
    trains: Callable[[str], bool]  # Given a weight's path.
    steps: int
    learning_rate: float
    report_every: int = 100  # It saves then too.


def start_state(stage: Stage, trained: Weights) -> dict[str, Any]:
    return {"weights": trained, "moments": _optimiser(stage).init(trained)}


def update(
    config: ModelConfig, stage: Stage, state: dict[str, Any], frozen: Weights, rows: Rows
) -> tuple[dict[str, Any], Array]:
    """One step, with the gradient gathered a row at a time."""
    count = len(jax.tree.leaves(rows)[0])

    def loss(trained: Weights, row: Any) -> tuple[Array, Metrics]:
        return stage.loss(assemble(config, frozen | trained), row)

    def add_row(total: Weights, row: Any) -> tuple[Weights, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state["weights"], row)
        return jax.tree.map(lambda a, b: a + b / count, total, grads), metrics

    grads, metrics = jax.lax.scan(add_row, jax.tree.map(jnp.zeros_like, state["weights"]), rows)
    updates, moments = _optimiser(stage).update(grads, state["moments"], state["weights"])
    new = {"weights": optax.apply_updates(state["weights"], updates), "moments": moments}
    return new, metrics["loss"].mean()


def train(
    config: ModelConfig,
    weights: Weights,
    stage: Stage,
    batch: Callable[[int], Rows],
    held_out: Rows,
    folder: Path,
    report: Callable[[int, dict[str, float]], None],
) -> Weights:
    """Train on `batch(step)` for each step from 1, keeping the latest state in `folder`.

    Weights stay where they are: across a mesh, XLA divides the work as they are divided.
    """
    frozen = {path: array for path, array in weights.items() if not stage.trains(path)}
    trained = {path: jnp.copy(array) for path, array in weights.items() if stage.trains(path)}
    state = start_state(stage, trained)
    places = _places(state, trained)
    state = jax.device_put(state, places)
    step_once = jax.jit(
        partial(update, config, stage), donate_argnums=0, out_shardings=(places, None)
    )

    @jax.jit
    def evaluate(weights: Weights, rows: Rows) -> Metrics:
        each = jax.lax.map(lambda row: stage.loss(assemble(config, weights), row)[1], rows)
        return {f"held_out_{name}": values.mean() for name, values in each.items()}

    def unseen() -> dict[str, float]:
        return jax.tree.map(float, evaluate(frozen | state["weights"], held_out))

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder.resolve(), options=options) as saves:
        if done := saves.latest_step() or 0:
            state = saves.restore(done, args=ocp.args.StandardRestore(state))
        report(done, unseen())
        while done < stage.steps:
            end = min(done + stage.report_every, stage.steps)
            losses = []
            with progress_bar(f"Steps to {end} of {stage.steps}", end - done) as advance:
                for step in range(done + 1, end + 1):
                    state, step_loss = step_once(state, frozen, batch(step))
                    losses.append(float(step_loss))
                    if not math.isfinite(losses[-1]):
                        raise InputError(f"the loss is not finite at step {step}; lower the rate")
                    advance(1)
            saves.save(done := end, args=ocp.args.StandardSave(state))
            report(done, {"loss": float(np.mean(losses)), **unseen()})
    return state["weights"] | frozen


def _places(state: dict[str, Any], trained: Weights) -> Any:
    """A moment lies as its weight does, and a count on every device.

    Were that left to XLA, a resumed run might compile another program than an unbroken one.
    """
    first = next(iter(trained.values())).sharding
    everywhere = first.update(spec=jax.P()) if isinstance(first, jax.NamedSharding) else first

    def place(path: tuple[Any, ...], _: Array) -> Any:
        weight = trained.get(getattr(path[-1], "key", ""))
        return everywhere if weight is None else weight.sharding

    return jax.tree.map_with_path(place, state)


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
