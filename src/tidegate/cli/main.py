"""The command's entry point, and how its errors are shown."""

from __future__ import annotations

from typing import Any

import click

from tidegate._version import __version__
from tidegate.cli import cluster, training
from tidegate.exceptions import RayError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError, RayError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run, manage and look into tidegate clusters."""


for _command in (cluster.start, cluster.stop, training.train, training.predict):
    main.add_command(_command)
