"""Reading JSON that another program wrote. A value of the wrong type raises an InputError."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mtp_jax.errors import InputError, require_int

JsonObject = Mapping[str, Any]
_MAX_DEPTH = 64


def parse_json(text: str | bytes) -> Any:
    """Parse JSON. Deep nesting is refused, so that callers may recurse over the result."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error})") from None
    if nesting_depth(value) > _MAX_DEPTH:
        raise InputError(f"its JSON is nested more than {_MAX_DEPTH} levels deep")
    return value


def nesting_depth(value: object) -> int:
    """Count a value's levels of nesting, without recursion."""
    depth = 0
    level = [value]
    while level:
        depth += 1
        level = [child for parent in level for child in _children(parent)]
    return depth


def _children(value: object) -> Iterable[object]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def require_object(name: str, value: object) -> JsonObject:
    """Return `value` if it is a JSON object."""
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a JSON object, not {value!r:.60}")
    return value


def require_list(name: str, value: object) -> list[Any]:
    """Return `value` as a list if it is a list or a tuple."""
    if not isinstance(value, list | tuple):
        raise InputError(f"{name} must be a list, not {value!r:.60}")
    return list(value)


def require_objects(name: str, value: object) -> list[JsonObject]:
    """Return `value` if it is a list of JSON objects."""
    return [require_object(f"each item of {name}", item) for item in require_list(name, value)]


def optional_object(fields: JsonObject, key: str) -> JsonObject:
    """Return the object under `key`, or an empty one if the field is missing, null or empty."""
    return require_object(key, fields.get(key) or {})


def optional_list(fields: JsonObject, key: str) -> list[Any]:
    """Return the list under `key`, or an empty one if the field is missing, null or empty."""
    return require_list(key, fields.get(key) or [])


def optional_count(fields: JsonObject, key: str) -> int | None:
    """Return the non-negative integer under `key`, or None if the field is missing or null."""
    value = fields.get(key)
    if isinstance(value, float) and value.is_integer():  # Data frames turn counts into floats.
        value = int(value)
    return None if value is None else require_int(key, value, 0)


def optional_id(fields: JsonObject, key: str) -> str | int | None:
    """Return the text or integer under `key`, or None if the field is missing or null."""
    value = fields.get(key)
    if not isinstance(value, str | int | None):
        raise InputError(f"{key} must be text or an integer, not {value!r:.60}")
    return value


def without_nulls(fields: JsonObject) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
