"""The place where one node after another runs, attempt by attempt."""

from __future__ import annotations

import traceback
import uuid
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from voltray.core.clock import Abandoned, Clock
from voltray.core.context import Context
from voltray.core.errors import VoltrayError, user_traceback
from voltray.core.meter import Meter
from voltray.core.plan import SOURCE
from voltray.core.sources import Assignment
from voltray.core.tracing import Tracer
from voltray.engine.attempt import Attempt
from voltray.engine.emitter_node import EmitterNode
from voltray.engine.messages import SUPERVISOR, Address, Close, Closed, Failed, Measured, Message, Send
from voltray.engine.node import Node
from voltray.engine.sink_node import SinkNode, TransactionalSinkNode
from voltray.engine.source_node import Keepsake, SourceNode


class Seat:
    """Keeps what outlives an attempt: the totals, and the reader of a source that cannot replay."""

    def __init__(self, address: Address, threads: int = 1) -> None:
        self.address = address
        self.threads = threads
        self.fetch: Callable[[Path], Path] = Path
        self.meter = Meter()
        self.keepsake = Keepsake()
        self._name = uuid.uuid4().hex

    def measured(self, clock: Clock) -> Measured:
        return Measured(self.address, self._name, self.meter.snapshot(clock.monotonic()))

    def close_kept_reader(self) -> None:
        reader, self.keepsake = self.keepsake.reader, Keepsake()
        if reader:
            reader.close()


class Sitting:
    """One node's life in a seat. It turns whatever goes wrong into a message for the supervisor."""

    def __init__(self, seat: Seat, attempt: Attempt, assignment: Assignment | None, clock: Clock, send: Send) -> None:
        self.over = False
        self._seat = seat
        self._attempt = attempt
        self._assignment = assignment
        self._clock = clock
        self._send = send
        self._resources = ExitStack()
        self._node: Node | None = None

    def turn(self, messages: Iterable[Message], may_block: bool) -> float | None:
        """Hand the node its messages and let it work. Returns what `Node.step` does."""
        address = self._seat.address
        try:
            self._node = self._node or self._open()
            for message in messages:
                if isinstance(message, Close):
                    self._resources.close()
                    self._end(Closed(address))
                    return None
                self._node.handle(message)
            return self._node.step(may_block)
        except VoltrayError as error:
            self._end(Failed(address, error))
        except Abandoned:
            raise
        except BaseException as error:
            reason = user_traceback(error) or "".join(traceback.format_exception(error))
            self._end(Failed(address, VoltrayError(f"{address.stage} failed:\n{reason.rstrip()}")))
        return None

    def _end(self, last: Message) -> None:
        self.over = True
        self._send(SUPERVISOR, self._seat.measured(self._clock))
        self._send(SUPERVISOR, last)

    def abandon(self) -> None:
        """Let go of connections. Errors no longer matter: the work will be done again."""
        self.over = True
        with suppress(Exception, Abandoned):
            self._resources.close()

    def _open(self) -> Node:
        seat, attempt, address = self._seat, self._attempt, self._seat.address
        seat.meter.conditions.clear()
        seat.meter.tracer = Tracer(attempt.sampling, attempt.plan.stages_before())
        context = Context(
            pipeline=attempt.plan.name,
            run_id=attempt.run_id,
            stage=address.stage,
            instance=address.instance,
            instances=attempt.counts[address.stage],
            attempt=attempt.number,
            partitions=attempt.partitions_at(address),
            source_durable=attempt.plan.source.traits().durable,
            source_replayable=attempt.plan.source.traits().replayable,
            threads=seat.threads,
            fetch=seat.fetch,
            clock=self._clock,
            meter=seat.meter,
            tracer=seat.meter.tracer,
            delivered=attempt.resumption.delivered,
            resume=attempt.resumption.resume,
        )
        common = attempt, address, context, self._send, self._resources
        if address.stage == SOURCE:
            assert self._assignment
            if seat.keepsake.context and seat.keepsake.context.partitions != context.partitions:
                seat.close_kept_reader()
            return SourceNode(*common, self._assignment, seat.keepsake)
        if address.stage in attempt.plan.emitters:
            return EmitterNode(*common)
        return (TransactionalSinkNode if attempt.plan.sinks[address.stage].transactional() else SinkNode)(*common)
