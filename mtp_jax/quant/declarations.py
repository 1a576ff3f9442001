"""What a `quantization_config` declares, in the words of each library that writes one.

The loader goes by a checkpoint's tensors. A declaration serves to refuse what the tensors would not
show, and to guide what has no tensors: planning, dummy weights and a new MTP head.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from mtp_jax.errors import InputError
from mtp_jax.quant.base import QuantizedFormat
from mtp_jax.quant.fp8 import BLOCK_SHAPE, Fp8Format
from mtp_jax.quant.ggml import format_labelled
from mtp_jax.quant.integers import Awq, CompressedTensors, Gptq, PlainInt8
from mtp_jax.quant.nvfp4 import Nvfp4Format

Settings = Mapping[str, Any]
Declared = Callable[[str], QuantizedFormat | None]
"""Gives the format of a module, such as `layers.0.mlp.up_proj`, or None if it is unquantised."""

MODELOPT_SETTINGS = "hf_quant_config.json"
"""ModelOpt writes this file, and may leave some of what it says out of the config."""

_PREFIXES = "", "model.", "model.language_model.", "language_model.model.", "language_model."
_OUTPUT = "lm_head"
_NESTED = "quantization"  # In that file, and in older configs, ModelOpt's settings are under this.
_MODELOPT_FP8 = {
    **dict.fromkeys(("FP8", "W8A16_FP8"), Fp8Format("tensor", "_scale")),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Format("channel", "_scale"),
    "FP8_PB_WO": Fp8Format("block", "_scale"),
    "FP8_BLOCK_SCALES": Fp8Format(),
}


def declared_formats(settings: Settings) -> Declared:
    """Interpret a `quantization_config`, or raise `InputError` if it is not supported."""
    if not settings or listed_formats(settings) is not None:
        return lambda module: None
    return _method(settings).read(settings)


def exempt(settings: dict[str, Any], modules: Sequence[str]) -> None:
    """Edit a `quantization_config` so that it declares `modules` to be unquantised."""
    _method(settings).exempt(settings, modules)


def listed_formats(settings: Settings) -> dict[str, QuantizedFormat | None] | None:
    """The quantised weights by their paths, if the settings list each, as a GGUF file's do."""
    if settings.get("quant_method") != "gguf":
        return None
    return {
        path: format_labelled(str(label)) for path, label in _section(settings, "types").items()
    }


def activation_bits(settings: Settings) -> set[int]:
    """The widths to which compressed-tensors' or ModelOpt's settings have activations quantised."""
    settings = _section(settings, _NESTED) or settings
    groups, layers = (_section(settings, key) for key in ("config_groups", "quantized_layers"))
    parts = [settings, *(_section(each, name) for each in (groups, layers) for name in each)]
    schemes = [_section(part, "input_activations") for part in parts]
    bits = {4 if scheme.get("num_bits") == 4 else 8 for scheme in schemes if scheme}
    return bits | {4 for part in parts if str(part.get("quant_algo")).upper() == "NVFP4"}


def _fp8(settings: Settings) -> Declared:
    block = settings.get("weight_block_size")
    _require(block in (None, BLOCK_SHAPE), f"FP8 in blocks of {block!r:.30}")
    exempted = _names(settings, "modules_to_not_convert") + _names(settings, "ignored_layers")
    found = Fp8Format() if block else Fp8Format("tensor", "_scale")
    return lambda module: None if _is_within(module, [*exempted, _OUTPUT]) else found


def _compressed_tensors(settings: Settings) -> Declared:
    _require(not settings.get("transform_config"), "rotations (transform_config)")
    sparsity = _section(settings, "sparsity_config").get("format", "dense")
    _require(sparsity == "dense", f"the sparse format {sparsity!r:.30}")
    groups = _section(settings, "config_groups")
    schemes = [_section(groups, name) for name in groups]
    targets = [
        (target, _compressed_format(scheme, scheme.get("format") or settings.get("format")))
        for scheme in schemes
        if scheme.get("weights")
        for target in _names(scheme, "targets")
    ]
    targets.sort(key=lambda pair: pair[0] == "Linear")  # A name goes before a class.
    ignored = [(name, None) for name in _names(settings, "ignore")]
    rules = [(_target_test(target), found) for target, found in [*ignored, *targets]]
    return lambda module: next(
        (found for test, found in rules if _has_spelling(module, test)), None
    )


def _target_test(target: str) -> Callable[[str], object]:
    if target.startswith("re:"):
        return _pattern(target.removeprefix("re:")).match
    return lambda name: target in ("Linear", name)


def _compressed_format(scheme: Settings, layout: object) -> QuantizedFormat:
    weights = _section(scheme, "weights")
    _require(weights.get("actorder") not in ("group", "dynamic", True), "activation order by group")
    kind = weights.get("type", "int"), weights.get("num_bits", 8)
    strategy = weights.get("strategy")
    if kind in (("int", 4), ("int", 8)):
        _require(strategy != "block", "integers in blocks")
        is_plain = layout in ("int-quantized", "naive-quantized")
        _require(not is_plain or kind[1] == 8, f"4-bit integers in the format {layout}")
        return (PlainInt8 if is_plain else CompressedTensors)(
            code=f"int{kind[1]:g}",
            group=_group(weights),
            scale_dtype="bfloat16",
            has_zeros=not weights.get("symmetric", True),
        )
    if kind == ("float", 4):
        _require(_group(weights) == Nvfp4Format().group, "4-bit floats other than NVFP4 (MXFP4)")
        return Nvfp4Format()
    _require(kind == ("float", 8), f"{kind[0]!s:.20} weights of {kind[1]!s:.20} bits")
    _require(strategy in ("tensor", "channel", "block"), f"FP8 by {strategy!s:.30}")
    block = weights.get("block_structure")
    _require(strategy != "block" or block == BLOCK_SHAPE, f"FP8 in blocks of {block!r:.30}")
    return Fp8Format(str(strategy), "_scale")


def _gptq(settings: Settings) -> Declared:
    layout = settings.get("checkpoint_format", settings.get("format", "gptq"))
    _require(layout == "gptq", f"GPTQ's checkpoint_format {layout!r:.30}")

    def format_with(changes: Settings) -> QuantizedFormat:
        own = {**settings, **changes}
        in_order = not own.get("desc_act") or own.get("static_groups") or not _group(own)
        _require(bool(in_order), "activation order by group (desc_act)")
        return _gptq_format(own, has_group_index=True)

    dynamic = _section(settings, "dynamic")
    rules = [
        (_pattern(key[2:]), None)
        if key.startswith("-:")
        else (_pattern(key.removeprefix("+:")), format_with(_section(dynamic, key)))
        for key in dynamic
    ]
    usual = format_with({})

    def format_of(module: str) -> QuantizedFormat | None:
        if module == _OUTPUT and not settings.get(_OUTPUT):
            return None
        return next((found for rule, found in rules if _has_spelling(module, rule.match)), usual)

    return format_of


def _gptq_format(settings: Settings, *, has_group_index: bool) -> Gptq:
    return Gptq(
        code=_integer_code(settings, (4, 8)),
        group=_group(settings),
        scale_dtype="float16",
        has_group_index=has_group_index,
        declared_symmetric=bool(settings.get("sym")),
    )


def _auto_round(settings: Settings) -> Declared:
    packing = settings.get("packing_format", "auto_round:auto_gptq")
    supported = "auto_round:auto_gptq", "auto_round:auto_awq"
    _require(packing in supported, f"AutoRound's packing_format {packing!r:.40}")
    _require(not settings.get("rotation_config"), "rotations (rotation_config)")

    def format_with(changes: Settings) -> QuantizedFormat | None:
        own = {**settings, **changes}
        if own.get("bits") in (16, 32):
            return None
        if packing == supported[0]:
            return _gptq_format(own, has_group_index=False)
        return Awq(code=_integer_code(own, (4,)), group=_group(own), scale_dtype="float16")

    extra = _section(settings, "extra_config")
    rules = [(_pattern(key), format_with(_section(extra, key))) for key in extra]
    usual = format_with({})
    blocks = settings.get("block_name_to_quantize") or "layers,mtp"
    blocks = (
        blocks.split(",") if isinstance(blocks, str) else _names(settings, "block_name_to_quantize")
    )

    def format_of(module: str) -> QuantizedFormat | None:
        own = (found for rule, found in rules if _has_spelling(module, rule.fullmatch))
        return next(own, usual if _is_within(module, blocks) else None)

    return format_of


def _awq(settings: Settings) -> Declared:
    code = _integer_code(settings, (4,))
    version = str(settings.get("version", "gemm")).lower()
    _require(version == "gemm", f"AWQ's version {version!r:.30}")
    _require(bool(settings.get("zero_point", True)), "AWQ without zero points")
    exempted = [*_names(settings, "modules_to_not_convert"), _OUTPUT]
    found = Awq(code=code, group=_group(settings), scale_dtype="float16")

    def format_of(module: str) -> QuantizedFormat | None:
        is_exempt = _has_spelling(module, lambda name: any(part in name for part in exempted))
        return None if is_exempt else found

    return format_of


def _modelopt_format(own: Settings) -> QuantizedFormat:
    algorithm = str(own.get("quant_algo")).upper()
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return Nvfp4Format(modelopt=True)
    if algorithm == "INT8_PB_WO":
        return PlainInt8(group=_group(own), scale_dtype="bfloat16")
    _require(algorithm in _MODELOPT_FP8, f"ModelOpt's {algorithm:.40}")
    found = _MODELOPT_FP8[algorithm]
    is_usual = found.scaling != "block" or _group(own) in (0, BLOCK_SHAPE[0])
    _require(is_usual, f"FP8 in blocks of {_group(own)}")
    return found


def _modelopt(settings: Settings) -> Declared:
    settings = _section(settings, _NESTED) or settings
    excluded = _names(settings, "ignore") + _names(settings, "exclude_modules")
    usual = None
    by_module = {}
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        layers = _section(settings, "quantized_layers")
        by_module = {name: _modelopt_format(_section(layers, name)) for name in layers}
    elif settings.get("quant_algo"):  # Some exports quantise only the KV cache.
        usual = _modelopt_format(settings)

    def format_of(module: str) -> QuantizedFormat | None:
        is_matched = _has_spelling(module, lambda name: any(fnmatchcase(name, x) for x in excluded))
        if is_matched or _is_within(module, excluded):
            return None
        names = (prefix + part for part in _enclosing(module) for prefix in _PREFIXES)
        return next((by_module[name] for name in names if name in by_module), usual)

    return format_of


def _extend_list(key: str, settings: dict[str, Any], modules: Sequence[str]) -> None:
    listed = settings.get(key) or []
    settings[key] = listed + [module for module in modules if module not in listed]


def _exempt_from_modelopt(settings: dict[str, Any], modules: Sequence[str]) -> None:
    nested = settings.get(_NESTED)
    _extend_list("exclude_modules" if nested else "ignore", nested or settings, modules)


def _exempt_from_gptq(settings: dict[str, Any], modules: Sequence[str]) -> None:
    rules: dict[str, Any] = {f"-:{re.escape(module)}$": {} for module in modules}
    settings["dynamic"] = rules | (settings.get("dynamic") or {})


def _exempt_from_auto_round(settings: dict[str, Any], modules: Sequence[str]) -> None:
    rules = {module: {"bits": 16, "data_type": "fp"} for module in modules}
    settings["extra_config"] = (settings.get("extra_config") or {}) | rules


class _Method(NamedTuple):
    read: Callable[[Settings], Declared]
    exempt: Callable[[dict[str, Any], Sequence[str]], None]


_METHODS = {
    "fp8": _Method(_fp8, partial(_extend_list, "modules_to_not_convert")),
    "compressed-tensors": _Method(_compressed_tensors, partial(_extend_list, "ignore")),
    "gptq": _Method(_gptq, _exempt_from_gptq),
    "auto-round": _Method(_auto_round, _exempt_from_auto_round),
    "awq": _Method(_awq, partial(_extend_list, "modules_to_not_convert")),
    "modelopt": _Method(_modelopt, _exempt_from_modelopt),
}


def _method(settings: Settings) -> _Method:
    """Older exports of ModelOpt name no method, or one for each of its formats."""
    stated = settings.get("quant_method")
    name = str(stated).lower().replace("compressed_tensors", "compressed-tensors")
    if name.startswith("modelopt") or (not stated and settings.keys() & {_NESTED, "quant_algo"}):
        name = "modelopt"
    if name not in _METHODS:
        raise InputError(
            f"only checkpoints quantised by {', '.join(_METHODS)} are supported, but "
            f"quantization_config has quant_method={stated!r:.40}"
        )
    return _METHODS[name]


def _require(condition: bool, unsupported: str) -> None:
    if not condition:
        raise InputError(f"quantization_config asks for {unsupported}, which is not supported")


def _integer_code(settings: Settings, widths: tuple[int, ...]) -> str:
    kind, bits = settings.get("data_type", "int"), settings.get("bits", settings.get("w_bit", 4))
    _require(kind == "int" and bits in widths, f"{kind!s:.20} weights of {bits!s:.20} bits")
    return f"int{bits:g}"


def _group(settings: Settings) -> int:
    """The size of a group, or 0 for a whole row."""
    size = settings.get("group_size", settings.get("q_group_size"))
    _require(size is None or (type(size) is int and size >= -1), f"a group_size of {size!r:.30}")
    return max(size or 0, 0)


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, Mapping):
        raise InputError(f"quantization_config's {key} must be an object, not {section!r:.60}")
    return section


def _names(settings: Settings, key: str) -> list[str]:
    listed = settings.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise InputError(f"{key} must be a list of names, not {listed!r:.60}")
    return listed


def _pattern(source: str) -> re.Pattern[str]:
    try:
        return re.compile(source)
    except re.error as error:
        raise InputError(
            f"quantization_config has the bad pattern {source!r:.60}: {error}"
        ) from None


def _has_spelling(module: str, test: Callable[[str], object]) -> bool:
    """Whether any of the names under which libraries know a module passes the test."""
    return any(test(prefix + module) for prefix in _PREFIXES)


def _enclosing(module: str) -> list[str]:
    """The module's weight, the module, and the modules that it is in, from the inside out."""
    parts = [*module.split("."), "weight"]
    return [".".join(parts[:count]) for count in range(len(parts), 0, -1)]


def _is_within(module: str, listed: Sequence[str]) -> bool:
    names = {prefix + part for part in _enclosing(module) for prefix in _PREFIXES}
    return not names.isdisjoint(listed)
