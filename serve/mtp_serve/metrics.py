"""Prometheus metrics under vLLM's names."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mtp_jax import RequestOutput, SamplingParams, Stats

_SECONDS = [float(f"{x}e{power}") for power in range(-3, 4) for x in (1, 1.5, 2.5, 4, 5, 7.5)]
_COUNTS = [x * 10**power for power in range(7) for x in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two steps that gave a request tokens.",
    "request_time_per_output_token_seconds": "A request's decoding time, over its tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "How long a request waited for a slot.",
    "request_prefill_time_seconds": "From when a request got a slot to its first token.",
    "request_decode_time_seconds": "From a request's first token to its last.",
    "request_inference_time_seconds": "From when a request got a slot to its last token.",
    "request_prompt_tokens": "Tokens in a prompt.",
    "request_generation_tokens": "Tokens in a sample.",
    "request_max_num_generation_tokens": "Tokens in a request's longest sample.",
    "request_params_n": "A request's n.",
    "request_params_max_tokens": "A request's max_tokens.",
    "iteration_tokens_total": "Tokens generated in a step, and of the prompts that it finished.",
}
_COUNTERS = {  # With the field of `Stats` that each one shows.
    "num_preemptions": ("preemptions", "Samples set aside, to be recomputed later."),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts, cached or not."),
    "prompt_tokens_cached": ("cached_tokens", "Tokens of prompts that were not read again."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens looked for in the prefix cache."),
    "prefix_cache_hits": ("cached_tokens", "Tokens found in the prefix cache."),
    "spec_decode_num_drafts": (
        "drafts",
        "Decode steps that had drafts, counted for each sequence.",
    ),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens drafted."),
}


@dataclass
class Timeline:
    """When a request arrived, was handed to the engine, and had its first and latest tokens."""

    params: SamplingParams
    arrived: float
    first: float | None = None
    latest: float | None = None
    is_corrupted: bool = False

    def __post_init__(self) -> None:
        self.added = time.monotonic()
        self.lengths = [0] * self.params.n  # Of each sample so far.
        self.endings: dict[int, str] = {}  # The finish reason of each sample that has one.


class Metrics:
    """The server's metrics. The engine's thread writes them, and a scrape never waits for it."""

    def __init__(self, model: str, stats: Stats) -> None:
        self.registry = CollectorRegistry()
        self.stats = stats
        self._labels = {"model_name": model, "engine": "0"}
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                about,
                self._labels,
                registry=self.registry,
                buckets=_SECONDS if name.endswith("seconds") else _COUNTS,
            ).labels(**self._labels)
            for name, about in _HISTOGRAMS.items()
        }
        labels = [*self._labels, "finished_reason"]
        ends = Counter("vllm:request_success", "Samples ended.", labels, registry=self.registry)
        self._ends = {
            reason: ends.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }
        self._corrupted = Counter(
            "vllm:corrupted_requests",
            "Requests with NaN logits.",
            self._labels,
            registry=self.registry,
        ).labels(**self._labels)
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def update(self, stats: Stats) -> None:
        """Take the engine's latest statistics."""
        before = self.stats
        self.stats = stats
        if tokens := _tokens(stats) - _tokens(before):
            self._observe(iteration_tokens_total=tokens)

    def stepped(self, timeline: Timeline, now: float) -> None:
        """Record that a step gave a request new tokens."""
        if timeline.latest is None:
            timeline.first = now
            self._observe(time_to_first_token_seconds=now - timeline.arrived)
        else:
            self._histograms["inter_token_latency_seconds"].observe(now - timeline.latest)
        timeline.latest = now

    def advanced(self, timeline: Timeline, delta: RequestOutput) -> None:
        for out in delta.outputs:
            timeline.lengths[out.index] += len(out.token_ids)
            if out.finish_reason:
                timeline.endings[out.index] = out.finish_reason
            timeline.is_corrupted |= bool(out.error) and out.stop_reason != "constraint"

    def aborted(self, timeline: Timeline, whole: RequestOutput) -> None:
        """Record a request that was aborted, given all of its output."""
        timeline.lengths = [len(out.token_ids) for out in whole.outputs]
        timeline.endings = {out.index: str(out.finish_reason) for out in whole.outputs}
        self.finished(timeline, whole)

    def finished(self, timeline: Timeline, result: RequestOutput) -> None:
        """Record a request that has ended. Its samples' lengths and endings are in `timeline`."""
        for index, reason in timeline.endings.items():
            self._ends[reason].inc()
            self._observe(request_generation_tokens=timeline.lengths[index])
        self._corrupted.inc(timeline.is_corrupted)
        longest = max(timeline.lengths)
        self._observe(
            e2e_request_latency_seconds=time.monotonic() - timeline.arrived,
            request_prompt_tokens=len(result.prompt_token_ids),
            request_max_num_generation_tokens=longest,
            request_params_n=timeline.params.n,
            request_params_max_tokens=timeline.params.max_tokens,
        )
        if timeline.first is not None and timeline.latest is not None:
            started = timeline.added + (result.queued_seconds or 0)
            decoding = timeline.latest - timeline.first
            self._observe(
                request_queue_time_seconds=started - timeline.arrived,
                request_prefill_time_seconds=timeline.first - started,
                request_decode_time_seconds=decoding,
                request_inference_time_seconds=timeline.latest - started,
                request_time_per_output_token_seconds=decoding / max(longest - 1, 1),
            )

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that come straight from `Stats`. Prometheus calls this on a scrape."""
        stats = self.stats
        usage = 1 - stats.free_pages / stats.pages
        accepted = "spec_decode_num_accepted_tokens"
        for name, about, value in (
            ("num_requests_running", "Samples that hold a slot.", stats.running),
            ("num_requests_waiting", "Samples that wait for a slot.", stats.waiting),
            ("kv_cache_usage_perc", "The fraction of KV pages in use.", usage),
        ):
            yield self._family(GaugeMetricFamily, name, about, value)
        for name, (source, about) in _COUNTERS.items():
            yield self._family(CounterMetricFamily, name, about, getattr(stats, source))
        counts = stats.accepted_by_position
        yield self._family(CounterMetricFamily, accepted, "Drafts accepted.", sum(counts))
        by_position = CounterMetricFamily(
            f"vllm:{accepted}_per_pos", "Drafts accepted.", labels=[*self._labels, "position"]
        )
        for position, count in enumerate(counts):
            by_position.add_metric([*self._labels.values(), str(position)], count)
        yield by_position

    def _family(self, kind: type, name: str, about: str, value: float) -> Metric:
        family = kind(f"vllm:{name}", about, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def _observe(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._histograms[name].observe(value)


def _tokens(stats: Stats) -> int:
    return stats.prompt_tokens - stats.cached_tokens + stats.generated_tokens
