"""The `dead-letters` commands."""

from __future__ import annotations

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from voltray.cli.flags import Properties, SecureFile
from voltray.cli.loading import load_pipeline
from voltray.cli.running import ConfigFile, Target
from voltray.core.destinations import Sink
from voltray.core.errors import ConfigError
from voltray.core.plan import SOURCE, Plan
from voltray.core.records import DeadLetter
from voltray.observability.words import counted, one_line

app = typer.Typer(help="List a pipeline's dead letters, or send them through it again.", no_args_is_help=True)

Again = Annotated[bool, typer.Option("--all", help="Include the letters that have been replayed.")]
SinkName = Annotated[
    str | None, typer.Option("--sink", help="A named sink to look in, instead of the dead-letter sink.")
]


@app.command("list")
def list_letters(
    target: Target = None,
    config: ConfigFile = None,
    secure: SecureFile = None,
    properties: Properties = None,
    sink: SinkName = None,
    again: Again = False,
    limit: Annotated[int, typer.Option(min=1, help="How many of the last letters the table shows.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print every letter as JSON, with its contents.")] = False,
) -> None:
    """Show which records were refused, and why."""
    plan = load_pipeline(target, config, secure, properties).plan()
    letters = filter(None, _read(plan, _store(plan, sink), again))
    if as_json:
        sys.stdout.buffer.writelines(msgspec.json.encode(letter) + b"\n" for letter in letters)
    else:
        _print_table(letters, limit)


@app.command()
def replay(
    target: Target = None,
    config: ConfigFile = None,
    secure: SecureFile = None,
    properties: Properties = None,
    sink: SinkName = None,
    again: Again = False,
    to: Annotated[str | None, typer.Option(help="A topic to send to, instead of the one that each came from.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be sent.")] = False,
) -> None:
    """Send the original records back to the source's topic. Every reader of that topic gets them again."""
    from voltray.connectors.kafka.client import topic_and_number
    from voltray.connectors.kafka.dead_letters import LetterTopic, Resender
    from voltray.connectors.kafka.sink import KafkaSink
    from voltray.connectors.kafka.source import KafkaSource

    plan = load_pipeline(target, config, secure, properties).plan()
    store, source = _store(plan, sink), plan.source
    if not isinstance(store, KafkaSink):
        raise ConfigError("only dead letters in Kafka can be replayed; `dead-letters list --json` prints their records")
    if not to and not isinstance(source, KafkaSource):
        raise ConfigError(f"a {source.kind()} source cannot be sent records; name a topic with --to")
    if to == store.topic_name:
        raise ConfigError(f'"{to}" is the dead-letter topic itself')
    resender = Resender(source if isinstance(source, KafkaSource) else store)
    topics = source.topic_names if isinstance(source, KafkaSource) else None
    first_phase = {SOURCE, *plan.destinations(SOURCE), *(step.name for step in plan.steps(SOURCE))}
    sent: set[str] = set()
    passed_over = 0
    with LetterTopic(store, plan.name) as topic:
        for letter in topic.read(again):
            if not letter or letter.stage not in first_phase or not (origin := _origin(letter, topics)):
                passed_over += 1
            elif origin not in sent:
                sent.add(origin)
                if not dry_run:
                    resender.send(letter, *((to, -1) if to else topic_and_number(letter.partition)))
        if not dry_run:
            resender.finish()
            topic.mark_replayed()
    print(f"{'would replay' if dry_run else 'replayed'} {counted(len(sent), 'record')}")
    if passed_over:
        print(f"passed over {counted(passed_over, 'letter')} with no record as this source read it; see `list --all`")


def _origin(letter: DeadLetter, topics: Iterable[str] | None) -> str | None:
    """The id of the source record that a letter holds. Branches, `flat_map` and restarts give one several letters."""
    origin = letter.id.partition("#")[0]
    if topics is None:
        return origin if origin.endswith(f":{letter.position}") else None
    ours = letter.partition.rpartition("/")[0] in topics
    return origin if ours and origin == f"{letter.partition}:{letter.position}" else None


def _store(plan: Plan, name: str | None) -> Sink:
    if name := name or plan.errors.dead_letter:
        if name not in plan.sinks:
            raise ConfigError(f'{plan.name} has no sink "{name}"; its sinks are {", ".join(plan.sinks)}')
        return plan.sinks[name]
    raise ConfigError(
        f"{plan.name} has no dead-letter sink: call on_error(dead_letter=...), or name a sink with --sink"
    )


def _read(plan: Plan, store: Sink, again: bool) -> Iterator[DeadLetter | None]:
    from voltray.connectors.kafka.dead_letters import LetterTopic
    from voltray.connectors.kafka.sink import KafkaSink

    if isinstance(store, KafkaSink):
        with LetterTopic(store, plan.name) as topic:
            yield from topic.read(again)
    elif place := getattr(store, "dir_path", None) or getattr(store, "path", None):
        yield from _read_files(Path(place))
    else:
        raise ConfigError(f"dead letters can be read from Kafka and from files, but not from a {store.kind()} sink")


def _read_files(place: Path) -> Iterator[DeadLetter]:
    paths = sorted(place.glob("[!.]*")) if place.is_dir() else [place]
    for path in filter(Path.is_file, paths):
        with path.open("rb") as lines:
            for number, line in enumerate(lines, start=1):
                # A line with no end is still being written.
                if line.strip() and line.endswith(b"\n"):
                    try:
                        yield msgspec.json.decode(line, type=DeadLetter)
                    except (msgspec.DecodeError, UnicodeDecodeError) as error:
                        raise ConfigError(f"{path}:{number}: this is no dead letter in JSON: {error}") from None


def _print_table(letters: Iterable[DeadLetter], limit: int) -> None:
    last: deque[DeadLetter] = deque(maxlen=limit)
    by_stage: Counter[str] = Counter()
    for letter in letters:
        last.append(letter)
        by_stage[letter.stage] += 1
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 1000)
    if last:
        table = Table("id", "stage", "error", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim")
        for column in table.columns:
            column.overflow = "fold"
        for letter in last:
            table.add_row(*(Text(one_line(text)) for text in (letter.id, letter.stage, letter.error)))
        console.print(table, "")
    stages = ", ".join(f"{number:,} from {stage}" for stage, number in by_stage.most_common())
    shown = f"; the last {len(last):,} are shown" if len(last) < by_stage.total() else ""
    console.print(Text(one_line(f"{counted(by_stage.total(), 'dead letter')}{': ' if stages else ''}{stages}{shown}")))
