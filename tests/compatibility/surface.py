"""Prints, as JSON, all that a program may rely on. It runs on every release."""

import dataclasses
import inspect
import json

import typer

import opweld
import opweld.errors
import opweld_service.client
from opweld.catalogue import CATALOGUE
from opweld.sources import Limits
from opweld_service.cli import app


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return {
        p.name: {
            "position": position if p.kind == p.POSITIONAL_OR_KEYWORD else p.kind.name,
            "required": p.default is p.empty and "VAR" not in p.kind.name,
        }
        for position, p in enumerate(listed)
    }


def describe(exported):
    if not inspect.isclass(exported):
        return parameters(exported)
    if issubclass(exported, Exception):
        bases = {base.__name__: True for base in exported.__mro__}
        return {"code": getattr(exported, "code", None), "bases": bases}
    if hasattr(exported, "model_fields"):
        return {name: {"required": f.is_required()} for name, f in exported.model_fields.items()}
    methods = inspect.getmembers(exported, inspect.isfunction)
    return {n: parameters(method) for n, method in methods if n == "__init__" or n[0] != "_"}


def flags(command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    return {
        flag: {"required": p.required, "takes a value": not getattr(p, "is_flag", False)}
        for p in command.params
        for flag in ([f"#{arguments.index(p)}"] if p in arguments else p.opts + p.secondary_opts)
    }


if __name__ == "__main__":
    errors = [
        e for _, e in inspect.getmembers(opweld.errors, inspect.isclass) if hasattr(e, "code")
    ]
    surface = {
        **{
            module.__name__: {name: describe(getattr(module, name)) for name in module.__all__}
            for module in (opweld, opweld_service.client)
        },
        "errors": {error.__name__: describe(error) for error in errors},
        "config": opweld.Config().model_dump(mode="json"),
        "limits": {"fields": parameters(Limits), "defaults": dataclasses.asdict(Limits())},
        "commands": {n: flags(c) for n, c in typer.main.get_command(app).commands.items()},
        "passes": {
            name: {
                "targets": dict.fromkeys(entry.targets, True),
                "formats": dict.fromkeys(entry.formats, True),
                "options": entry.options_schema()().model_dump(),
            }
            for name, entry in CATALOGUE.items()
        },
    }
    print(json.dumps(surface))
