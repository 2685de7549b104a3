"""The builder's stages. Each is its own type, so that a type checker knows what may come next."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, TypeVar, Unpack, overload

import polars as pl

from voltray.actors.pools import pooled
from voltray.builder.graph import NEXT, Vertex
from voltray.core.destinations import Emitter, Sink
from voltray.core.errors import ConfigError, suggestion
from voltray.core.expressions import Selector, as_expression
from voltray.core.options import Options, require_options
from voltray.core.processors.frames import BatchesProcessor, ExpressionProcessor, IdProcessor, LookupProcessor
from voltray.core.processors.functions import FunctionProcessor
from voltray.core.stages import OTHERWISE, Processor
from voltray.core.windows.aggregates import Aggregate
from voltray.core.windows.definition import AT_WINDOW_END
from voltray.core.windows.emitter import WindowEmitter
from voltray.core.windows.shapes import Window
from voltray.core.windows.stores import Store
from voltray.engine.status import ExecutionReport
from voltray.job import Job, RunOptions

if TYPE_CHECKING:
    from voltray.builder.pipeline import Pipeline

T = TypeVar("T")
U = TypeVar("U")
Row = dict[str, Any]
Condition = pl.Expr | Callable[[T], Any]


class OwnActors(TypedDict, total=False):
    """Any of these moves a stage to a pool of actors of its own, which all partitions share."""

    replicas: int
    """How many actors; by default one."""
    gpus: float
    """GPUs for each."""
    cpus: int
    """Cores for each."""


class Stream(Generic[T]):
    """Records of type `T`. Use a stream twice to branch."""

    def __init__(self, pipeline: Pipeline, followers: list[Vertex]) -> None:
        self._pipeline = pipeline
        self._followers = followers

    def _add(self, processor: Processor, name: str | None) -> Vertex:
        self._followers.append(Vertex(processor, name))
        return self._followers[-1]

    def _then(self, processor: Processor, name: str | None = None) -> Stream[Any]:
        return Stream(self._pipeline, self._add(processor, name).outlets[NEXT])

    @overload
    def process_with(
        self,
        processor: Callable[[T], Awaitable[U | None]],
        *,
        concurrency: int = 64,
        name: str | None = None,
        **pool: Unpack[OwnActors],
    ) -> Stream[U]: ...
    @overload
    def process_with(
        self, processor: Callable[[T], U | None], *, name: str | None = None, **pool: Unpack[OwnActors]
    ) -> Stream[U]: ...
    @overload
    def process_with(
        self, processor: Processor, *, name: str | None = None, **pool: Unpack[OwnActors]
    ) -> Stream[Any]: ...
    def process_with(
        self, processor: Any, *, concurrency: int = 64, name: str | None = None, **pool: Unpack[OwnActors]
    ) -> Stream[Any]:
        """Replace each record by a function's result; `None` drops it.

        The function may be `async`, with up to `concurrency` calls in flight and the order kept; a generator; or an
        object with `__call__`, whose `open` and `close` run in each actor. `replicas`, `gpus` or `cpus` give the stage
        actors of its own.
        """
        if not isinstance(processor, Options):
            processor = FunctionProcessor(processor, concurrency=concurrency)
        return self._then(pooled(require_options(processor, Processor), **pool), name)

    def flat_map(
        self,
        function: Callable[[T], Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U]] | None],
        *,
        name: str | None = None,
    ) -> Stream[U]:
        """Replace each record by the records that a function returns or yields."""
        return self._then(FunctionProcessor(function, use="flat_map"), name)

    def filter(self, condition: Condition[T], *, name: str | None = None) -> Stream[T]:
        """Keep the records for which an expression or a function is true. Null counts as false."""
        return self._then(_test(condition, "filter"), name)

    def split(self, condition: Condition[T], *, name: str | None = None) -> tuple[Stream[T], Stream[T]]:
        """The records for which a condition is true, and all the others."""
        outlets = self._add(_test(condition, "split"), name).outlets
        return Stream(self._pipeline, outlets[NEXT]), Stream(self._pipeline, outlets[OTHERWISE])

    def route(self, *conditions: Condition[T]) -> tuple[Stream[T], ...]:
        """A stream for each condition, and a last for the rest. A record goes to the first that it meets."""
        streams, rest = [], self
        for condition in conditions:
            matching, rest = rest.split(condition)
            streams.append(matching)
        return (*streams, rest)

    def select(self, *columns: str | pl.Expr, **named: Any) -> Stream[Row]:
        """Keep only these columns. Each is a name or a Polars expression."""
        return self._then(ExpressionProcessor(_expressions(columns, named), use="select"))

    def with_columns(self, *columns: pl.Expr, **named: Any) -> Stream[Row]:
        """Add or replace columns."""
        return self._then(ExpressionProcessor(_expressions(columns, named), use="with_columns"))

    def with_id(self, column: str = "id") -> Stream[Row]:
        """Add each record's stable id, which is the same on every replay."""
        return self._then(IdProcessor(column))

    def process_batches(
        self, function: Callable[[pl.DataFrame], Any], *, name: str | None = None, **pool: Unpack[OwnActors]
    ) -> Stream[Row]:
        """Call a function from frame to frame. Where batches begin and end is not promised."""
        return self._then(pooled(BatchesProcessor(function), **pool), name)

    def lookup(
        self, table: Any, *, on: str | Sequence[str], missing: Literal["null", "drop", "error"] = "null"
    ) -> Stream[Row]:
        """Add the columns of a Polars or Arrow table, or a list of dicts, by a unique key."""
        return self._then(LookupProcessor(table, on=on, missing=missing))

    def key_by(self, *keys: Selector, **named: Selector) -> KeyedStream:
        """Give each key its own windows. A key is a name, an expression or a function; results call the last "key"."""
        return KeyedStream(self, _named([(_key_name(key), key) for key in keys], named))

    def window(self, window: Window) -> WindowedStream:
        """One window over all records."""
        return KeyedStream(self, {}).window(window)

    def terminate_with_sink(self, sink: Sink, *, name: str | None = None) -> Terminated:
        self._followers.append(self._pipeline.graph.destination(require_options(sink, Sink), name))
        return Terminated(self._pipeline)

    def terminate_with_emitter(self, emitter: Emitter, *, name: str | None = None) -> Emitting:
        """End this phase at an emitter, whose triggers start further ones."""
        self._followers.append(self._pipeline.graph.destination(require_options(emitter, Emitter), name))
        return Emitting(self._pipeline, self._followers[-1])


def _test(condition: Condition[Any] | Processor, use: Literal["filter", "split"]) -> Processor:
    if isinstance(condition, Processor):  # A script from YAML, which knows its use.
        return condition
    if isinstance(condition, pl.Expr):
        return ExpressionProcessor([condition], use=use)
    return FunctionProcessor(condition, use=use)


def _expressions(columns: Sequence[Any], named: dict[str, Any]) -> list[pl.Expr]:
    values = {name: value if isinstance(value, str | pl.Expr) else pl.lit(value) for name, value in named.items()}
    listed = [each for column in columns for each in (column if isinstance(column, list | tuple) else [column])]
    return [*map(as_expression, listed), *(as_expression(value).alias(name) for name, value in values.items())]


def _key_name(key: Selector) -> str:
    return as_expression(key).meta.output_name() if isinstance(key, str | pl.Expr) else "key"


def _named(unnamed: list[tuple[str, U]], named: dict[str, U]) -> dict[str, U]:
    pairs = [*unnamed, *named.items()]
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f'results would have two fields named "{repeated[0]}"; name one with a keyword')
    return dict(pairs)


class KeyedStream:
    def __init__(self, stream: Stream[Any], keys: dict[str, Selector]) -> None:
        self._stream = stream
        self._keys = keys

    def window(self, window: Window) -> WindowedStream:
        return WindowedStream(self._stream, self._keys, require_options(window, Window))


class WindowedStream:
    def __init__(self, stream: Stream[Any], keys: dict[str, Selector], window: Window) -> None:
        self._stream = stream
        self._keys = keys
        self._window = window

    def aggregate(
        self, *aggregates: Aggregate, store: Store | None = None, durable: bool = True, **named: Aggregate
    ) -> Stream[Row]:
        """A record for each key and window: the keys, `window_start`, `window_end` and the aggregates.

        Args:
            store: keeps open windows, so that they need not be rebuilt by replay.
            durable: if false, records are acknowledged once merged, and a crash loses the open windows.
        """
        if not all(isinstance(each, Aggregate) for each in (*aggregates, *named.values())):
            raise ConfigError('aggregate takes the aggregates of voltray.agg, as in total=agg.sum("price")')
        window = self._window
        if isinstance(late := window.given().get("late"), Sink):
            window = type(window)(**window.given() | {"late": self._stream._pipeline.graph.side_sink(late, "late")})
        chosen = _named([(each.default_name(), each) for each in aggregates], named)
        emitter = WindowEmitter(window=window, keys=self._keys, aggregates=chosen, store=store, durable=durable)
        return self._stream.terminate_with_emitter(emitter).emit(AT_WINDOW_END)


class Emitting:
    """An emitter, at which a phase has ended."""

    def __init__(self, pipeline: Pipeline, vertex: Vertex) -> None:
        self._pipeline = pipeline
        self._vertex = vertex

    def emit(self, trigger: str) -> Stream[Any]:
        """The records of one trigger. Call it again for another."""
        emitter = self._vertex.options
        assert isinstance(emitter, Emitter)
        if trigger not in emitter.triggers:
            raise ConfigError(
                f'emitter "{emitter.kind()}" has no trigger "{trigger}"{suggestion(trigger, emitter.triggers)}'
            )
        return Stream(self._pipeline, self._vertex.outlets[trigger])


class Terminated:
    """A stream that has reached a sink, so that its pipeline can run."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def _repr_html_(self) -> str | None:
        return self.pipeline._repr_html_()

    def execute(self, **options: Unpack[RunOptions]) -> ExecutionReport:
        """Run the whole pipeline until its input ends, or until Ctrl-C or SIGTERM has drained it."""
        return self.pipeline.execute(**options)

    def start(self, **options: Unpack[RunOptions]) -> Job:
        """Start the whole pipeline, and return at once."""
        return self.pipeline.start(**options)
