"""One actor of a stage's pool."""

from __future__ import annotations

import asyncio
import pickle
import threading
import time
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from voltray.actors.actor import Settings, Shell

if TYPE_CHECKING:
    from voltray.core.errors import VoltrayError
    from voltray.core.stages import Stage

_MOST_BYTES_GATHERED = 32 * 2**20
_END = None


class _Request(NamedTuple):
    attempt: int
    payload: bytes
    reply: Future[bytes]


class ReplicaActor:
    """Its methods are coroutines, so that any number of callers can wait. The stage outlives attempts."""

    def __init__(self, settings: Settings) -> None:
        self._shell = Shell(settings)
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._attempt = 0
        self._thread: threading.Thread | None = None

    async def start(self, address: tuple[str, int], attempt: bytes, threads: int) -> None:
        from voltray.actors.pools import pools_in
        from voltray.core.context import Context
        from voltray.engine.messages import Address

        loaded = await asyncio.to_thread(pickle.loads, attempt)
        self._attempt = max(self._attempt, loaded.number)
        if self._thread:
            return
        seat = self._shell.seat
        seat.address = Address(*address)
        pool = pools_in(loaded.plan)[seat.address.stage]
        context = Context(
            pipeline=loaded.plan.name,
            run_id=loaded.run_id,
            stage=seat.address.stage,
            instance=seat.address.instance,
            instances=pool.replicas,
            attempt=loaded.number,
            threads=threads,
            gpus=pool.gpus,
            meter=seat.meter,
            fetch=seat.fetch,
        )
        self._thread = threading.Thread(target=self._work, args=(pool.processor, context), daemon=True)
        self._thread.start()
        self._shell.settle()

    async def apply(self, attempt: int, payload: bytes) -> bytes:
        request = _Request(attempt, payload, Future())
        self._requests.put(request)
        return await asyncio.wrap_future(request.reply)

    async def answer(self, question: int, answer: Any) -> None:
        self._shell.link.answer(question, answer)

    async def collect(self) -> bytes:
        return await asyncio.to_thread(self._shell.collect)

    async def close(self) -> None:
        self._requests.put(_END)
        if self._thread:
            await asyncio.to_thread(self._thread.join)

    def _work(self, processor: Any, context: Any) -> None:
        from voltray.actors.pools import serve
        from voltray.core.batch import dumps
        from voltray.core.context import log, running
        from voltray.engine.messages import Failed

        running.context = context
        try:
            stage: Stage = context.retrying(partial(processor.open, context))
        except BaseException as error:
            failure = _fatal(context.stage, error)
            self._shell.tell_supervisor(self._attempt, Failed(self._shell.seat.address, failure))
            # That attempt may be over already, so the callers of the next are told too.
            while (requests := self._gather()) is not None:
                for request in requests:
                    request.reply.set_result(dumps(failure))
            return
        while (requests := self._gather()) is not None:
            began = time.monotonic()
            try:
                data = [pickle.loads(request.payload) for request in requests]
                replies = list(map(dumps, serve(stage, data, processor.keeps_records)))
            except BaseException as error:
                replies = [dumps(_fatal(context.stage, error))] * len(requests)
            context.count("pool_busy_seconds", time.monotonic() - began)
            context.count("pool_batches")
            context.count("pool_requests", len(requests))
            for request, reply in zip(requests, replies, strict=True):
                request.reply.set_result(reply)
        try:
            stage.close()
        except Exception as error:
            log.error("%s", _fatal(context.stage, error))

    def _gather(self) -> list[_Request] | None:
        """Whatever waits, from any partition, or `None` at the end. Nothing waits for a batch to fill."""
        requests: list[_Request] = []
        size = 0
        while not requests or (size < _MOST_BYTES_GATHERED and not self._requests.empty()):
            if (request := self._requests.get()) is _END:
                return None
            if request.attempt < self._attempt:
                request.reply.cancel()
            else:
                requests.append(request)
                size += len(request.payload)
        return requests


def _fatal(stage: str, error: BaseException) -> VoltrayError:
    from voltray.core.errors import VoltrayError, summary, user_traceback

    if isinstance(error, VoltrayError):
        return error
    return VoltrayError(f"{stage} failed:\n{user_traceback(error) or summary(error)}")
