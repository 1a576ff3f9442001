"""The engine and transformers. Each method does its work once, greedily, and times it."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import jax

from mtp_jax.drafters.auto import Drafts, choices
from mtp_jax.engine.programs import jitted
from mtp_jax.engine.request import Sample
from mtp_jax.errors import InputError, missing_extra
from mtp_jax.limits import MAX_DRAFTS, pages_for
from mtp_jax.llm import LLM
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.tools.bench.profile import KernelTime, time_by_kernel, tracing

Prompts = Sequence[list[int]]
COMMON_TOKENS = 8192
"""Random text keeps to the ids below this, as real text mostly keeps to the drafts' shortlist."""


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


def right_drafts(acceptance: float, steps: int, skip: int) -> Iterator[int]:
    """How many drafts are right at each step, if each is so with the probability `acceptance`.

    Evenly spaced quantiles, in a mixed order, give any `steps` in a row the mean of many.
    """
    order = sorted(range(steps), key=lambda step: step * 0.618034 % 1)
    for turn in islice(cycle(order), skip, None):
        yield sum((turn + 0.5) / steps < acceptance**depth for depth in range(1, MAX_DRAFTS + 1))


class Ours:
    """The engine, driven through its public step loop."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._engine = llm._engine
        self._answers: dict[tuple[int, ...], list[int]] = {}
        # Random weights would choose rare tokens all the time, which no text does.
        common = range(min(COMMON_TOKENS, self._engine.frontend.vocab_size))
        self._bias = dict.fromkeys(common, 100.0) if llm._options.load_format == "dummy" else None

    def prefill(self, prompt: list[int]) -> Timing:
        self._llm.reset_prefix_cache()
        start = time.perf_counter()
        self._llm.generate({"prompt_token_ids": prompt}, self._greedy(1), use_tqdm=False)
        return Timing(len(prompt), time.perf_counter() - start)

    def compile(
        self, prefill_tokens: int, batches: Sequence[Prompts], drafts: Sequence[Drafts]
    ) -> None:
        """Compile, side by side, what `prefill` and `decode` will run for such work."""
        runner = self._engine.runner
        most = runner.capacity.blocks_per_step
        blocks = pages_for(prefill_tokens)
        prefills = {runner.prefill_size(count) for count in (blocks, blocks % most or most)}
        prefills.update(self._sizes(prompts)[1] for prompts in batches)
        rows = {self._sizes(prompts)[0] for prompts in batches}
        ks = {k for one in drafts for k in choices(one)}
        runner.compile(sorted(prefills), product(sorted(rows), sorted(ks)))

    def decode(
        self,
        prompts: Prompts,
        k: Drafts,
        steps: int,
        acceptance: float | None,
        watch: AbstractContextManager | None = None,
    ) -> Timing:
        """With `acceptance`, the head runs but each draft is right with that probability.

        The steps that are timed run inside `watch`.
        """
        engine = self._engine
        with engine.runner.padded(*self._sizes(prompts)):
            try:
                if acceptance is not None and k:
                    self._learn_answers(prompts, max(choices(k)), steps)
                    engine.script = self._script(acceptance, steps)
                engine.k = k
                return self._timed_steps(prompts, steps, watch or nullcontext())
            finally:
                engine.script = None
                engine.runs_ahead = True
                for index in range(len(prompts)):
                    self._llm.abort_request(str(index))

    def profile(
        self, prompts: Prompts, k: int, steps: int, acceptance: float | None
    ) -> list[KernelTime]:
        traces: list[Any] = []
        self.decode(prompts, k, steps, acceptance, tracing(traces))
        runner = self._engine.runner
        batch = runner.decode_batch([], k, {}, runner.decode_size(len(prompts)))
        lowered = jitted.decode.lower(runner.setup, runner.weights, runner.state, batch)
        return time_by_kernel(
            traces[0], lowered.compile().as_text(), steps, runner.setup.kernels.gpu
        )

    def _sizes(self, prompts: Prompts) -> tuple[int, int]:
        """The one decode and the one prefill that a trial runs, so that few need compiling.

        The prefill is not timed. A GPU takes the largest, which `prefill` is likely to need too.
        """
        runner = self._engine.runner
        blocks = sum(pages_for(len(prompt)) for prompt in prompts)
        if runner.setup.kernels.gpu:
            blocks = runner.capacity.blocks_per_step
        return runner.decode_size(len(prompts)), runner.prefill_size(blocks)

    def _timed_steps(self, prompts: Prompts, steps: int, watch: AbstractContextManager) -> Timing:
        llm = self._llm
        engine = self._engine
        for index, prompt in enumerate(prompts):
            llm.add_request(str(index), {"prompt_token_ids": prompt}, self._greedy(None))
        samples = [request.samples[0] for request in engine.requests.values()]
        engine.runs_ahead = False  # So that no step is under way as the clock starts.
        while not all(sample.token_ids or sample.finish_reason for sample in samples):
            llm.step()
        before = sum(len(sample.token_ids) for sample in samples)
        with watch:
            start = time.perf_counter()
            for step in range(steps):
                engine.runs_ahead = step + 1 < steps
                llm.step()
            seconds = time.perf_counter() - start
        if len(engine.scheduler.running) < len(samples):
            raise InputError(
                f"{len(samples)} requests did not all run for {steps} steps: the logits are "
                "NaN, or --max-model-len or the KV pool is too small"
            )
        return Timing(sum(len(sample.token_ids) for sample in samples) - before, seconds)

    def _learn_answers(self, prompts: Prompts, k: int, steps: int) -> None:
        """Drafts cannot change an answer, so one run tells which drafts are right in any other."""
        blocks = sum(pages_for(len(prompt)) for prompt in prompts)
        length = (steps + blocks // self._engine.runner.capacity.blocks_per_step + 1) * (k + 1)
        if any(len(self._answers.get(tuple(prompt), ())) < length for prompt in prompts):
            self._engine.k = 0
            batch = [{"prompt_token_ids": prompt} for prompt in prompts]
            for result in self._llm.generate(batch, self._greedy(length), use_tqdm=False):
                self._answers[tuple(result.prompt_token_ids)] = result.outputs[0].token_ids

    def _script(self, acceptance: float, steps: int) -> Callable[[Sample], list[int]]:
        runs: dict[Sample, Iterator[int]] = {}
        latest: dict[Sample, int] = {}

        def drafts(sample: Sample) -> list[int]:
            # The loop runs a step ahead of what it has read, and we know what that step accepts.
            in_flight = min(latest.get(sample, 0) + 1, sample.unread)
            right = next(runs.setdefault(sample, right_drafts(acceptance, steps, len(runs))))
            latest[sample] = right
            answer = self._answers[tuple(sample.prompt)]
            coming = answer[len(sample.token_ids) + in_flight :][:MAX_DRAFTS] + [0] * MAX_DRAFTS
            return [
                (token + (depth >= right)) % self._engine.frontend.vocab_size
                for depth, token in enumerate(coming[:MAX_DRAFTS])
            ]

        return drafts

    def _greedy(self, max_tokens: int | None) -> SamplingParams:
        return SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, logit_bias=self._bias
        )


class Transformers:
    """The forward pass with its cache, in a bare loop that spares it `generate`'s overhead."""

    def __init__(self, folder: Path, dtype: str, random: bool) -> None:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise missing_extra("--transformers", "transformers", error) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        models = transformers.AutoModelForCausalLM
        kind = getattr(torch, dtype)
        if random:
            config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
            model = models.from_config(config, dtype=kind)
        else:
            model = models.from_pretrained(folder, dtype=kind)
        device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        self._torch = torch
        self._model = model.to(device).eval()
        self.version: str = transformers.__version__

    def prefill(self, prompt: list[int]) -> Timing:
        start = time.perf_counter()
        self._forward([prompt], None)
        return Timing(len(prompt), time.perf_counter() - start)

    def decode(self, prompts: Prompts, steps: int) -> Timing:
        shortest = min(map(len, prompts))
        tokens, cache = self._forward([prompt[-shortest:] for prompt in prompts], None)
        start = time.perf_counter()
        for _ in range(steps):
            tokens, cache = self._forward(tokens, cache)
        return Timing(steps * len(prompts), time.perf_counter() - start)

    def _forward(self, tokens: Prompts, cache: Any) -> tuple[Prompts, Any]:
        with self._torch.inference_mode():
            ids = self._torch.tensor(tokens, device=self._model.device)
            out = self._model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            return out.logits.argmax(-1).tolist(), out.cache
