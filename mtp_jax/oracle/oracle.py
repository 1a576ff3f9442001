"""`Oracle` holds the checkpoint that outputs are judged against."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mtp_jax.config import Mixture
from mtp_jax.engine.build import build_scorer, sized_for_scoring
from mtp_jax.engine.options import Options
from mtp_jax.engine.scoring import Scorer
from mtp_jax.errors import CheckpointError, InputError, require_choice
from mtp_jax.oracle.cause import Cause
from mtp_jax.oracle.coarser_weights import coarsest_scale, with_noise_of
from mtp_jax.oracle.conventions import LLAMA_CPP
from mtp_jax.oracle.diagnosis import diagnose
from mtp_jax.oracle.judge import Judgement, judge
from mtp_jax.oracle.misconfiguration import misconfiguration_of
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.pooled_margins import starts_wrong
from mtp_jax.oracle.reading import Reader
from mtp_jax.oracle.rescoring import rescore
from mtp_jax.oracle.rounding import PRECISIONS, Precision
from mtp_jax.oracle.scored_output import ScoredOutput
from mtp_jax.oracle.unnamed_engine import other_readings
from mtp_jax.utils.progress import progress_bar

DEFAULT_OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
}
"""Where the engine's options differ from their usual defaults when it serves as a reference."""

_LONGEST_WITNESS = 4096  # A longer output that has passed is not scored a second time.
_SUPPLY = (
    "Give the checkpoint that the engine ran as --model, or pass --baseline with its outputs when "
    "speculation is off. Log-probabilities, and more outputs, also tell the two apart."
)


class Oracle:
    """Reads and judges outputs. It loads the weights on first use, so bad input fails quickly.

    Args:
        options: Options of `LLM`. Their `kv_cache_dtype` is that of the engine under test.
        engine_dtype: The type that the engine under test computes in, or "auto".
        sampling: Sampling parameters for rows that do not state their own.
        prompt: The user's message, for rows that have no prompt.
        engine: The name of the engine under test, for rows that do not show it.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        engine_dtype: str,
        sampling: Mapping[str, Any],
        prompt: str | None = None,
        engine: str | None = None,
    ) -> None:
        require_choice("engine_dtype", engine_dtype, ("auto", *PRECISIONS))
        given = Options(**DEFAULT_OPTIONS | dict(options))
        if given.dtype != "float32":
            raise InputError(
                "the oracle always runs in float32; give the other engine's type as engine_dtype"
            )
        self.options = replace(given, kv_cache_dtype="auto")
        self.reader = Reader(self.options, sampling, prompt, engine)
        self._is_stated = engine_dtype != "auto"
        declared = self.reader.declared.precision
        self.precision = Precision(engine_dtype) if self._is_stated else declared
        if given.kv_cache_dtype == "fp8":
            self.precision = self.precision._replace(fp8_cache=True)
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
        """The results are in the order of `outputs`, which may have been read again for them."""
        scored = self.score([*outputs, *baseline])
        count = sum(output.can_be_scored for output in outputs)
        scored_baseline = scored[count:]
        judgement = self._judge(outputs, scored[:count], scored_baseline)
        if judgement.has_misfit:
            judgement = self._under_the_best_engine(judgement, scored_baseline)
        if judgement.has_misfit:
            causes = diagnose(self.scorer(()), self.reader, self.precision, judgement)
            judgement = replace(judgement, diagnosis=causes)
        judgement = judgement.excused(misconfiguration_of(judgement))
        if baseline or judgement.misconfiguration or not (judgement.failed or judgement.pooled):
            return judgement
        return self._allowing_for_quantisation(judgement)

    def judge_scored(
        self,
        outputs: Sequence[Output],
        scored: Sequence[ScoredOutput],
        baseline: Sequence[ScoredOutput],
    ) -> Judgement:
        """Judge outputs that `score` has been run on, without running the model again."""
        judgement = self._judge(outputs, scored, baseline)
        return judgement.excused(misconfiguration_of(judgement))

    def score(
        self, outputs: Sequence[Output], *, coarse_weights: bool = False
    ) -> list[ScoredOutput]:
        """Run the model over the outputs, leaving out those that cannot be scored."""
        outputs = [output for output in outputs if output.can_be_scored]
        precision = self.precision._replace(coarse_weights=coarse_weights)
        scored = []
        with progress_bar("Scoring", sum(output.length for output in outputs)) as advance:
            all_evidence = rescore(self.scorer(outputs), outputs, precision)
            for output, evidence in zip(outputs, all_evidence, strict=True):
                if not np.isfinite(evidence.raw_logprob).all():
                    raise CheckpointError(f"our own logits for output {output.id!r} are not finite")
                scored.append(ScoredOutput(output, evidence, self.precision.stored_error))
                advance(output.length)
        return scored

    def _judge(
        self,
        outputs: Sequence[Output],
        scored: Sequence[ScoredOutput],
        baseline: Sequence[ScoredOutput],
    ) -> Judgement:
        is_moe = any(isinstance(mlp, Mixture) for mlp in self.reader.config.mlps)
        return judge(outputs, scored, baseline, self.reader.frontend, is_moe)

    def _is_vouched_for(self, suspects: Sequence[ScoredOutput]) -> bool:
        """Whether the engine is known to have our weights.

        To state its dtype is to vouch for them, but llama.cpp always reads another file.
        """
        engines = {scored.output.engine.name for scored in suspects}
        is_in_doubt = LLAMA_CPP.name in engines or self.reader.declared.quantises_activations
        return engines == {"mtp-jax"} or (self._is_stated and not is_in_doubt)

    def _allowing_for_quantisation(self, strict: Judgement) -> Judgement:
        """Convict only what quantised weights would not explain, or a replayed fault does."""
        suspects = [failure.scored for failure in strict.failed] or strict.scored
        faults = [cause for cause in strict.diagnosis if cause.is_replayed_fault]
        if self._is_vouched_for(suspects) and (faults or not starts_wrong(suspects)):
            return strict
        if any(cause.moves_every_token for cause in faults):
            return strict
        excuse = f"Quantised weights or activations could explain the misfit. {_SUPPLY}"
        judgement = strict.beside(self._under_coarser_weights(strict), excuse)
        if not judgement.misconfiguration:
            return judgement
        cause = Cause("weights", "possible", "Their noise would explain the misfit.", _SUPPLY)
        return strict if faults else replace(judgement, diagnosis=[cause])

    def _under_coarser_weights(self, strict: Judgement) -> Judgement:
        """Judge again, with the noise of the coarsest weights that the outputs allow."""
        failed = {failure.scored for failure in strict.failed}
        again = [x for x in strict.scored if x in failed or x.output.length <= _LONGEST_WITNESS]
        simulated = self.score([one.output for one in again], coarse_weights=True)
        scale = coarsest_scale(simulated)
        pairs = zip(again, simulated, strict=True)
        noisier = {one: with_noise_of(one, other, scale) for one, other in pairs}
        outputs = [result.output for result in strict.results]
        return self._judge(outputs, [noisier.get(one, one) for one in strict.scored], ())

    def _under_the_best_engine(
        self, first: Judgement, baseline: Sequence[ScoredOutput]
    ) -> Judgement:
        """If the engine is not named, take the conventions under which the fewest outputs fail."""
        best = first
        known = {scored.output: scored for scored in first.scored}
        for changed in other_readings(self.reader, first):
            known |= {scored.output: scored for scored in self.score(list(changed.values()))}
            outputs = [changed.get(result.output, result.output) for result in first.results]
            other = self._judge(outputs, [known[one] for one in outputs if one in known], baseline)
            if (len(other.failed), other.has_misfit) < (len(best.failed), best.has_misfit):
                best = other
            if not best.has_misfit:
                break
        return best
