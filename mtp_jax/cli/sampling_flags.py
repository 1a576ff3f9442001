"""The sampling parameters as flags, derived from the fields of `SamplingParams`."""

from collections.abc import Callable

from mtp_jax.cli.flags import Command, with_flags
from mtp_jax.sampling.params import PARAMETER_FIELDS, Role, parameter_names

_USUAL = parameter_names(
    Role.LENGTH, Role.TEMPERATURE, Role.FILTER, Role.PENALTY, Role.CONSTRAINT, Role.STOP
)


def with_sampling_flags(
    *more: str, panel: str = "Sampling (defaults come from the checkpoint's generation config)"
) -> Callable[[Command], Command]:
    """Give a command the flags that shape one answer, and those of the parameters in `more`.

    The command's argument `sampling` gets the parameters that were given.
    """
    offered = [PARAMETER_FIELDS[name] for name in parameter_names(*Role) if name in _USUAL + more]
    settings = [parameter for parameter in offered if parameter.metadata["has_flag"]]
    return lambda command: with_flags(command, "sampling", settings, panel)
