"""`Oracle` holds the checkpoint that outputs are judged against."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtp_jax.config import Mixture
from mtp_jax.engine.build import build_scorer, sized_for_scoring
from mtp_jax.engine.options import Options
from mtp_jax.engine.scoring import Scorer
from mtp_jax.errors import CheckpointError, InputError, require_choice
from mtp_jax.oracle.imitation import PRECISIONS
from mtp_jax.oracle.judge import Judgement, judge
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.reading import Reader
from mtp_jax.oracle.rescoring import rescore
from mtp_jax.oracle.scored_output import ScoredOutput
from mtp_jax.utils.progress import progress_bar

DEFAULT_OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
}
"""Where the engine's options differ from their usual defaults when it serves as a reference."""


class Oracle:
    """Reads and judges outputs. It loads the weights on first use, so bad input fails quickly.

    Args:
        options: Options of `LLM`.
        engine_dtype: The type that the engine under test computes in.
        sampling: Sampling parameters for rows that do not state their own.
        prompt: The user's message, for rows that have no prompt.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        engine_dtype: str,
        sampling: Mapping[str, Any],
        prompt: str | None = None,
    ) -> None:
        self.engine_dtype = require_choice("engine_dtype", engine_dtype, PRECISIONS)
        self.options = Options(**DEFAULT_OPTIONS | dict(options))
        if self.options.dtype != "float32":
            raise InputError(
                "the oracle always runs in float32; give the other engine's type as engine_dtype"
            )
        self.reader = Reader(self.options, sampling, prompt)
        self._scorer: Scorer | None = None

    def scorer(self, outputs: Sequence[Output]) -> Scorer:
        """Return a scorer with room for the longest of `outputs`, loading one if necessary."""
        longest = max((output.length for output in outputs), default=1)
        if self._scorer is None or self._scorer.capacity.max_model_len < longest:
            self._scorer = None  # This frees its memory before the next one is loaded.
            options = sized_for_scoring(self.options, longest, self.reader.limit)
            self._scorer = build_scorer(options)
        return self._scorer

    def judge(self, outputs: Sequence[Output], baseline: Sequence[Output] = ()) -> Judgement:
        scored = self.score([*outputs, *baseline])
        count = sum(1 for output in outputs if output.tokens)
        return self.judge_scored(outputs, scored[:count], scored[count:])

    def judge_scored(
        self,
        outputs: Sequence[Output],
        scored: Sequence[ScoredOutput],
        baseline: Sequence[ScoredOutput],
    ) -> Judgement:
        """Judge outputs that `score` has already been run on."""
        is_moe = any(isinstance(mlp, Mixture) for mlp in self.reader.config.mlps)
        return judge(outputs, scored, baseline, self.reader.frontend, is_moe)

    def score(self, outputs: Sequence[Output]) -> list[ScoredOutput]:
        """Run the model over the outputs, leaving out those that have no tokens."""
        outputs = [output for output in outputs if output.tokens]
        mantissa_bits, _ = PRECISIONS[self.engine_dtype]
        logprob_rtol = 2.0 ** -(1 + mantissa_bits)
        scored = []
        with progress_bar("Scoring", sum(output.length for output in outputs)) as advance:
            all_evidence = rescore(self.scorer(outputs), outputs, self.engine_dtype)
            for output, evidence in zip(outputs, all_evidence, strict=True):
                if not np.isfinite(evidence.raw_logprob).all():
                    raise CheckpointError(f"our own logits for output {output.id!r} are not finite")
                scored.append(ScoredOutput(output, evidence, logprob_rtol))
                advance(output.length)
        return scored
