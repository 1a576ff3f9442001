"""Runs the frozen target model on the corpus, to get hidden states for a drafter to learn on."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import Float32

from mtp_jax.engine.custom_programs import PrefillBatch, prefill_with_layers
from mtp_jax.engine.scoring import Blocks, Scorer
from mtp_jax.training.corpus import Corpus, Span
from mtp_jax.training.examples import Example
from mtp_jax.training.head_loss import Packed

# Prefill gives the same bits in any batch, so caching its hidden states cannot change a result.
_CACHE_BYTES = 4 << 30


class Teacher:
    def __init__(self, scorer: Scorer, corpus: Corpus) -> None:
        self._scorer = scorer
        self._corpus = corpus
        self._hidden_size = scorer.setup.config.hidden_size * (
            1 + len(scorer.setup.drafting.target_layers)
        )
        row_bytes = 4 * corpus.length * self._hidden_size
        self._cached_row = lru_cache(_CACHE_BYTES // row_bytes)(self._row)

    def rows(self, rows: Sequence[Sequence[Span]]) -> Any:
        """Return a `Packed` in host memory whose arrays have a leading axis of these rows."""
        each = [self._cached_row(tuple(spans)) for spans in rows]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *each)

    def _row(self, spans: tuple[Span, ...]) -> Any:
        examples = self._corpus.examples_of(spans)
        length = self._corpus.length
        tokens: Any = np.zeros(length, np.int32)
        positions: Any = np.zeros(length, np.int32)
        emitted: Any = np.zeros(length, bool)
        hidden: Any = np.zeros((length, self._hidden_size), np.float32)
        start = 0
        for example, states in zip(examples, self._hidden_states(examples), strict=True):
            end = start + len(example.tokens)
            tokens[start:end] = example.tokens
            positions[start:end] = range(end - start)
            emitted[start + example.prompt_length : end] = True
            hidden[start : end - 1] = states
            start = end
        return Packed(tokens, positions, emitted, hidden)

    def _hidden_states(self, examples: list[Example]) -> list[Float32[np.ndarray, "_ H"]]:
        """Each example's states but the last, which is not needed because no token follows it."""
        states = []
        prefill = self._with_layers if self._scorer.setup.drafting.target_layers else None
        for group in self._scorer.groups(example.tokens[:-1] for example in examples):
            states += self._scorer.hidden_states(group, [0] * len(group), prefill)
        return states

    def _with_layers(self, blocks: Blocks, batch: PrefillBatch) -> Float32[Array, "N L width"]:
        return self._scorer.run(prefill_with_layers, batch)
