"""The `voltray` command. Records go to standard output, and everything else to standard error."""

from __future__ import annotations

import sys

import typer

from voltray.cli import dead_letters, running, sandbox
from voltray.cli.schema import schema
from voltray.cli.steering import jobs, rescale
from voltray.core.errors import ConfigError, Superseded, VoltrayError
from voltray.observability.logs import report_failure

EXIT_FAILED = 1
EXIT_MISCONFIGURED = 2
EXIT_SUPERSEDED = 3

app = typer.Typer(
    help="Run stream pipelines on Ray. With no command, `run` is meant.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)
app.command()(running.run)
app.command()(running.check)
app.command()(schema)
app.command()(jobs)
app.command()(rescale)
app.add_typer(dead_letters.app, name="dead-letters")
app.add_typer(sandbox.app, name="sandbox")


def main() -> None:
    arguments = sys.argv[1:]
    command = typer.main.get_group(app)
    if arguments and arguments[0] not in (*command.commands, "--help"):
        arguments.insert(0, "run")
    try:
        command(arguments, prog_name="voltray")
    except VoltrayError as error:
        report_failure(error)
        if isinstance(error, Superseded):
            sys.exit(EXIT_SUPERSEDED)
        sys.exit(EXIT_MISCONFIGURED if isinstance(error, ConfigError) else EXIT_FAILED)
