"""The training loop, which saves checkpoints as it goes and resumes from the latest."""

import math
import shutil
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

from mtp_jax.checkpoint.orbax_errors import fail_cleanly, is_storage_error, writing
from mtp_jax.config import ModelConfig
from mtp_jax.errors import InputError, first_line
from mtp_jax.model.network import Weights, assemble
from mtp_jax.quant.storage import size_in_bytes
from mtp_jax.training.backbone_loss import Metrics
from mtp_jax.utils.progress import progress_bar

Rows = Any
"""A pytree of arrays whose leading axis is the batch. The loss takes one row at a time."""


@dataclass(frozen=True)
class Stage:
    """Which weights to train, on which loss, and for how long."""

    loss: Callable[[Any, Any], tuple[Array, Metrics]]  # Of what `build` gives, and a row.
    trains: Callable[[str], bool]  # Says whether the weight with this path is trained.
    steps: int
    learning_rate: float
    report_every: int = 100  # Steps between reports, and also between checkpoints.
    build: Callable[[ModelConfig, Weights], Any] = assemble
    held_out_loss: Callable[[Any, Any], tuple[Array, Metrics]] | None = None  # Default: `loss`.


def start_state(stage: Stage, trained: Weights) -> dict[str, Any]:
    """Return the state before the first step. Work folders store this tree, keys included."""
    return {"weights": trained, "moments": _optimiser(stage).init(trained)}


def update(
    config: ModelConfig, stage: Stage, state: dict[str, Any], frozen: Weights, rows: Rows
) -> tuple[dict[str, Any], Array]:
    """Take one optimiser step. The gradient is accumulated a row at a time, to save memory."""
    count = len(jax.tree.leaves(rows)[0])

    def loss(trained: Weights, row: Any) -> tuple[Array, Metrics]:
        return stage.loss(stage.build(config, frozen | trained), row)

    def add_row(total: Weights, row: Any) -> tuple[Weights, Metrics]:
        grads, metrics = jax.grad(loss, has_aux=True)(state["weights"], row)
        return jax.tree.map(lambda a, b: a + b / count, total, grads), metrics

    zeros = jax.tree.map(jnp.zeros_like, state["weights"])
    grads, metrics = jax.lax.scan(add_row, zeros, rows)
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

    The weights keep their shardings, and on a mesh XLA partitions the work to match them.
    """
    frozen = {path: array for path, array in weights.items() if not stage.trains(path)}
    trained = {path: jnp.copy(array) for path, array in weights.items() if stage.trains(path)}
    state = start_state(stage, trained)
    shardings = _state_shardings(state, trained)
    state = jax.device_put(state, shardings)
    step_once = jax.jit(
        partial(update, config, stage), donate_argnums=0, out_shardings=(shardings, None)
    )

    @jax.jit
    def evaluate(weights: Weights, rows: Rows) -> Metrics:
        loss = stage.held_out_loss or stage.loss
        each = jax.lax.map(lambda row: loss(stage.build(config, weights), row)[1], rows)
        return {f"held_out_{name}": values.mean() for name, values in each.items()}

    def held_out_metrics() -> dict[str, float]:
        return jax.tree.map(float, evaluate(frozen | state["weights"], held_out))

    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        done = manager.latest_step() or 0
        if done:
            state = _restore(manager, done, state)
        report(done, held_out_metrics())
        while done < stage.steps:
            end = min(done + stage.report_every, stage.steps)
            losses = []
            with progress_bar(f"Steps to {end} of {stage.steps}", end - done) as advance:
                for step in range(done + 1, end + 1):
                    state, step_loss = step_once(state, frozen, batch(step))
                    losses.append(float(step_loss))
                    if not math.isfinite(losses[-1]):
                        raise InputError(
                            f"the loss is not finite at step {step}; lower --learning-rate"
                        )
                    advance(1)
            done = end
            _save(manager, done, state)
            report(done, {"loss": float(np.mean(losses)), **held_out_metrics()})
    return state["weights"] | frozen


def _save(manager: ocp.CheckpointManager, step: int, state: dict[str, Any]) -> None:
    folder = Path(manager.directory)
    try:
        with writing(folder, size_in_bytes(state)):
            manager.save(step, args=ocp.args.StandardSave(state))
    except OSError as error:
        for unfinished in folder.glob(f"{step}.*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        raise OSError(
            f"cannot write {folder}: {error.strerror or error}; "
            "the same command resumes from the last checkpoint"
        ) from None


def _restore(manager: ocp.CheckpointManager, step: int, like: dict[str, Any]) -> dict[str, Any]:
    fail_cleanly()
    try:
        return manager.restore(step, args=ocp.args.StandardRestore(like))
    except Exception as error:  # Orbax wraps some of TensorStore's errors in a bare Exception.
        if not is_storage_error(error):
            raise
        raise InputError(
            f"{manager.directory} is damaged: {first_line(error):.300}; delete it to start again"
        ) from None


def _state_shardings(state: dict[str, Any], trained: Weights) -> Any:
    """Shard each of the optimiser's moments like its weight, and replicate its step counts.

    If XLA chose, a resumed run might compile a different program from an unbroken one.
    """
    first = next(iter(trained.values())).sharding
    replicated = first.update(spec=jax.P()) if isinstance(first, jax.NamedSharding) else first

    def sharding_of(path: tuple[Any, ...], _: Array) -> Any:
        weight = trained.get(getattr(path[-1], "key", ""))
        return replicated if weight is None else weight.sharding

    return jax.tree.map_with_path(sharding_of, state)


def _optimiser(stage: Stage) -> optax.GradientTransformation:
    """Muon for the projections, and Adam for the other weights.

    The learning rate rises over the first 3% of the steps, and falls over the last 60%.
    """

    def rate(step: Array) -> Array:
        progress = (step + 1) / (stage.steps + 1)
        warm_up = progress / 0.03
        cool_down = (1 - progress) / 0.6
        return stage.learning_rate * jnp.minimum(jnp.minimum(warm_up, cool_down), 1)

    def matrix_axes(weights: Weights) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
        axes = dict.fromkeys(weights)  # None selects Adam.
        for path, array in weights.items():
            if "proj" in path or path.endswith(".fc.weight"):
                axes[path] = optax.contrib.MuonDimensionNumbers(array.ndim - 1, array.ndim - 2)
        return axes

    muon = optax.contrib.muon(
        rate,
        weight_decay=0.1,
        adam_b2=0.95,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=matrix_axes,
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)
