"""Hypotheses that the engine misreads the model's config. They affect every token."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.oracle.diagnosis.deviation import Misreading
from mtp_jax.oracle.diagnosis.sample import Run, Sample
from mtp_jax.oracle.verdict.cause import Cause

# The values that engines fall back on, and that other models have.
_THETAS = 1e4, 1e6, 1e7
_ROTARY_FACTORS = 0.25, 0.5, 1.0
_EPSILONS = 1e-6, 1e-5, 1e-4, 1e-12
# Wrong gains, with how far each is from the right one.
_GAINS = {"weight": -1, "2 + weight": 1}
_PLAIN_GAINS = {"1 + weight": 1}

_CHECK_THE_KEY = (
    "Check which value of {key} the engine loads. If the change is intended, give it in "
    "--hf-overrides."
)
_CHECK_THE_GAIN = "Check that the converter and the engine add the 1 exactly once between them."
_CHECK_THE_PLAIN_GAIN = (
    "This model's gain is the weight itself, so check that nothing adds 1 to it."
)


def config_faults(sample: Sample) -> list[Cause]:
    runs = [Run(suspect.output) for suspect in sample.suspects]
    config = sample.scorer.setup.config
    causes = []
    for key, values in groupby(_misreadings(config), itemgetter(0)):
        explained, value = max(
            (sample.explained(sample.rescored(runs, misreading)), value)
            for _, value, misreading in values
        )
        if key == "norm_gain":
            next_step = _CHECK_THE_PLAIN_GAIN if config.plain_gains else _CHECK_THE_GAIN
            causes += sample.cause(key, explained, f"with a gain of {value}", next_step)
        else:
            next_step = _CHECK_THE_KEY.format(key=key)
            causes += sample.cause(key, explained, f"with {key}={value}", next_step)
    return causes


def _misreadings(config: ModelConfig) -> Iterator[tuple[str, str, Misreading]]:
    """Yield each key with a wrong value of it, and the model that this gives."""
    if mixture := next((mlp for mlp in config.mlps if isinstance(mlp, Mixture)), None):
        other = replace(mixture, renormalise=not mixture.renormalise)
        value = str(other.renormalise).lower()
        yield "norm_topk_prob", value, Misreading.of(config, replace(config, mlps=(other,)))
    for theta in _THETAS:
        if theta != config.rope_theta:
            read = replace(config, rope_theta=theta)
            yield "rope_theta", f"{theta:.0f}", Misreading.of(config, read)
    for factor in _ROTARY_FACTORS:
        if (rotary_dim := int(config.head_dim * factor) // 2 * 2) not in (0, config.rotary_dim):
            read = replace(config, rotary_dim=rotary_dim)
            yield "partial_rotary_factor", f"{factor:g}", Misreading.of(config, read)
    for eps in _EPSILONS:
        if config.norm_eps not in (0, eps):
            yield "rms_norm_eps", f"{eps:g}", Misreading.of(config, replace(config, norm_eps=eps))
    for value, offset in (_PLAIN_GAINS if config.plain_gains else _GAINS).items():
        yield "norm_gain", value, Misreading.of(config, config, offset)
