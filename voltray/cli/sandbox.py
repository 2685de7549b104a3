"""The `sandbox` command, and the small clients that go with it."""

from __future__ import annotations

import logging
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from voltray.core.context import log
from voltray.core.errors import VoltrayError
from voltray.observability.logs import log_to_stderr

app = typer.Typer()
KafkaPort = Annotated[int, typer.Option(envvar="VOLTRAY_KAFKA_PORT", help="Kafka's port.")]
VoltDBPort = Annotated[int, typer.Option(envvar="VOLTRAY_VOLTDB_PORT", help="VoltDB's port.")]


@app.callback(invoke_without_command=True)
def serve(
    context: typer.Context,
    ddl: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="SQL to load into VoltDB.")] = None,
    topic: Annotated[list[str] | None, typer.Option(help="A topic to create; may be repeated.")] = None,
    partitions: Annotated[int, typer.Option(min=1, help="How many partitions each of those topics has.")] = 1,
    kafka_port: KafkaPort = 9092,
    voltdb_port: VoltDBPort = 21212,
) -> None:
    """Run real Kafka and VoltDB on loopback until Ctrl-C. Their data is temporary."""
    if context.invoked_subcommand:
        return
    from voltray.sandbox import KafkaServer, VoltDBServer

    log_to_stderr(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with ExitStack() as servers:
        kafka = servers.enter_context(KafkaServer(kafka_port))
        voltdb = servers.enter_context(VoltDBServer(voltdb_port))
        for name in topic or ():
            kafka.create_topic(name, partitions)
        if ddl:
            voltdb.sql(ddl.read_text(encoding="utf-8-sig"))
        log.info("Kafka is ready at %s and VoltDB at %s; Ctrl-C stops them", kafka.address, voltdb.address)
        while not threading.Event().wait(1):
            for server in (kafka, voltdb):
                if server.process and server.process.poll() is not None:
                    raise VoltrayError(f"{server.name} has stopped:\n{server.output()[-3000:]}")


@app.command()
def send(
    topic: str,
    lines: Annotated[
        list[str] | None, typer.Argument(help="Messages. By default, the lines of standard input.")
    ] = None,
    kafka_port: KafkaPort = 9092,
) -> None:
    """Send lines to a topic, creating it if need be."""
    from voltray.sandbox.kafka import KafkaTopics

    kafka = KafkaTopics.at(kafka_port)
    kafka.send(kafka.create_topic(topic), lines or (line.rstrip(b"\r\n") for line in sys.stdin.buffer))


@app.command()
def read(topic: str, kafka_port: KafkaPort = 9092) -> None:
    """Print the messages that a topic holds."""
    from voltray.sandbox.kafka import KafkaTopics

    for message in KafkaTopics.at(kafka_port).read(topic):
        sys.stdout.buffer.write((message.value() or b"") + b"\n")


@app.command()
def sql(statement: str, voltdb_port: VoltDBPort = 21212) -> None:
    """Run a query or DDL in VoltDB."""
    from voltray.sandbox.server import HOST
    from voltray.sandbox.voltdb import call

    rows = call(f"{HOST}:{voltdb_port}", "@AdHoc", statement)
    table = Table(*(rows[0] if rows else ["(no rows)"]), box=None)
    for row in rows:
        table.add_row(*(Text(str(value)) for value in row.values()))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
