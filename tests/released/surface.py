"""Lists the public names, arguments and flags, one a line.

After a release, record what it added: python -m tests.released.surface > tests/released/surface.txt
"""

import importlib
import inspect
import pkgutil

import click

import tidegate.util
from tidegate.cli.main import main

MODULES = [
    "actor",
    "cluster_utils",
    "compat",
    "dag",
    "exceptions",
    "memory",
    "state",
    "train",
    "util",
]


def arguments(name, function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return
    for place, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}({'*' if each.kind == each.VAR_POSITIONAL else '**'})"
        elif each.name not in ("self", "cls") and not each.name.startswith("_"):
            where = "" if each.kind == each.KEYWORD_ONLY else f"{place}:"
            yield f"{name}({where}{each.name}{'' if each.default is each.empty else '='})"


def members(cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("tidegate"))
    for base in ours:
        for name, member in vars(base).items():
            if name == "__init__" or not name.startswith("_"):
                yield name, getattr(member, "__func__", member)


def names():
    below_util = (f"util.{found.name}" for found in pkgutil.iter_modules(tidegate.util.__path__))
    for suffix in ["", *MODULES, *below_util]:
        module = importlib.import_module(f"tidegate.{suffix}".rstrip("."))
        for short in getattr(module, "__all__", ()):
            name, thing = f"{suffix}.{short}".lstrip("."), getattr(module, short)
            yield name
            if inspect.isfunction(thing):
                yield from arguments(name, thing)
            for member, value in members(thing) if inspect.isclass(thing) else ():
                yield f"{name}.{member}"
                if inspect.isfunction(value):
                    yield from arguments(f"{name}.{member}", value)


def flags(name, command):
    yield name
    for option in command.params:
        if isinstance(option, click.Option):
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for below in command.list_commands(context):
            yield from flags(f"{name} {below}", command.get_command(context, below))


def surface():
    return {*names(), *flags("$ tidegate", main)}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
