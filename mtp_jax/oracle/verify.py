"""The public `verify` function, and the `Oracle` that takes outputs from rows to verdicts."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mtp_jax.checkpoint.gguf.names import is_gguf
from mtp_jax.config import Mixture
from mtp_jax.engine.build import build_scorer, sized_for_scoring
from mtp_jax.engine.options import Options
from mtp_jax.engine.scoring import Scorer
from mtp_jax.errors import CheckpointError, InputError, require_choice
from mtp_jax.oracle.diagnosis import diagnose
from mtp_jax.oracle.inputs.files import LocatedRecord, read_records
from mtp_jax.oracle.inputs.outputs import Output, Reader
from mtp_jax.oracle.inputs.request import LLAMA_CPP
from mtp_jax.oracle.report.contents import Report, build_report, counted
from mtp_jax.oracle.scoring.precision import BLOCK_CACHES, PRECISIONS, Declared, Precision
from mtp_jax.oracle.scoring.rescore import ScoredOutput, rescore, work
from mtp_jax.oracle.verdict.coarser_weights import CACHE_LIMIT, coarsest_scale, with_noise_of
from mtp_jax.oracle.verdict.decide import Inquiry, Judgement, judge
from mtp_jax.oracle.verdict.findings import MIN_BASELINE_TOKENS, Fits, run_tests, tolerances
from mtp_jax.oracle.verdict.replay import with_replays
from mtp_jax.oracle.verdict.unnamed_engine import other_readings
from mtp_jax.utils.json_fields import without_nulls
from mtp_jax.utils.progress import progress_bar

DEFAULT_OPTIONS: dict[str, Any] = {
    "dtype": "float32",
    "max_num_seqs": 8,
    "enable_prefix_caching": False,
}
"""Where the engine's options differ from their usual defaults when it serves as a reference."""

_LONGEST_WITNESS = 4096  # A longer output that has passed is not scored a second time.

Records = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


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
        cache = options.get("kv_cache_dtype", "auto")
        cache = require_choice("kv_cache_dtype", cache, ("auto", "fp8", "fp8_e4m3", *BLOCK_CACHES))
        own = {name: value for name, value in options.items() if name != "kv_cache_dtype"}
        given = Options(**DEFAULT_OPTIONS | own)
        if given.dtype != "float32":
            raise InputError(
                "the oracle always runs in float32; give the other engine's type as engine_dtype"
            )
        self.options = given
        self.reader = Reader(self.options, sampling, prompt, engine)
        self._is_stated = engine_dtype != "auto"
        self.declared = Declared.of(self.reader.config, self.reader.folder)
        if engine_dtype in ("int8", "fp4") and not self.declared.has_quantised_weights:
            raise InputError(
                f"engine_dtype {engine_dtype} is for the inputs of quantised matrices, and this "
                "model has none; give the checkpoint that the engine ran"
            )
        self.precision = Precision(engine_dtype) if self._is_stated else self.declared.precision
        if cache != "auto":
            self.precision = self.precision._replace(cache=cache.removesuffix("_e4m3"))
        self._is_moe = any(isinstance(mlp, Mixture) for mlp in self.reader.config.mlps)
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
        scored = self._score([*outputs, *baseline])
        count = sum(output.can_be_scored for output in outputs)
        fits = self._test(outputs, scored[:count], scored[count:])
        if fits.has_misfit:
            fits = self._under_the_best_engine(fits, scored[count:])
        causes = []
        if fits.has_misfit:
            causes = diagnose(self.scorer(()), self.reader, self.precision, fits)
        inquiry = Inquiry(
            fits,
            causes,
            self.reader.frontend,
            has_baseline=bool(baseline),
            has_our_weights=self._has_our_weights(fits.suspects),
            test_as_if_quantised=partial(self._under_coarser_weights, fits),
        )
        return judge(inquiry)

    def _score(
        self, outputs: Sequence[Output], precision: Precision | None = None
    ) -> list[ScoredOutput]:
        """Run the model over the outputs, leaving out those that cannot be scored."""
        outputs = [output for output in outputs if output.can_be_scored]
        precision = precision or self.precision
        scored = []
        with progress_bar("Scoring", work(outputs)) as advance:
            for one in rescore(self.scorer(outputs), outputs, precision, advance):
                if not np.isfinite(one.evidence.raw_logprob).all():
                    name = one.output.id
                    raise CheckpointError(f"our own logits for output {name!r} are not finite")
                scored.append(one)
        return scored

    def _test(
        self,
        outputs: Sequence[Output],
        scored: Sequence[ScoredOutput],
        baseline: Sequence[ScoredOutput],
    ) -> Fits:
        """Replay the seeds that can be, and run the tests."""
        # A baseline of sampled tokens alone does not show how far the engine's logits stray.
        if not baseline or any(one.output.greedy or one.has_logprobs for one in baseline):
            replayed = with_replays(scored, tolerances(scored, baseline, self._is_moe))
            changed = {old.output: new.output for old, new in zip(scored, replayed, strict=True)}
            outputs, scored = [changed.get(output, output) for output in outputs], replayed
        return run_tests(outputs, scored, baseline, self.reader.frontend, self._is_moe)

    def _has_our_weights(self, suspects: Sequence[ScoredOutput]) -> bool:
        """To state an engine's dtype is to vouch for them, but llama.cpp reads another file."""
        engines = {scored.output.engine.name for scored in suspects}
        is_in_doubt = LLAMA_CPP.name in engines or self.declared.quantises_activations
        return engines == {"mtp-jax"} or (self._is_stated and not is_in_doubt)

    def _ran_our_file(self, suspects: Sequence[ScoredOutput]) -> bool:
        """Whether the model is a GGUF file that the replies name, or that the user vouches for."""
        file = self.reader.folder
        names = {PureWindowsPath(str(one.output.row.get("model"))).name for one in suspects}
        return is_gguf(file) and (self._is_stated or names == {file.name})

    def _under_coarser_weights(self, fits: Fits) -> Fits:
        """Test again, with the noise of the coarsest weights that the outputs allow.

        If the engine ran our very file, only its KV cache can be coarser.
        """
        precision, limit = self.precision._replace(coarse_weights=True), math.inf
        if self._ran_our_file(fits.suspects):
            precision, limit = self.precision._replace(cache="q4_0"), CACHE_LIMIT
        failed = {fit.scored for fit in fits.misfits}
        again = [x for x in fits.scored if x in failed or x.output.length <= _LONGEST_WITNESS]
        simulated = self._score([one.output for one in again], precision)
        scale = min(coarsest_scale(simulated), limit)
        pairs = zip(again, simulated, strict=True)
        noisier = {one: with_noise_of(one, other, scale) for one, other in pairs}
        scored = [noisier.get(one, one) for one in fits.scored]
        return run_tests(fits.outputs, scored, (), self.reader.frontend, self._is_moe)

    def _under_the_best_engine(self, first: Fits, baseline: Sequence[ScoredOutput]) -> Fits:
        """If the engine is not named, take the conventions under which the fewest outputs fail."""
        best = first
        known = {scored.output: scored for scored in first.scored}
        for changed in other_readings(self.reader, first):
            known |= {scored.output: scored for scored in self._score(list(changed.values()))}
            outputs = [changed.get(output, output) for output in first.outputs]
            other = self._test(outputs, [known[one] for one in outputs if one in known], baseline)
            if (len(other.misfits), other.has_misfit) < (len(best.misfits), best.has_misfit):
                best = other
            if not best.has_misfit:
                break
        return best


def verify(
    outputs: Records,
    model: str | os.PathLike[str] | None = None,
    *,
    engine_dtype: str = "auto",
    engine: str | None = None,
    baseline: Records | None = None,
    requests: Records | None = None,
    prompt: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Judge another engine's outputs. The result is what `mtp-jax verify --json` writes.

    Args:
        outputs: A file, or its records: rows of token ids or text, or saved replies.
        model: A folder or a hub id. The default is the demo.
        engine_dtype: What the other engine computes in: "bfloat16", "float16" or "float32", or
            "fp8", "int8" or "fp4" for quantised activations. "auto" follows the checkpoint.
        engine: The other engine's name, such as "llama.cpp", for records that do not show it.
        baseline: The same engine's outputs with speculation off, which calibrate the tolerances
            for any other quantisation.
        requests: The input of an OpenAI batch, if `outputs` is the result of one.
        prompt: The user's message, for records that have no prompt.
        settings: Options of `LLM`, and sampling parameters for records that lack them.
    """
    option_names = [field.name for field in fields(Options)]
    options = {name: value for name, value in settings.items() if name in option_names}
    sampling = {name: value for name, value in settings.items() if name not in option_names}
    oracle = Oracle(options | {"model": model}, engine_dtype, sampling, prompt, engine)
    _, report = examine(oracle, outputs, baseline, requests, may_be_plain=prompt is not None)
    given = {"model": model, "engine_dtype": engine_dtype, "engine": engine, "baseline": baseline}
    given |= {"requests": requests, "prompt": prompt, **settings}
    named = (f"{name}={_brief(value)}" for name, value in without_nulls(given).items())
    return report | {"command": f"mtp_jax.verify({', '.join([_brief(outputs), *named])})"}


def _brief(argument: object) -> str:
    """Records are left out, since they may be long and private."""
    if isinstance(argument, os.PathLike):
        argument = os.fspath(argument)
    return repr(argument) if isinstance(argument, str | int | float) else "..."


def examine(
    oracle: Oracle,
    source: Records,
    baseline: Records | None,
    requests: Records | None,
    *,
    may_be_plain: bool,
) -> tuple[Judgement, Report]:
    """Read and judge the outputs. With `may_be_plain`, a file of plain text is one output."""
    request_records = [] if requests is None else _records(requests, "requests")
    output_records = _records(source, "outputs", may_be_plain=may_be_plain)
    outputs, errors = oracle.reader.outputs([*request_records, *output_records])
    if not outputs:
        name = source if isinstance(source, str | os.PathLike) else "the input"
        raise InputError(errors[0] if errors else f"{name} holds no output")
    judgement = oracle.judge(outputs, read_baseline(oracle, baseline, request_records))
    warnings = []
    if errors:
        warnings.append(f"Skipped {counted(len(errors), 'record')}. For example, {errors[0]}")
    return judgement, build_report(judgement, oracle.reader, oracle.precision, warnings)


def read_baseline(
    oracle: Oracle, source: Records | None, requests: Iterable[LocatedRecord] = ()
) -> list[Output]:
    """Read the outputs that the same engine gave with speculation off, if there are any."""
    if source is None:
        return []
    outputs, _ = oracle.reader.outputs([*requests, *_records(source, "baseline")])
    count = sum(len(output.tokens) for output in outputs)
    if count < MIN_BASELINE_TOKENS:
        raise InputError(f"a baseline needs {MIN_BASELINE_TOKENS} tokens, and this has {count}")
    return outputs


def _records(source: Records, name: str, *, may_be_plain: bool = False) -> list[LocatedRecord]:
    if isinstance(source, str | os.PathLike):
        return read_records(Path(source), may_be_plain=may_be_plain)
    if not isinstance(source, Iterable):
        raise InputError(f"{name} must be a file or a list of dicts, not {source!r:.60}")
    records = [source] if isinstance(source, Mapping) else source
    return [(f"{name}[{index}]", record) for index, record in enumerate(records)]
