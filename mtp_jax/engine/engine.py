"""The internal interface to a running engine. `LLM` is built on it, and the tools may use it."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from mtp_jax.checkpoint.formats import Formats
from mtp_jax.checkpoint.update import NewWeights, checked_update
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.drafters.auto import Drafts, usual
from mtp_jax.engine.compiler import Program
from mtp_jax.engine.kernel_selection import choose_kernels
from mtp_jax.engine.loop import Script, StepLoop
from mtp_jax.engine.memory.capacity import Capacity, DoesNotFit
from mtp_jax.engine.options import Options
from mtp_jax.engine.outputs import Stats
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.programs.state import State
from mtp_jax.engine.request import Request, RequestSequence
from mtp_jax.engine.scoring import Scorer
from mtp_jax.errors import InputError, require_choice
from mtp_jax.limits import pages_for
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Frontend, Prompt

_PARTS = ("weights", "kv_cache", "scheduling")


class Engine:
    """Its properties are read-only. A caller that shares it with other threads holds `lock`."""

    def __init__(self, options: Options, loop: StepLoop) -> None:
        self._options = options
        self._loop = loop
        self._runner = loop.runner
        self._vocabulary = Vocabulary(loop.frontend)
        self._has_new_requests = False
        self._asleep: set[str] = set()  # What `wake_up` has yet to be called for.
        self.lock = threading.RLock()

    # What it is made of.

    @property
    def options(self) -> Options:
        return self._options

    @property
    def frontend(self) -> Frontend:
        """The tokenizer, the chat template and the generation config."""
        return self._loop.frontend

    @property
    def setup(self) -> Setup:
        """The model's config, the dtype, the kernels, the mesh and the drafter."""
        return self._runner.setup

    @property
    def capacity(self) -> Capacity:
        """The numbers of slots and pages, and the model's footprint in memory."""
        return self._runner.capacity

    @property
    def k(self) -> Drafts:
        """Drafts per step, or "auto"."""
        return self._loop.k

    @property
    def _ks(self) -> list[int]:
        """Every k that a step may have, beginning with the one that is used first."""
        choices = self._loop.choices
        return sorted(choices, key=lambda k: k != usual(choices))

    # Requests. Unlike `LLM.step`, these do not build an output for every step.

    def new_request(self, request_id: str, prompt: Prompt, params: SamplingParams) -> Request:
        """Check a request in full, without queueing it."""
        request = Request(request_id, prompt, params, self._vocabulary, self.capacity.max_model_len)
        if params.routed_experts_prompt_start and not self._options.enable_return_routed_experts:
            raise InputError("routed_experts_prompt_start needs enable_return_routed_experts")
        return request

    def add(self, request: Request) -> None:
        self._require_awake()
        self._loop.add(request)
        self._has_new_requests = True

    def abort(self, request_id: str) -> Request | None:
        return self._loop.abort(request_id)

    def step(self) -> list[Request]:
        """Finish one prefill or decode, and return the requests that gained a token or ended."""
        if self._has_new_requests:
            self._has_new_requests = False
            self._compile_ahead()
        return self._loop.step()

    def _compile_ahead(self) -> None:
        """Tell the runner what the sequences that have a slot, or are about to, will need."""
        scheduler = self._loop.scheduler
        seqs = list(islice(chain(scheduler.running, scheduler.waiting), self.capacity.slots))
        blocks = sum(pages_for(len(seq.prompt)) for seq in seqs)
        rows = sum(seq.request.max_tokens > 1 for seq in seqs)
        began = time.perf_counter()
        for program in self._runner.expect(blocks, rows, self._ks[0]):
            if program.k is not None:  # `auto` should not follow it at once with another k.
                self._loop.chooser.record_compilation(program.size, time.perf_counter() - began)

    def has_unfinished_requests(self) -> bool:
        return bool(self._loop.requests)

    @property
    def num_waiting(self) -> int:
        """Sequences that have no slot."""
        return len(self._loop.scheduler.waiting)

    def stats(self) -> Stats:
        return self._loop.stats()

    @contextmanager
    def exclusive(self, needs: Collection[str] = _PARTS) -> Iterator[None]:
        """Sole use of an idle engine. If the block raises, its requests are dropped.

        The parts that it `needs` must be awake.
        """
        with self.lock:
            self._require_awake(needs)
            if self.has_unfinished_requests():
                raise RuntimeError(
                    "requests from add_request are unfinished; step or abort them first"
                )
            try:
                yield
            except BaseException:
                self._loop.clear()
                raise

    def _require_awake(self, parts: Collection[str] = _PARTS) -> None:
        if asleep := self._asleep.intersection(parts):
            raise RuntimeError(f"the engine is asleep; call wake_up for {sorted(asleep)}")

    # Operations on an idle engine.

    @contextmanager
    def scoring(self) -> Iterator[Scorer]:
        """Lend the slots and pages to a scorer."""
        with self.exclusive():
            self._runner.weight_store.require_complete()
            yield Scorer(self._runner, self.frontend, self._loop.scheduler.pool)

    def reset_prefix_cache(self) -> None:
        with self.exclusive(needs=()):
            self._loop.scheduler.pool.evict_idle()

    def sleep(self, level: int) -> None:
        with self.exclusive():
            self._asleep = set(_PARTS) if level else {"scheduling"}
            if level:
                self._loop.clear()
                self._runner.weight_store.offload(discard_target=level == 2)

    def wake_up(self, tags: Iterable[str] | None) -> bool:
        """The caches are allocated again at their first use."""
        parts = {require_choice("a tag", tag, _PARTS) for tag in (_PARTS if tags is None else tags)}
        if "weights" in parts:
            self._runner.weight_store.reload()
        self._asleep -= parts
        if self._asleep == {"scheduling"} and parts:  # As in vLLM, it resumes with the memory.
            self._asleep.clear()
        return not self._asleep

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep or self._runner.weight_store.stale)

    def weight(self, path: str) -> Any:
        """See `WeightStore.read`."""
        return self._runner.weight_store.read(path)

    def update_weights(self, weights: NewWeights) -> None:
        model = self.capacity.footprint
        update = checked_update(
            weights, model.config, model.formats, model.dtype, self.options.hf_overrides
        )
        with self.exclusive(needs=["weights"]):
            if update.formats != model.formats:
                self._change_formats(update.formats)
            self.reset_prefix_cache()
            loading = update.weights(self.setup.mesh, model.native)
            self._runner.weight_store.replace(update.pieces, loading)

    def _change_formats(self, formats: Formats) -> None:
        footprint = replace(self.capacity.footprint, formats=formats)
        capacity = replace(self.capacity, footprint=footprint)
        if not capacity.fits:
            raise DoesNotFit(
                f"in float32 the new weights need {-capacity.spare_bytes:,} bytes more than the "
                "engine has left; convert them to bfloat16, or make an LLM with a lower "
                "num_gpu_blocks_override"
            )
        if self.setup.kernels.gpu:  # This refuses weights for which the kernels fail their check.
            choose_kernels(self.options.kernels, footprint, promise=True)
        self._runner.change_formats(capacity)

    def warm_up(self) -> None:
        with self.exclusive():
            self._load_vocabulary()
            self._runner.warm_up(self._loop.choices)

    def warm_up_in_background(self) -> Future[None]:
        with self.exclusive():
            self._load_vocabulary()
            return self._runner.warm_up_in_background(self._ks)

    def _load_vocabulary(self) -> None:
        """If it cannot be loaded, only the requests that have a constraint need to be told."""
        with suppress(InputError, ImportError):
            self._vocabulary.load()

    def close(self) -> None:
        self._loop.clear()
        self._runner.close()

    # Experiments. None of them can change a request's output.

    def overriding(
        self,
        *,
        k: Drafts | None = None,
        script: Script | None = None,
        run_ahead: bool | None = None,
    ) -> AbstractContextManager[None]:
        """Change how steps are taken until the block ends. Blocks may be nested.

        `script` replaces the drafter's drafts. While the loop runs ahead, it is called before the
        sequence's previous step has been read; `run_ahead=False` lets it see every token.
        """
        return self._loop.overriding(k, script, run_ahead)

    def preempt(self, seq: RequestSequence) -> None:
        """Take a running sequence's slot and pages, as a full pool would."""
        self._loop.scheduler.preempt(seq)

    def padded(
        self, rows: int | None = None, blocks: int | None = None
    ) -> AbstractContextManager[None]:
        """Pad decodes to `rows` and prefills to `blocks`, by default the largest sizes."""
        return self._runner.padded(rows, blocks)

    def decode_size(self, count: int) -> int:
        """The size of the smallest program for a decode of `count` sequences."""
        return self._runner.decode_size(count)

    def prefill_size(self, count: int) -> int:
        """The size of the smallest program for a prefill of `count` blocks."""
        return self._runner.prefill_size(count)

    def compile(self, prefills: Iterable[int], decodes: Iterable[tuple[int, int]]) -> None:
        """Compile prefills, given by their blocks, and decodes, given by (rows, drafts)."""
        programs = [Program(blocks) for blocks in prefills]
        programs += [Program(rows, k) for rows, k in decodes]
        self._runner.compile(programs)

    def decode_hlo(self, rows: int, k: int) -> str:
        """The optimised HLO of a decode program."""
        return self._runner.lower(Program(rows, k)).compile().as_text() or ""

    def probe(
        self, program: Callable[..., tuple[State, Any]], seq: RequestSequence, drafts: Sequence[int]
    ) -> Any:
        """From a script, run a program on a `DecodeBatch` of one sequence with these drafts.

        The program may write only the head's provisional KV entries.
        """
        batch = self._runner.decode_batch([seq], len(drafts), {0: drafts}, size=1)
        return self._runner.run(program, batch)

    def probe_running(self, program: Callable[..., tuple[State, Any]], k: int) -> Any:
        """With no step in flight, run a program on a `DecodeBatch` of all the running sequences.

        The program must leave a state from which the next step gives the same results.
        """
        seqs, script = self._loop.scheduler.running, self._loop.script
        scripts = {row: script(seq)[:k] for row, seq in enumerate(seqs)} if script else {}
        return self._runner.run(program, self._runner.decode_batch(seqs, k, scripts, len(seqs)))
