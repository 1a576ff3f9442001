"""Runs a batch on Ray Data, which dispatches chunks of rows and retries those of a dead worker."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import pyarrow
import ray
from ray.data.block import BlockMetadata

from mtp_jax.batch.job import Job
from mtp_jax.batch.results import Results
from mtp_jax.batch.worker import Worker
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.records.layout import Layout

_MIN_CHUNKS_PER_REPLICA = 8  # So that the replicas finish at about the same time.
_MAX_ROWS_PER_SLOT = 64  # Chunks are large because slots sit idle at the end of each.


class _ChunkSource(ray.data.Datasource):
    """One task on this machine streams the input, which the workers therefore need not see."""

    def __init__(self, layout: Layout, job: Job, done: int, size: int) -> None:
        super().__init__()
        self._read = partial(_chunks, layout, job, done, size)

    @property
    def supports_distributed_reads(self) -> bool:
        return False

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None)
        return [ray.data.ReadTask(self._read, unknown)]


def _chunks(layout: Layout, job: Job, done: int, size: int) -> Iterator[pyarrow.Table]:
    left = job.rows(layout, skip=done)
    while chunk := list(islice(left, size)):
        yield _packed(chunk)


def _packed(value: object) -> pyarrow.Table:
    """Pickle a value into a table of one cell, because users' rows need not share a schema."""
    return pyarrow.table({"data": pyarrow.array([pickle.dumps(value)], pyarrow.large_binary())})


def _unpacked(table: pyarrow.Table) -> Iterator[Any]:
    return map(pickle.loads, table["data"].to_pylist())


class Replica:
    """A Ray actor with one engine, which it loads when its first chunk arrives."""

    def __init__(self, job: Job, model_digest: str) -> None:
        self._job = job
        self._model_digest = model_digest
        self._worker: Worker | None = None

    def __call__(self, chunks: pyarrow.Table) -> pyarrow.Table:
        """A user's mistake is returned as a value, so that Ray does not wrap it in tracebacks."""
        total = Results()
        try:
            self._worker = self._worker or self._start()
        except (InputError, OSError) as error:
            return _packed(InputError(f"on {ray.util.get_node_ip_address()}: {error}"))
        for chunk in _unpacked(chunks):
            for results in self._worker.answer(chunk):
                total.add(results)
        return _packed(total)

    def _start(self) -> Worker:
        if self._job.model_digest() != self._model_digest:
            raise InputError("the model's files differ from those where the job was started")
        return Worker(self._job)


@contextmanager
def alone_on_loopback() -> Iterator[None]:
    """A Ray that starts in this block queries no other host, and listens on loopback.

    Even with its dashboard and its usage reports off, Ray's API server asks the cloud providers'
    metadata addresses where it is running. Ray has no setting that leaves that server out.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # For the processes that it starts.
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for the length of the block."""
    if address.startswith("ray://"):
        raise InputError("--ray takes auto or HOST:PORT; run the command on a node of the cluster")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        with alone_on_loopback() if address == "local" else nullcontext():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot reach Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_ray(
    layout: Layout, job: Job, model_digest: str, done: int, total: int, replicas: int | None
) -> Iterator[Results]:
    """Yield the results of all but the first `done` of the `total` rows, in order."""
    options = Options(**job.engine)
    resources = ray.cluster_resources()
    on_gpus = "GPU" in resources
    device = "GPU" if on_gpus else "CPU"
    available = resources.get(device, 0)
    per_replica = options.tensor_parallel_size if on_gpus else 1
    max_replicas = int(available) // per_replica
    replicas = replicas or (max(max_replicas, 1) if on_gpus else 1)
    if replicas > max_replicas:
        raise InputError(
            f"{replicas} replicas need {replicas * per_replica} {device}s; Ray has {available:g}"
        )
    slots = options.max_num_seqs
    size = (total - done) // (replicas * _MIN_CHUNKS_PER_REPLICA)
    size = min(max(size, slots), slots * _MAX_ROWS_PER_SLOT)

    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    # With these sizes Ray never merges two chunks into one of its blocks.
    context.target_max_block_size = 1
    context.target_min_block_size = 1
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    source = _ChunkSource(layout, job, done, size)
    answers = ray.data.read_datasource(source, override_num_blocks=1, num_cpus=0).map_batches(
        Replica,
        fn_constructor_args=(job, model_digest),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=replicas),
        num_cpus=0 if on_gpus else 1,
        num_gpus=per_replica if on_gpus else 0,
    )
    for table in answers.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for results in _unpacked(table):
            if isinstance(results, InputError):
                raise results
            yield results
