"""JSON schemas such as applications have: 26 records, each in 8 shapes."""


def text(most=12, **more):
    return {"type": "string", "maxLength": most, **more}


def whole(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def real(low, high):
    return {"type": "number", "minimum": low, "maximum": high}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def formatted(name):
    return {"type": "string", "format": name}


def one_of(*values):
    return {"enum": list(values)}


def several(items, most=2, **more):
    return {"type": "array", "items": items, "maxItems": most, **more}


def record(fields, required=None):
    required = list(fields) if required is None else required
    return {
        "type": "object",
        "properties": fields,
        "required": required,
        "additionalProperties": False,
    }


FLAG = {"type": "boolean"}
RECORDS = {
    "person": {"name": text(minLength=1), "age": whole(0, 130)},
    "address": {"street": text(), "zip": matching(r"^\d{5}(-\d{4})?$")},
    "weather": {"city": text(), "unit": one_of("celsius", "fahrenheit"), "days": whole(1, 14)},
    "sentiment": {"label": one_of("positive", "negative", "neutral"), "score": real(0, 1)},
    "entity": {"text": text(), "span": several(whole(0, 999), minItems=2)},
    "event": {"day": formatted("date"), "all_day": FLAG},
    "log": {"at": formatted("date-time"), "level": one_of("DEBUG", "INFO", "ERROR")},
    "host": {"ip": formatted("ipv4"), "port": whole(1, 65535)},
    "session": {"id": formatted("uuid")},
    "invoice": {"number": matching("^INV-[0-9]{4}$"), "cents": {**whole(0, 500), "multipleOf": 5}},
    "point": {"lat": real(-90, 90), "lon": real(-180, 180)},
    "colour": {
        "hex": matching("^#[0-9a-f]{6}$"),
        "alpha": {**real(0, 1), "type": ["number", "null"]},
    },
    "commit": {"sha": matching("^[0-9a-f]{7}$"), "message": text(20)},
    "release": {"version": matching(r"^\d\.\d{1,2}\.\d$"), "schema": {"const": 2}},
    "edit": {"path": matching(r"^/[a-z]{1,6}\.py$"), "line": whole(1, 9999), "new": text()},
    "query": {"table": one_of("users", "orders"), "limit": {"anyOf": [whole(1, 50), one_of(None)]}},
    "grade": {"pass": FLAG, "reasons": several(text(6))},
    "quiz": {"answer": one_of("A", "B", "C", "D"), "work": text(16)},
    "dose": {"drug": text(8), "mg": {"type": "number", "exclusiveMinimum": 0, "maximum": 99}},
    "flight": {"from": matching("^[A-Z]{3}$"), "seat": matching("^[1-9][0-9]?[A-F]$")},
    "task": {"priority": one_of(1, 2, 3), "owner": {"type": ["string", "null"], "maxLength": 6}},
    "translation": {"语言": one_of("中文", "français"), "größe": whole(-5, 5)},
    "setting": {"key": text(6), "value": {"anyOf": [FLAG, whole(0, 9), text(4)]}},
    "matrix": {"rows": several(several(whole(0, 9)))},
    "quote": {'say "it"': one_of("a\\b", "line\nbreak"), "tags": {"const": ["x", 1]}},
    "box": {"size": {"allOf": [whole(0, 100), whole(10, 500)]}, "top": record({"open": FLAG})},
}


def _tagged(name, fields):
    return record({"kind": {"const": name}, **fields})


def _tree(fields):
    node = record({**fields, "children": several({"$ref": "#/$defs/node"}, 1)}, list(fields))
    return {"$defs": {"node": node}, "$ref": "#/$defs/node"}


SHAPES = {
    "record": record,
    "optional": lambda fields: record(fields, list(fields)[:1]),
    "list": lambda fields: several(record(fields), minItems=1),
    "reference": lambda fields: {
        "$defs": {"Item": record(fields)},
        **record({"item": {"$ref": "#/$defs/Item"}, "ok": FLAG}),
    },
    "union": lambda fields: {"oneOf": [_tagged("hit", fields), _tagged("miss", {"why": text()})]},
    "tuple": lambda fields: {
        "type": "array",
        "prefixItems": list(fields.values()),
        "items": False,
        "minItems": len(fields),
    },
    "map": lambda fields: {
        "type": "object",
        "patternProperties": {"^[a-z]{2}$": record(fields)},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    },
    "tree": _tree,
}
SCHEMAS = {
    f"{name} as a {kind}": shape(fields)
    for kind, shape in SHAPES.items()
    for name, fields in RECORDS.items()
}
