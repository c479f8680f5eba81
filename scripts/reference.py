"""Prints docs/reference.md, from the docstrings and the commands' help. Run `make reference`."""

import ast
import dataclasses
import importlib
import inspect
import itertools
import pkgutil
import re
import textwrap

import click

import tidegate.util
from tidegate.api.context import RuntimeContext
from tidegate.cli.main import main

BELOW_UTIL = [found.name for found in pkgutil.iter_modules(tidegate.util.__path__)]
MODULES = [
    "tidegate",
    *(f"tidegate.{name}" for name in ("actor", "dag", "util")),
    *(f"tidegate.util.{name}" for name in BELOW_UTIL if not name.startswith("_")),
    *(f"tidegate.{name}" for name in ("memory", "train", "state", "cluster_utils", "compat")),
    "tidegate.pytest_plugin",
    "tidegate.exceptions",
]
OPENING = """# Reference

Every public name, [exception](#exceptions) and [command](#commands). [Options](options.md) lists
the options of `@remote` and the environment variables. `make reference` writes this page from the
docstrings.
"""


def public_names():
    """Yield each public thing once, as its module's name, its name and itself."""
    seen = set()
    for module in map(importlib.import_module, MODULES):
        things = {name: getattr(module, name) for name in getattr(module, "__all__", ())}
        if module is tidegate:
            things["RuntimeContext"] = RuntimeContext  # Users get it, but never name it.
        for name, thing in sorted(things.items(), key=lambda pair: pair[0].lower()):
            if callable(thing) and is_ours(thing) and id(thing) not in seen:
                seen.add(id(thing))
                yield module.__name__, name, thing


def is_ours(thing):
    return thing.__module__.startswith("tidegate")


def own_docstring(thing):
    """Neither an inherited one counts, nor the one that dataclasses and named tuples are given."""
    text = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    if not text or text.startswith(f"{getattr(thing, '__name__', None)}("):
        return ""
    return inspect.cleandoc(text)


def members(cls):
    """Return the public methods and properties that are ours, by name."""
    found = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            is_code = inspect.isfunction(member) or isinstance(member, property)
            if is_code and not name.startswith("_") and is_ours(getattr(member, "fget", member)):
                found[name] = member
    return found


def is_record(cls):
    return (
        dataclasses.is_dataclass(cls)
        or hasattr(cls, "_fields")
        or hasattr(cls, "__struct_fields__")
    )


def fields(cls):
    """Yield each field of a record, with the text that stands below it in the source."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    for node, after in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
            text = after.value.value if isinstance(after, ast.Expr) else ""
            yield f"{node.target.id}: {ast.unparse(node.annotation)}", text


def signature(function):
    """Annotations are left to the editor, and private arguments are left out."""
    shown = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]
    return re.sub(r"<[^>]* at 0x\w+>", "...", str(inspect.Signature(shown)))


def one_line(text):
    return " ".join(text.split())


def markdown(text):
    """Turn sections such as "Args:" into lists."""
    paragraphs = []
    for paragraph in text.split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if re.fullmatch(r"\w+:", title):
            entries = (e.partition(": ") for e in re.split(r"\n(?=\S)", textwrap.dedent(rest)))
            items = "\n".join(f"- `{name}`: {one_line(meaning)}" for name, _, meaning in entries)
            paragraph = items if title == "Args:" else f"{title}\n\n{items}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def describe(name, thing):
    yield f"### {name}"
    made_by = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if inspect.isfunction(made_by) and not is_record(thing):
        yield f"`{name}{signature(made_by)}`"
    yield markdown(own_docstring(thing))
    if inspect.isclass(thing):
        entries = list(fields(thing)) if is_record(thing) else []
        for short, member in members(thing).items():
            call = "" if isinstance(member, property) else signature(member)
            entries.append((f".{short}{call}", own_docstring(member)))
        lines = (f"- `{what}`{': ' * bool(text)}{one_line(text)}" for what, text in entries)
        yield "\n".join(lines)


def is_exception(thing):
    return inspect.isclass(thing) and issubclass(thing, BaseException)


def title_of(cls):
    is_plain = is_ours(cls) or cls.__module__ == "builtins"
    return cls.__name__ if is_plain else f"{cls.__module__.lstrip('_')}.{cls.__name__}"


def exceptions(found):
    yield "## Exceptions"
    yield "They are in `tidegate.exceptions`, unless another module is named."
    rows = ["| exception | is also | meaning |", "|---|---|---|"]
    for module, name, cls in sorted(found, key=lambda each: each[1]):
        place = "" if module == "tidegate.exceptions" else f"{module.removeprefix('tidegate.')}."
        bases = (
            b.__base__ if b.__name__.startswith("_") and is_ours(b) else b for b in cls.__bases__
        )
        also = ", ".join(f"`{title_of(base)}`" for base in bases)
        rows.append(f"| `{place}{name}` | {also} | {one_line(own_docstring(cls))} |")
    yield "\n".join(rows)


def commands(name, command):
    context = click.Context(command, info_name=name)
    if isinstance(command, click.Group):
        for below in command.list_commands(context):
            yield from commands(f"{name} {below}", command.get_command(context, below))
        return
    yield f"### {name}"
    yield f"`{' '.join([name, *command.collect_usage_pieces(context)])}`"
    yield inspect.cleandoc(command.help or "")
    options = (o for o in command.params if isinstance(o, click.Option) and not o.hidden)
    lines = (option.get_help_record(context) for option in options)
    yield "\n".join(f"- `{flags}`{': ' * bool(text)}{one_line(text)}" for flags, text in lines)


def page():
    found = list(public_names())
    parts = [OPENING.strip()]
    plain = (each for each in found if not is_exception(each[2]))
    for module, group in itertools.groupby(plain, key=lambda each: each[0]):
        parts += [f"## {module}", own_docstring(importlib.import_module(module))]
        for _, name, thing in group:
            parts += describe(name, thing)
    parts += exceptions(each for each in found if is_exception(each[2]))
    parts += ["## Commands", *commands("tidegate", main)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
