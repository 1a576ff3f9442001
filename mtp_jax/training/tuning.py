"""Training a checkpoint's head, from the data file to the exported copy."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mtp_jax.checkpoint.contents import Contents
from mtp_jax.checkpoint.convert import check_target
from mtp_jax.checkpoint.fingerprint import fingerprint
from mtp_jax.checkpoint.folder import find_folder, read_config, read_json
from mtp_jax.checkpoint.head import export_head, read_head
from mtp_jax.checkpoint.place import weight_spec
from mtp_jax.config import ModelConfig
from mtp_jax.engine.build import build_engine
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_int, require_real
from mtp_jax.limits import BLOCK, MAX_DRAFTS
from mtp_jax.model.network import Weights, initial_head
from mtp_jax.records.layout import Layout
from mtp_jax.text.frontend import Frontend
from mtp_jax.training.corpus import Corpus
from mtp_jax.training.examples import Examples
from mtp_jax.training.head_loss import HeadLoss
from mtp_jax.training.teacher import Teacher
from mtp_jax.training.trainer import Stage, train
from mtp_jax.utils.atomic import locked_folder, write_atomically

VERSION = 1  # Of the work folder.
MAX_LENGTH = 8192
_READERS = 8  # Examples that the engine reads at once.


@dataclass(frozen=True)
class Recipe:
    steps: int | None = None
    epochs: float = 1.0  # Unless `steps` is given.
    batch_size: int = 8
    max_length: int = 1024
    learning_rate: float | None = None
    depths: int = 3
    temperature: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_int("--steps", 1 if self.steps is None else self.steps, 1)
        require_real("--epochs", self.epochs, 0, 1e6, above=True)
        require_int("--batch-size", self.batch_size, 1, 4096)
        require_int("--depths", self.depths, 1, MAX_DRAFTS)
        require_int("--seed", self.seed, 0)
        require_real("--temperature", self.temperature or 0, 0)
        if self.learning_rate is not None:
            require_real("--learning-rate", self.learning_rate, 0, 1, above=True)
        if require_int("--max-length", self.max_length, BLOCK, MAX_LENGTH) % BLOCK:
            raise InputError(f"--max-length must be a multiple of {BLOCK}, not {self.max_length}")

    def engine_options(self, given: dict[str, Any], context: int) -> Options:
        """An engine that only reads, and so leaves the rest of a GPU's memory to training."""
        small: dict[str, Any] = {"max_num_seqs": _READERS, "enable_prefix_caching": False}
        if "max_model_len" not in given:
            small["max_model_len"] = min(self.max_length, context)
            small["num_gpu_blocks_override"] = self.max_length // BLOCK + 2 * _READERS
        return Options(**small | given)

    def stage(self, config: ModelConfig, dtype: str, rows: int, report_every: int) -> Stage:
        """Muon's steps have one size for any width, so a wider head takes a lower rate."""
        temperature = 1.0 if self.temperature is None else self.temperature
        return Stage(
            HeadLoss(self.depths, temperature, exact=dtype == "float32"),
            lambda path: path.startswith("mtp."),
            self.steps or math.ceil(self.epochs * rows / self.batch_size),
            self.learning_rate or (0.15 if config.has_head else 1) / max(config.hidden_size, 256),
            report_every,
        )


def tune_head(
    layout: Layout,
    column: str | None,
    target: Path,
    engine: dict[str, Any],
    recipe: Recipe,
    report_every: int,
    say: Callable[[str], None],
    report: Callable[[int, dict[str, float]], None],
) -> None:
    options = Options(**engine)
    if options.load_format == "dummy":
        raise InputError("a head cannot be trained on random weights")
    check_target(folder := find_folder(options.model, weights=False), target)
    config = read_config(folder, options.hf_overrides)
    frontend = Frontend(folder, config.vocab_size)
    context = config.context_length
    options = recipe.engine_options(engine, context)
    examples = Examples(frontend, min(recipe.max_length, options.max_model_len or context), column)
    corpus = Corpus(examples.read(layout), recipe.max_length)
    if recipe.temperature is None:
        recipe = replace(recipe, temperature=frontend.sampling_defaults.get("temperature", 1.0))
    contents = Contents.of(find_folder(options.model, whole=True))
    config = replace(config, has_head=any(name.startswith("mtp.") for name in contents.tensors))
    stage = recipe.stage(config, options.dtype, len(corpus.training), report_every)
    say(
        f"{corpus.examples:,} examples of {corpus.tokens:,} tokens ({examples.cut:,} cut short, "
        f"{examples.left_out:,} left out) fill {len(corpus.training):,} rows and "
        f"{len(corpus.held_out)} held out; {stage.steps:,} steps at a rate of "
        f"{stage.learning_rate:.2g} and a temperature of {recipe.temperature:g}"
    )

    identity = {"data": corpus.digest, "model": fingerprint(options.model), **asdict(recipe)}
    identity |= {"dtype": options.dtype, "hf_overrides": options.hf_overrides}
    with locked_folder(work_folder(target), target) as work:
        _claim(work, identity)
        runner = build_engine(options).runner
        config = replace(runner.capacity.footprint.config, has_head=True)
        fresh = not runner.setup.config.has_head
        head = initial_head(config, recipe.seed) if fresh else read_head(contents, config)
        weights = runner.weights | _placed(head, runner.setup.mesh)
        teacher = Teacher(runner, corpus)
        size = recipe.batch_size
        count = len(corpus.training)
        order = lru_cache(2)(
            lambda epoch: np.random.default_rng([recipe.seed, epoch]).permutation(count)
        )

        def batch(step: int) -> Any:
            places = (divmod(at, count) for at in range((step - 1) * size, step * size))
            return teacher.rows([corpus.training[order(epoch)[at]] for epoch, at in places])

        held_out = teacher.rows(corpus.held_out)
        weights = train(config, weights, stage, batch, held_out, work / "state", report)
        export_head(contents, config, {path: weights[path] for path in head}, target)


def work_folder(target: Path) -> Path:
    return target.resolve().with_name(target.resolve().name + ".training")


def _claim(work: Path, identity: dict[str, Any]) -> None:
    file = work / "run.json"
    identity = json.loads(json.dumps({"version": VERSION} | identity))
    if not (work / "state").exists() or not any((work / "state").glob("[0-9]*")):
        if any(x.name not in ("run.json", "state") for x in work.glob("[!.]*")):
            raise InputError(f"{work} is not from `mtp-jax train`; name another output")
        write_atomically(file, json.dumps(identity, indent=2).encode())
    begun = read_json(file)
    for name, value in identity.items():
        if begun.get(name) != value:
            raise InputError(
                f"{work} was begun with another {name.replace('_', ' ')}: {begun.get(name)!s:.20}, "
                f"not {value!s:.20}; delete it to start again, or name another output"
            )


def _placed(head: Weights, mesh: Mesh | None) -> Weights:
    def place(path: str, array: Any) -> Any:
        if mesh is None:
            return jax.device_put(array)
        spec = weight_spec(path)
        divides = all(
            size % mesh.size == 0 for size, x in zip(array.shape, spec, strict=False) if x
        )
        return jax.device_put(array, jax.NamedSharding(mesh, spec if divides else jax.P()))

    return {path: place(path, array) for path, array in head.items()}
