"""The lists in the manual are current and complete."""

import inspect
import re

import click
import pytest

import tidegate
from scripts import reference
from tests.manual import PAGES, ROOT
from tidegate.api import options
from tidegate.cli.main import main

OPTIONS = (ROOT / "docs/options.md").read_text()
NOT_FOR_USERS = {
    "_TIDEGATE_ANNOUNCE",
    *("_TIDEGATE_COPIES", "_TIDEGATE_LAUNCHED", "_TIDEGATE_PRIORITY"),
    "TIDEGATE_WORKER_MAX_MEMORY",
    "RAY_RUNTIME_ENV_CREATE_WORKING_DIR",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC",
}


def listed(heading):
    """Return the names in the first column of that section's table."""
    section = OPTIONS.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"(?m)^\| ([^|]*)\|", section)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.page(), "Run `make reference`."


def test_every_public_name_has_a_docstring_of_its_own():
    things = {f"{module}.{name}": thing for module, name, thing in reference.public_names()}
    for name, cls in [pair for pair in things.items() if inspect.isclass(pair[1])]:
        things |= {f"{name}.{short}": member for short, member in reference.members(cls).items()}
    assert len(things) > 300
    assert [name for name, thing in things.items() if not reference.own_docstring(thing)] == []


def flags_of(command):
    yield from (each for each in command.params if isinstance(each, click.Option))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags_of(command.get_command(context, name))


def test_every_flag_has_help():
    flags = list(flags_of(main))
    assert len(flags) > 50
    assert [flag.opts for flag in flags if not (flag.help or flag.hidden)] == []


def test_every_exception_of_ours_is_listed():
    page, source = reference.page(), inspect.getsource(tidegate.exceptions)
    defined = re.findall(r"(?m)^class ([A-Z]\w+)", source)
    assert "RayError" in defined
    assert [name for name in defined if f"\n| `{name}` |" not in page] == []


def test_every_option_is_listed_where_it_applies():
    common = listed("Tasks and actors")
    assert common | listed("Tasks") == set(options.TASK)
    assert common | listed("Actors") == set(options.ACTOR)
    assert listed("Actor methods") == set(options.METHOD)
    assert listed("init") == set(inspect.signature(tidegate.init).parameters) - {"unknown"}


def test_every_environment_variable_is_listed():
    source = "".join(path.read_text() for path in (ROOT / "src/tidegate").rglob("*.py"))
    read = re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', source)
    named = re.findall(r'"((?:TIDEGATE|RAY)_[A-Z_]+)"', source)
    assert {*read, *named} - NOT_FOR_USERS - listed("Environment variables") == set()
    assert [name for name in listed("Environment variables") if name not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
