"""The frozen backbone: the engine's own prefill gives the hidden states that the head learns on."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from mtp_jax.engine.runner import Runner
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.rescoring import hidden_states, seated
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.training.corpus import Corpus, Span
from mtp_jax.training.head_loss import Row

_KEPT_BYTES = 4 << 30  # Prefill gives the same bits in any batch, so keeping them changes nothing.


class Teacher:
    def __init__(self, runner: Runner, corpus: Corpus) -> None:
        self._runner = runner
        self._corpus = corpus
        self._shape = corpus.length, runner.setup.config.hidden_size
        self._row = lru_cache(_KEPT_BYTES // (4 * self._shape[0] * self._shape[1]))(self._read)

    def rows(self, rows: Sequence[Sequence[Span]]) -> Row:
        """Stacked, in host memory."""
        return jax.tree.map(lambda *x: np.stack(x), *(self._row(tuple(row)) for row in rows))

    def _read(self, spans: tuple[Span, ...]) -> Row:
        examples = self._corpus.examples_of(spans)
        runner = self._runner
        outputs = [Output(0, x.tokens[:1], x.tokens[1:], SamplingParams()) for x in examples]
        states = [x for group in seated(runner, outputs) for x in hidden_states(runner, group)]
        tokens, positions = np.zeros((2, self._shape[0]), np.int32)
        at = 0
        emitted = np.zeros(len(tokens), bool)
        hidden = np.zeros(self._shape, np.float32)
        for example, state in zip(examples, states, strict=True):
            end = at + len(example.tokens)
            tokens[at:end] = example.tokens
            positions[at:end] = range(end - at)
            emitted[at + example.given : end] = True
            hidden[at : end - 1] = state  # Nothing follows the last token.
            at = end
        arrays: Any = tokens, positions, emitted, hidden
        return Row(*arrays)
