"""Hostile constraints within the limit on size, each of which must be compiled or refused quickly.

`python -m testkit.grammar_fuzz SEED COUNT [MODEL]` prints a line of JSON for each. It runs under a
cap on memory, in a process of its own, since a grammar that gets through can end that process.
"""

import json
import random
import resource
import sys
import time

import numpy as np

from mtp_jax import InputError, SamplingParams
from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.constraints.constraint import Constraint
from mtp_jax.constraints.rules import Rules
from mtp_jax.constraints.vocabulary import Vocabulary
from mtp_jax.text.frontend import Frontend

MAX_BYTES = 2 << 30
STEPS = 48
ATOMS = ["a", "[a-z]", ".", r"\w", r"\p{L}", "(a|b)", "(ab|a)", "[^a]"]
REPEATS = ["", "?", "*", "+", "{2}", "{0,9}", "{0,999}", "{9,}"]
LEAVES = [{"type": "integer"}, {"type": "string"}, {}, {"enum": [1, "a"]}, {"type": "array"}]


def ref(index):
    return {"$ref": f"#/$defs/d{index}"}


def linked(count, link, leaf):
    """Each definition is `link` of the next."""
    definitions = {f"d{at}": link(ref(at + 1)) for at in range(count)}
    return {"$defs": definitions | {f"d{count}": leaf}}


def tool(schema, strict=False):
    parameters = {"properties": {"x": {"type": "string", **ref(0)}}, **schema}
    function = {"name": "f", "parameters": parameters, "strict": strict}
    return {"tools": [{"function": function}], "require_tool_call": True}


def chain(count, name, link):
    rules = (f"{name}{at}: {link.format(f'{name}{at + 1}')}" for at in range(count))
    return "\n".join([f"start: {name}0", *rules, f'{name}{count}: "a"'])


def holding(inner):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"]}


REPORTED = {
    "chained references": {"json": linked(1000, holding, {}) | ref(0)},
    "chained rules": {"grammar": chain(20_000, "r", '"a" {}')},
    "chained terminals": {"grammar": chain(20_000, "T", '"a" {}')},
    "optional letters": {"regex": "a?" * 30_000},
    "contradictory alternatives": tool(linked(12, lambda x: {"anyOf": [x] * 6}, LEAVES[0])),
}


def size(rng, most):
    return int(most ** rng.random())


def regex(rng):
    piece = "".join(rng.choice(ATOMS) + rng.choice(REPEATS) for _ in range(rng.randint(1, 3)))
    count = size(rng, 40_000)
    depth = size(rng, 400)
    return rng.choice(
        [
            piece * count,
            "(" * depth + piece + f"){rng.choice(REPEATS)}" * depth,
            f"({piece})*a({piece}){{{count}}}",
            "|".join(f"{piece}{at}" for at in range(count)),
            "".join(f"({piece}|{at}" for at in range(depth)) + ")" * depth,
        ]
    )


def schema(rng):
    width = size(rng, 30)
    link = rng.choice(
        [
            holding,
            lambda x: x,
            lambda x: {"type": "array", "items": x, "minItems": width},
            lambda x: {"properties": {f"p{at}": x for at in range(width)}},
            *(lambda x, key=key: {key: [x] * width} for key in ("anyOf", "allOf", "oneOf")),
            lambda x: {"allOf": [{"anyOf": [x, holding(x)]}] * width},
        ]
    )
    count = size(rng, 10**9)
    leaf = rng.choice(
        [
            *LEAVES,
            ref(0),
            {"type": "string", "pattern": regex(rng)[:20_000], "maxLength": count},
            {"type": "string", "minLength": count},
            {"type": "array", "minItems": count, "maxItems": 2 * count},
            {"type": "number", "multipleOf": count, "minimum": -1e300, "maximum": 1e300},
            {"enum": [str(at) for at in range(size(rng, 50_000))]},
            {"properties": {f"p{at}": {} for at in range(size(rng, 20_000))}},
        ]
    )
    return linked(size(rng, 5000), link, leaf)


def grammar(rng):
    count = size(rng, 30_000)
    links = ['"a" {}', "{0} {0}", "{0} | {0} {0}", "{}?", "({})*", '{0} "a" | {0} "b"', "{}{{2,9}}"]
    lark = chain(count, rng.choice("rT"), rng.choice(links))
    return rng.choice(
        [
            lark,
            lark.replace("start", "root").replace(":", " ::="),
            "start: " + "(" * count + '"a"' + f"){rng.choice(REPEATS)}" * count,
            "start: " + "%lark { start: " * count + '"a"' + "}" * count,
            "start: " + f'"a"{rng.choice(REPEATS)} ' * count,
            "start: T\nT: " + " & ".join(f"~/.*a{at}.*/" for at in range(count)),
            "start: T\nT: " + "~(" * count + '"a"' + ")" * count,
            "start: T\nT: %regex " + json.dumps({"substring_chars": "ab" * count}),
            f"start: x{{{size(rng, 10**9)}}}\nx: /{regex(rng)}/",
            'start: start start | "a" | ' + " | ".join(f'"{at}"' for at in range(count)),
        ]
    )


def random_case(rng):
    cases = {
        "regex": lambda: {"regex": regex(rng)},
        "schema": lambda: {"json": schema(rng) | ref(0)},
        "tool": lambda: tool(schema(rng), strict=rng.random() < 0.5),
        "grammar": lambda: {"grammar": grammar(rng)},
        "whitespace": lambda: {"json_object": True, "whitespace_pattern": regex(rng)},
        "choice": lambda: {"choice": ["a" * at for at in range(1, size(rng, 1400) + 1)]},
    }
    while True:
        kind = rng.choice(list(cases))
        if len(json.dumps(form := cases[kind]())) < 1 << 20:
            return kind, form


def slowest_mask(rules, rng):
    """Follow the grammar with random tokens, as an answer would."""
    constraint = Constraint(rules)
    slowest = 0
    for _ in range(STEPS):
        began = time.thread_time()
        mask = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
        slowest = max(slowest, time.thread_time() - began)
        allowed = sorted(set(mask.nonzero()[0].tolist()) - rules.vocabulary.frontend.end_tokens)
        if not allowed:
            break
        constraint.push(rng.choice(allowed))
    return slowest


def main(seed, count, model=None):
    folder = find_folder(model, weights=False)
    template = "{# <function= #}{{ messages }}"  # Tools are then written in the XML format.
    vocabulary = Vocabulary(Frontend(folder, read_config(folder).vocab_size, template))
    vocabulary.load()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    rng = random.Random(int(seed))
    for name, form in [*REPORTED.items(), *(random_case(rng) for _ in range(int(count)))]:
        line = {"name": name, "start": json.dumps(form)[:150], "refusal": None}
        began, own = time.monotonic(), time.process_time()
        try:
            rules = Rules.of(SamplingParams(structured_outputs=form), [1], vocabulary)
        except InputError as error:
            line["refusal"] = str(error)
        line["seconds"] = time.monotonic() - began
        line["own_seconds"] = time.process_time() - own
        line["mask_seconds"] = 0 if line["refusal"] else slowest_mask(rules, random.Random(0))
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
