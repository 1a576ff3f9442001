"""The exported names, signatures, flags and routes are those that `public_surface.txt` lists.

Users depend on every line of that file. Add lines to it freely, but removing or changing one
breaks a released interface.
"""

import dataclasses
import inspect
import json
from pathlib import Path
from unittest import mock

import pytest
import typer

import mtp_jax
from mtp_jax.cli.main import main

LISTING = Path(__file__).with_name("public_surface.txt")
# Only the engine makes the other classes, so the order of their fields is free to change.
MADE_BY_USERS = {
    *("LLM", "SamplingParams", "StructuredOutputsParams", "ReplyParser"),
    *("Draft", "MtpDrafter", "NgramDrafter"),
}
_PUBLIC_DUNDERS = ("__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__")


def python_surface(package):
    yield f"{package.__name__}.__version__: {type(package.__version__).__name__}"
    for name in sorted(package.__all__):
        describe = class_surface if inspect.isclass(getattr(package, name)) else function_surface
        yield from describe(f"{package.__name__}.{name}", getattr(package, name))


def function_surface(name, function):
    yield f"{name}: function"
    yield from parameters(name, function)


def class_surface(name, cls):
    yield f"{name}: class"
    if issubclass(cls, Exception):
        for base in cls.__mro__[1:]:
            if base not in (Exception, BaseException, object):
                yield f"{name}: subclass of {base.__name__}"
        return
    if issubclass(cls, dict):  # A TypedDict.
        yield from (f"{name}[{key!r}]: key" for key in cls.__annotations__)
        return
    if cls.__name__ in MADE_BY_USERS:
        yield from parameters(name, cls)
    fields = [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    fields += getattr(cls, "_fields", ())
    for field in fields:
        yield f"{name}.{field}: field"
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("mtp_")]
    members = {member for base in own_classes for member in vars(base)}
    for member in sorted(members.difference(fields)):
        if member.startswith("_") and member not in _PUBLIC_DUNDERS:
            continue
        value = getattr(cls, member)
        if inspect.isroutine(value):
            yield f"{name}.{member}: method"
            yield from parameters(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}: attribute"


def parameters(name, function):
    listed = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for position, parameter in enumerate(listed, 1):
        facts = [parameter.kind.description]
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts.append(f"position {position}")
        if parameter.default is not parameter.empty:
            facts.append(f"default {parameter.default!r}")
        yield f"{name}({parameter.name}): {', '.join(facts)}"


def command_surface():
    """Asking for the help loads every command. The application is caught instead of being run."""
    with (
        mock.patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as call,
        pytest.raises(SystemExit) as stopped,
    ):
        main(["--help"])
    assert stopped.value.code == 0
    group = typer.main.get_command(call.call_args.args[0])
    yield from flags("mtp-jax", group)
    for name, command in sorted(group.commands.items()):
        yield f"mtp-jax {name}: command"
        yield from flags(f"mtp-jax {name}", command)


def flags(name, command):
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    for position, argument in enumerate(arguments, 1):
        yield f"{name} ARGUMENT {position}: {flag_facts(argument)}"
    options = [x for x in command.params if x.param_type_name == "option"]
    for option in sorted(options, key=lambda x: x.opts[0]):
        for spelling in [*option.opts, *option.secondary_opts]:
            yield f"{name} {spelling}: {flag_facts(option)}"


def flag_facts(flag):
    facts = ["switch" if getattr(flag, "is_flag", False) else flag.type.name]
    if flag.multiple or flag.nargs != 1:
        facts.append("repeatable")
    if flag.required:
        facts.append("required")
    elif flag.default is not None:
        facts.append(f"default {flag.default}")
    if flag.envvar:
        facts.append(f"environment variable {flag.envvar}")
    return ", ".join(facts)


def route_surface(openapi):
    for path, methods in sorted(openapi["paths"].items()):
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"{route}: route"
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from request_fields(f"{route} ", schema, openapi["components"]["schemas"])


def request_fields(prefix, schema, components):
    """Yield a line for each field of a JSON schema, and for the fields of objects inside it."""
    for choice in alternatives(schema, components):
        if "items" in choice:
            yield from request_fields(prefix, choice["items"], components)
        for name, field in sorted(choice.get("properties", {}).items()):
            facts = [json_type(field, components)]
            if name in choice.get("required", ()):
                facts.append("required")
            if field.get("default") is not None:
                facts.append(f"default {json.dumps(field['default'])}")
            yield f"{prefix}{name}: {', '.join(facts)}"
            yield from request_fields(f"{prefix}{name}.", field, components)


def alternatives(schema, components):
    if "$ref" in schema:
        return alternatives(components[schema["$ref"].rpartition("/")[2]], components)
    if "anyOf" in schema:
        return [x for choice in schema["anyOf"] for x in alternatives(choice, components)]
    return [schema]


def json_type(schema, components):
    names = []
    for choice in alternatives(schema, components):
        if "enum" in choice or "const" in choice:
            names += map(json.dumps, choice.get("enum") or [choice["const"]])
        elif "items" in choice:
            names.append(f"[{json_type(choice['items'], components)}]")
        else:
            names.append(choice.get("type", "any"))
    return " | ".join(names)


def surface(openapi):
    return [
        *python_surface(mtp_jax),
        *command_surface(),
        *route_surface(openapi),
    ]


def test_the_public_surface_is_as_listed(served, tmp_path):
    actual = surface(served.get("/openapi.json").json())
    listed = LISTING.read_text().splitlines()
    updated = tmp_path / LISTING.name
    updated.write_text("".join(f"{line}\n" for line in actual))

    removed = [line for line in listed if line not in actual]
    assert not removed, "These were removed or changed, which breaks users:\n" + "\n".join(removed)
    added = [line for line in actual if line not in listed]
    advice = f"These are new. If they are meant to be public, copy {updated} to {LISTING}:\n"
    assert not added, advice + "\n".join(added)
