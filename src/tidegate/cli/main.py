"""The command's entry point, and how its errors are shown."""

from __future__ import annotations

import importlib
import signal
from typing import Any

import click

from tidegate._version import __version__
from tidegate.exceptions import RayError
from tidegate.observe.text import plain

# By module, so that a command loads only what it needs.
_COMMANDS = {
    "start": "cluster:start",
    "stop": "cluster:stop",
    "run": "run:run",
    "submit": "jobs:submit",
    "jobs": "jobs:jobs",
    "wait": "jobs:wait",
    "cancel": "jobs:cancel",
    "status": "introspection:status",
    "list": "introspection:list_",
    "show": "introspection:show",
    "memory": "introspection:memory",
    "logs": "introspection:logs",
    "explain": "introspection:explain",
    "stack": "debugging:stack",
    "debug": "debugging:debug",
    "dashboard": "dashboard:dashboard",
    "cache": "cache:cache",
    "train": "training:train",
    "predict": "training:predict",
    "xparl": "xparl:xparl",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, _, name = _COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"{__package__}.{module}"), name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, RayError) as error:
            raise click.ClickException(plain(str(error), keep="\n\t")) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run, manage and look into tidegate clusters."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # Each child would seem to exit with 0.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
