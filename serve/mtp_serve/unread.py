"""The output that the engine's thread has produced and the event loop has yet to send."""

import threading
from dataclasses import dataclass, field, replace

from mtp_jax import CompletionOutput, Logprob, RequestOutput


@dataclass
class _Sample:
    """Several deltas of one sample. The latest has the fields that do not accumulate."""

    latest: CompletionOutput
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)

    def add(self, delta: CompletionOutput) -> None:
        self.latest = delta
        self.texts.append(delta.text)
        self.token_ids += delta.token_ids
        self.logprobs += delta.logprobs or ()

    def merged(self) -> CompletionOutput:
        return replace(
            self.latest,
            text="".join(self.texts),
            token_ids=self.token_ids,
            logprobs=None if self.latest.logprobs is None else self.logprobs,
        )


class Unread:
    """Merges the deltas of one prompt until they are taken. Any thread may use it.

    A client that reads slowly therefore gets fewer and larger chunks, and never delays the engine.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: RequestOutput | None = None
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._samples: dict[int, _Sample] = {}

    def add(self, delta: RequestOutput) -> None:
        with self._lock:
            self._latest = delta
            # Only the first delta has them, but each sample's first chunk repeats them.
            self._prompt_logprobs = self._prompt_logprobs or delta.prompt_logprobs
            for output in delta.outputs:
                if output.index not in self._samples:
                    self._samples[output.index] = _Sample(output)
                self._samples[output.index].add(output)

    def take(self) -> RequestOutput | None:
        """One delta for everything since the previous call. None if nothing has ever been added."""
        with self._lock:
            latest = self._latest
            samples = self._samples
            self._samples = {}
        if latest is None:
            return None
        outputs = [samples[index].merged() for index in sorted(samples)]
        return replace(latest, outputs=outputs, prompt_logprobs=self._prompt_logprobs)
