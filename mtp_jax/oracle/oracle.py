"""A checkpoint that judges outputs. Its weights are loaded once the input has been checked."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtp_jax.config import Mixture
from mtp_jax.engine.engine import Engine
from mtp_jax.errors import CheckpointError, require_choice
from mtp_jax.oracle.case import Case
from mtp_jax.oracle.imitation import PRECISIONS
from mtp_jax.oracle.judge import Judgement, judge
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.reading import Reader
from mtp_jax.oracle.rescoring import rescore, scoring_engine, scoring_options
from mtp_jax.utils.progress import progress_bar


class Oracle:
    def __init__(
        self,
        options: Mapping[str, Any],
        engine_dtype: str,
        sampling: Mapping[str, Any],
        prompt: str | None = None,
    ) -> None:
        self.engine_dtype = require_choice("engine_dtype", engine_dtype, PRECISIONS)
        self.options = scoring_options(dict(options))
        self.reader = Reader(self.options, sampling, prompt)
        self._engine: Engine | None = None

    def engine(self, outputs: Sequence[Output]) -> Engine:
        longest = max((x.length for x in outputs), default=1)
        if self._engine is None or self._engine.runner.capacity.max_model_len < longest:
            self._engine = None  # Its memory goes first.
            self._engine = scoring_engine(self.options, longest, self.reader.limit)
        return self._engine

    def judge(self, outputs: Sequence[Output], baseline: Sequence[Output] = ()) -> Judgement:
        cases = self.cases([*outputs, *baseline])
        own = sum(bool(x.tokens) for x in outputs)
        return self.ruling_on(outputs, cases[:own], cases[own:])

    def ruling_on(
        self, outputs: Sequence[Output], cases: Sequence[Case], baseline: Sequence[Case]
    ) -> Judgement:
        mixture = any(isinstance(mlp, Mixture) for mlp in self.reader.config.mlps)
        return judge(outputs, cases, baseline, self.reader.frontend, mixture)

    def cases(self, outputs: Sequence[Output]) -> list[Case]:
        outputs = [x for x in outputs if x.tokens]
        cases = []
        rounding = 2.0 ** -(1 + PRECISIONS[self.engine_dtype][0])
        with progress_bar("Scoring", sum(x.length for x in outputs)) as advance:
            weighed = rescore(self.engine(outputs), outputs, self.engine_dtype)
            for output, evidence in zip(outputs, weighed, strict=True):
                if not np.isfinite(evidence.raw).all():
                    raise CheckpointError(f"our own logits for output {output.id!r} are not finite")
                cases.append(Case(output, evidence, rounding))
                advance(output.length)
        return cases
