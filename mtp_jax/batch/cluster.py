"""The same rows on Ray Data, which deals out parcels of them, and retries a dead worker's."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import pyarrow
import ray
from ray.data.block import BlockMetadata

from mtp_jax.batch.job import Job, rows
from mtp_jax.batch.tasks import Work
from mtp_jax.batch.worker import Worker
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.records.layout import Layout

_PARCELS_EACH = 8  # At least, so that workers finish together.
_ROWS_A_SLOT = 64  # At most. A worker's slots drain at the end of each parcel.


class _Parcels(ray.data.Datasource):
    """One task on this machine streams the input, which the workers therefore need not see."""

    def __init__(self, layout: Layout, job: Job, done: int, size: int) -> None:
        super().__init__()
        self._read = partial(_parcels, layout, job, done, size)

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(self._read, unknown)]


def _parcels(layout: Layout, job: Job, done: int, size: int) -> Iterator[pyarrow.Table]:
    left = islice(rows(layout, job), done, None)
    while parcel := list(islice(left, size)):
        yield _packed(parcel)


def _packed(value: object) -> pyarrow.Table:
    """Users' columns need have no one schema, so Ray sees only bytes."""
    return pyarrow.table({"data": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpacked(table: pyarrow.Table) -> Iterator[Any]:
    return map(pickle.loads, table["data"].to_pylist())


class Replica:
    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        self._model = model
        self._worker: Worker | None = None

    def __call__(self, parcels: pyarrow.Table) -> pyarrow.Table:
        """A mistake comes back as a value, which Ray does not retry or wrap in tracebacks."""
        total = Work()
        try:
            self._worker = self._worker or self._start()
        except (ValueError, OSError) as error:
            return _packed(ValueError(f"on {ray.util.get_node_ip_address()}: {error}"))
        for parcel in _unpacked(parcels):
            for work in self._worker.answer(parcel):
                total.add(work)
        return _packed(total)

    def _start(self) -> Worker:
        if self._job.model_digest() != self._model:
            raise InputError("the model's files differ from those where the job was started")
        return Worker(self._job)


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address.startswith("ray://"):
        raise InputError("--ray takes auto or HOST:PORT; run the command on a node of the cluster")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (ConnectionError, RuntimeError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_ray(
    layout: Layout, job: Job, model: str, done: int, total: int, replicas: int | None
) -> Iterator[Work]:
    """The answers after the first `done` rows, in order. `model` is the checkpoint's digest."""
    options = Options(**job.engine)
    have = ray.cluster_resources()
    kind, each = ("GPU", options.tensor_parallel_size) if "GPU" in have else ("CPU", 1)
    room = int(have.get(kind, 0)) // each
    replicas = replicas or (max(room, 1) if kind == "GPU" else 1)
    if replicas > room:
        raise InputError(
            f"{replicas} replicas need {replicas * each} {kind}s; Ray has {have.get(kind, 0):g}"
        )
    slots = options.max_num_seqs
    size = min(max((total - done) // (replicas * _PARCELS_EACH), slots), slots * _ROWS_A_SLOT)

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.target_max_block_size = context.target_min_block_size = 1  # A block is a parcel.
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    source = _Parcels(layout, job, done, size)
    answers = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0).map_batches(
        Replica,
        fn_constructor_args=(job, model),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=replicas),
        num_cpus=int(kind == "CPU"),
        num_gpus=each * (kind == "GPU"),
    )
    for table in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for work in _unpacked(table):
            if isinstance(work, ValueError):
                raise work
            yield work
