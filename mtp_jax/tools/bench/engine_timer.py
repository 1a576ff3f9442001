"""Times the engine's prefill and its greedy decoding."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from typing import Any

from mtp_jax.drafters.auto import Drafts
from mtp_jax.drafters.shortlist import ShortlistDrafter
from mtp_jax.errors import InputError
from mtp_jax.limits import pages_for
from mtp_jax.llm import LLM, engine_of
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.bench.experts_read import ExpertCounter
from mtp_jax.tools.bench.profile import KernelTime, time_by_kernel, tracing
from mtp_jax.tools.bench.simulated_acceptance import SimulatedDrafts
from mtp_jax.tools.bench.timing import Timing

Prompts = Sequence[list[int]]
COMMON_TOKENS = 8192
"""By default random text uses only ids below this. Like most English, it then stays within the
shortlist that drafts come from."""


class EngineTimer:
    """Drives an idle `LLM` through its public step loop, and leaves it idle."""

    def __init__(self, llm: LLM, common_tokens: int = COMMON_TOKENS) -> None:
        self._llm = llm
        self._engine = engine_of(llm)
        self._vocab_size = self._engine.frontend.vocab_size
        self._answers: dict[tuple[int, ...], list[int]] = {}
        self._logit_bias = None
        if self._engine.options.load_format == "dummy" and common_tokens < self._vocab_size:
            # Random weights would choose rare tokens all the time, which no real text does.
            self._logit_bias = dict.fromkeys(range(common_tokens), 100.0)

    def compile(
        self, prefill_tokens: int, batches: Sequence[Prompts], drafts: Sequence[Drafts]
    ) -> None:
        """Compile, in parallel, the programs that `prefill` and `decode` will run for this work."""
        blocks_per_step = self._engine.capacity.blocks_per_step
        blocks = pages_for(prefill_tokens)
        last_step_blocks = blocks % blocks_per_step or blocks_per_step
        prefill_sizes = {self._engine.prefill_size(count) for count in (blocks, last_step_blocks)}
        prefill_sizes.update(self._prefill_size(prompts) for prompts in batches)
        decode_sizes = {self._decode_size(prompts) for prompts in batches}
        ks = {k for setting in drafts for k in self._engine.setup.drafting.choices(setting)}
        self._engine.compile(sorted(prefill_sizes), product(sorted(decode_sizes), sorted(ks)))

    def prefill(self, prompt: list[int]) -> Timing:
        """Time one prompt up to its first token, with an empty prefix cache."""
        self._llm.reset_prefix_cache()
        start = time.perf_counter()
        self._llm.generate({"prompt_token_ids": prompt}, self.greedy(1), use_tqdm=False)
        return Timing(len(prompt), time.perf_counter() - start)

    def decode(
        self,
        prompts: Prompts,
        k: Drafts,
        steps: int,
        acceptance: float | None,
        around_steps: AbstractContextManager | None = None,
    ) -> Timing:
        """Time `steps` decode steps of a batch. The prompts' prefill is not counted.

        With `acceptance`, the drafter runs but its drafts are replaced by simulated ones.
        `around_steps` is a context that encloses just the timed steps.
        """
        with self._decoding(prompts, k, steps, acceptance), around_steps or nullcontext():
            return self._time_steps(len(prompts), steps)

    def experts_read(
        self, prompts: Prompts, k: int, steps: int, acceptance: float | None
    ) -> float | None:
        """The mean number of a layer's experts that a step of `decode` reads, if there are any."""
        mixture = self._engine.capacity.footprint.config.mixture
        if mixture is None:
            return None
        counter = ExpertCounter(mixture)
        with self._decoding(prompts, k, steps, acceptance):
            for _ in range(steps):
                self._engine.probe_running(counter.program, k)
                self._llm.step()
        return counter.mean()

    @contextmanager
    def _decoding(
        self, prompts: Prompts, k: Drafts, steps: int, acceptance: float | None
    ) -> Iterator[None]:
        """Inside the block every prompt has been prefilled, and is ready to take `steps` steps."""
        request_ids = [str(index) for index in range(len(prompts))]
        with self._engine.padded(self._decode_size(prompts), self._prefill_size(prompts)):
            script = None
            if acceptance is not None and k:
                self._generate_answers(
                    prompts, self._engine.capacity.footprint.most_drafts(k), steps
                )
                script = SimulatedDrafts(self._answers, acceptance, steps, self._vocab_size)
            # Without running ahead, no step is in flight when the clock starts or when it stops.
            with self._engine.overriding(k=k, script=script, run_ahead=False):
                try:
                    self._start_requests(request_ids, prompts)
                    yield
                finally:
                    for request_id in request_ids:
                        self._llm.abort_request(request_id)

    def profile(
        self, prompts: Prompts, k: int, steps: int, acceptance: float | None
    ) -> list[KernelTime]:
        """Run `decode` under XLA's profiler, and return a step's time by kernel."""
        traces: list[Any] = []
        self.decode(prompts, k, steps, acceptance, tracing(traces))
        hlo = self._engine.decode_hlo(self._decode_size(prompts), k)
        return time_by_kernel(traces[0], hlo, steps, self._engine.setup.kernels.gpu)

    def greedy(self, max_tokens: int | None) -> SamplingParams:
        """Return the sampling parameters of every timed request."""
        return SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logit_bias=self._logit_bias
        )

    def _decode_size(self, prompts: Prompts) -> int:
        """Every decode of a trial is padded to this many rows, so it needs only one program."""
        return self._engine.decode_size(len(prompts))

    def _prefill_size(self, prompts: Prompts) -> int:
        """The untimed prefills of a decode trial are padded to this many blocks.

        A GPU uses the largest size, whose program `prefill` is likely to need as well.
        """
        if self._engine.setup.kernels.gpu:
            return self._engine.capacity.blocks_per_step
        return self._engine.prefill_size(_total_blocks(prompts))

    def _start_requests(self, request_ids: list[str], prompts: Prompts) -> None:
        """Add the requests, and step until each has produced its first token or failed."""
        for request_id, prompt in zip(request_ids, prompts, strict=True):
            self._llm.add_request(request_id, {"prompt_token_ids": prompt}, self.greedy(None))
        waiting = set(request_ids)
        while waiting:
            waiting -= {result.request_id for result in self._llm.step()}

    def _time_steps(self, batch: int, steps: int) -> Timing:
        before = self._llm.stats()
        start = time.perf_counter()
        with self._engine.overriding(run_ahead=True):
            for _ in range(steps - 1):
                self._llm.step()
        results = self._llm.step()
        seconds = time.perf_counter() - start
        after = self._llm.stats()
        if after.running < batch:
            raise InputError(
                f"not all {batch} requests ran for {steps} steps: either the logits are NaN, or "
                "--max-model-len or the KV pool is too small"
            )
        tokens = [token for result in results for token in result.outputs[0].token_ids]
        return Timing(
            after.generated_tokens - before.generated_tokens, seconds, self._unlisted(tokens)
        )

    def _unlisted(self, tokens: list[int]) -> float | None:
        """The share of these tokens that lie outside the drafter's shortlist, if it has one."""
        drafter = self._engine.setup.drafting.drafter
        if not isinstance(drafter, ShortlistDrafter):
            return None
        return sum(token >= drafter.size for token in tokens) / len(tokens)

    def _generate_answers(self, prompts: Prompts, k: int, steps: int) -> None:
        """Find the tokens that follow each prompt, as far as `steps` steps with `k` drafts go.

        Drafts cannot change the output, so one run without them serves for every k.
        """
        # The first requests already decode while the later ones are prefilled.
        prefill_steps = _total_blocks(prompts) // self._engine.capacity.blocks_per_step + 1
        length = (steps + prefill_steps) * (k + 1)
        if all(len(self._answers.get(tuple(prompt), ())) >= length for prompt in prompts):
            return
        batch = [{"prompt_token_ids": prompt} for prompt in prompts]
        with self._engine.overriding(k=0):
            results = self._llm.generate(batch, self.greedy(length), use_tqdm=False)
        for result in results:
            self._answers[tuple(result.prompt_token_ids)] = list(result.outputs[0].token_ids)


def _total_blocks(prompts: Prompts) -> int:
    return sum(pages_for(len(prompt)) for prompt in prompts)
