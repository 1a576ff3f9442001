"""Trains a drafter for a checkpoint, from reading the data file to exporting the result."""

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
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.place import weight_spec
from mtp_jax.config import ModelConfig
from mtp_jax.drafters.dflash.config import ARCHITECTURES
from mtp_jax.engine.build import build_scorer
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice, require_int, require_real
from mtp_jax.limits import BLOCK, MAX_BLOCK_DRAFTS, MAX_DRAFTS
from mtp_jax.model.network import Weights
from mtp_jax.records.layout import Layout
from mtp_jax.text.frontend import Frontend
from mtp_jax.training.corpus import Corpus
from mtp_jax.training.examples import ExampleReader
from mtp_jax.training.students import DFlashStudent, HeadStudent, Student
from mtp_jax.training.teacher import Teacher
from mtp_jax.training.trainer import Rows, Stage, train
from mtp_jax.training.work_folder import open_work_folder

MAX_LENGTH = 8192
_SCORING_SLOTS = 8  # The examples that the target model prefills at once.


@dataclass(frozen=True)
class Recipe:
    """The flags of `mtp-jax train`. Work folders store these fields under these names."""

    steps: int | None = None
    epochs: float = 1.0  # Ignored if `steps` is given.
    batch_size: int = 8
    max_length: int = 1024
    learning_rate: float | None = None
    depths: int = 3
    temperature: float | None = None
    seed: int = 0
    # These shape a new DFlash drafter. Older work folders lack them, which reads as None.
    method: str | None = None
    layers: int | None = None
    block_size: int | None = None
    target_layers: list[int] | None = None
    loss_vocab_size: int | None = None  # For the MTP head. Older work folders lack it too.

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_int("--steps", self.steps, 1)
        require_real("--epochs", self.epochs, 0, 1e6, above=True)
        require_int("--batch-size", self.batch_size, 1, 4096)
        if self.method is not None:
            require_choice("--method", self.method, ARCHITECTURES)
            require_int("--layers", self.layers or 1, 1, 16)
            require_int("--block-size", self.block_size or 2, 2, MAX_BLOCK_DRAFTS + 1)
        elif (self.layers, self.block_size, self.target_layers) != (None, None, None):
            raise InputError("--layers, --block-size and --target-layers need --method")
        require_int("--depths", self.depths, 1, MAX_DRAFTS)
        if self.loss_vocab_size is not None:
            require_int("--loss-vocab-size", self.loss_vocab_size, 2)
        require_int("--seed", self.seed, 0)
        require_real("--temperature", self.temperature or 0, 0)
        if self.learning_rate is not None:
            require_real("--learning-rate", self.learning_rate, 0, 1, above=True)
        require_int("--max-length", self.max_length, BLOCK, MAX_LENGTH)
        if self.max_length % BLOCK:
            raise InputError(f"--max-length must be a multiple of {BLOCK}, not {self.max_length}")

    def engine_options(self, given: dict[str, Any], context: int) -> Options:
        """Size the target model's caches for scoring only, to leave a GPU's memory to training."""
        defaults: dict[str, Any] = {"max_num_seqs": _SCORING_SLOTS, "enable_prefix_caching": False}
        if "max_model_len" not in given:
            defaults["max_model_len"] = min(self.max_length, context)
            defaults["num_gpu_blocks_override"] = self.max_length // BLOCK + 2 * _SCORING_SLOTS
        return Options(**defaults | given)

    def student(self, options: Options, config: ModelConfig) -> Student:
        if options.dflash and self.method:
            raise InputError("give --method for a new drafter, or --speculative-config; not both")
        if self.loss_vocab_size and (options.dflash or self.method):
            raise InputError("--loss-vocab-size is only for the MTP head")
        if options.dflash:
            return DFlashStudent.existing(options.dflash, config)
        if self.method is None:
            return HeadStudent(
                Contents.of(options.folder(whole=True)), self.depths, self.loss_vocab_size
            )
        layers = self.layers or min(max(config.num_layers // 2, 1), 5)
        block_size = self.block_size or 8
        return DFlashStudent.new(self.method, config, layers, block_size, self.target_layers)

    def stage(
        self, student: Student, config: ModelConfig, dtype: str, rows: int, report_every: int
    ) -> Stage:
        """Fill in the defaults for this model, and for a corpus of `rows` training rows."""
        temperature = 1.0 if self.temperature is None else self.temperature
        # Muon's updates have the same size at any width, so a wider head needs a lower rate.
        default_rate = (1 if student.is_new else 0.15) / max(config.hidden_size, 256)
        return student.stage(
            temperature,
            exact=dtype == "float32",
            steps=self.steps or math.ceil(self.epochs * rows / self.batch_size),
            learning_rate=self.learning_rate or default_rate,
            report_every=report_every,
        )


def tune(
    layout: Layout,
    column: str | None,
    target: Path,
    engine: dict[str, Any],
    recipe: Recipe,
    report_every: int,
    say: Callable[[str], None],
    report: Callable[[int, dict[str, float]], None],
) -> None:
    """Write to `target` a DFlash drafter, or a copy of the model with a trained MTP head."""
    options = Options(**engine)
    if options.load_format == "dummy":
        raise InputError("a drafter cannot be trained on random weights")
    # The data is checked first, because the weights may have to be downloaded.
    folder = options.folder(weights=False)
    check_target(folder, target)
    config = read_config(folder, options.hf_overrides)
    frontend = Frontend(folder, config.vocab_size, options.chat_template)
    context = config.context_length
    options = recipe.engine_options(engine, context)
    longest_example = min(recipe.max_length, options.max_model_len or context)
    reader = ExampleReader(frontend, longest_example, column)
    corpus = Corpus(reader.read(layout), recipe.max_length)
    if recipe.temperature is None:
        recipe = replace(recipe, temperature=frontend.sampling_defaults.get("temperature", 1.0))
    student = recipe.student(options, config)
    stage = recipe.stage(student, config, options.dtype, len(corpus.training), report_every)
    say(
        f"{corpus.num_examples:,} examples of {corpus.num_tokens:,} tokens "
        f"({reader.truncated:,} cut short, {reader.skipped:,} left out) fill "
        f"{len(corpus.training):,} training rows and {len(corpus.held_out)} held-out rows; "
        f"training takes {stage.steps:,} steps at a learning rate of "
        f"{stage.learning_rate:.2g} and a temperature of {recipe.temperature:g}"
    )

    identity = {
        "data": corpus.digest,
        "model": fingerprint(options.folder()),
        **asdict(recipe),
        "dtype": options.dtype,
        "hf_overrides": options.hf_overrides,
        **student.identity,
    }
    with open_work_folder(target, identity) as state_folder:
        scorer = build_scorer(student.teacher_options(options))
        config = student.model_config(scorer.capacity.footprint.config)
        trained = student.weights(config, recipe.seed)
        weights = scorer.weights | _put_on_devices(trained, scorer.setup.mesh)
        teacher = Teacher(scorer, corpus)
        batch = _batches(teacher, corpus, recipe)
        held_out = teacher.rows(corpus.held_out)
        weights = train(config, weights, stage, batch, held_out, state_folder, report)
        student.export(config, {path: weights[path] for path in trained}, target)


def _batches(teacher: Teacher, corpus: Corpus, recipe: Recipe) -> Callable[[int], Rows]:
    """Return a function from a step to its rows. It has no state, so a run can resume anywhere."""
    count = len(corpus.training)

    @lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([recipe.seed, epoch]).permutation(count)

    def batch(step: int) -> Rows:
        rows = []
        for seen in range((step - 1) * recipe.batch_size, step * recipe.batch_size):
            epoch, index = divmod(seen, count)
            rows.append(corpus.training[order(epoch)[index]])
        return teacher.rows(rows)

    return batch


def _put_on_devices(head: Weights, mesh: Mesh | None) -> Weights:
    """Shard each weight as the engine does, or replicate it if the mesh does not divide it."""

    def place(path: str, array: Any) -> Any:
        if mesh is None:
            return jax.device_put(array)
        spec = weight_spec(path)
        sharded_sizes = [size for size, axis in zip(array.shape, spec, strict=False) if axis]
        divides = all(size % mesh.size == 0 for size in sharded_sizes)
        return jax.device_put(array, jax.NamedSharding(mesh, spec if divides else jax.P()))

    return {path: place(path, array) for path, array in head.items()}
