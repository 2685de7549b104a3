"""Makes the HTTP sink's requests, and decides what each answer means."""

from __future__ import annotations

import asyncio
import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from yarl import URL

from voltray.connectors.http.client import HttpConnection, Reply, Session
from voltray.core.batch import Batch, Rejection
from voltray.core.context import Context
from voltray.core.destinations import Writer
from voltray.core.errors import AccessRefused, Outage

_BAD_CONTENT = {400, 409, 412, 413, 414, 415, 422, 431}
_BAD_PATH = {404, 410}
_PASSING = {408, 423, 425, 429}
_LONGEST_PAUSE_SECONDS = 60


class Message(msgspec.Struct, gc=False):
    body: bytes
    content_type: str
    id: str
    segment: str | None
    headers: dict[str, str] | None


class Target(NamedTuple):
    where: str
    url: URL
    method: str
    concurrency: int
    batch_size: int


Lane = deque[range]
"""Requests that go one after another, each as its rows of the batch."""


class HttpWriter(Writer):
    def __init__(self, connection: HttpConnection, target: Target, context: Context) -> None:
        self._target = target
        self._context = context
        self._largest = connection.max_content_size
        self._loop = asyncio.new_event_loop()
        self._session = self._loop.run_until_complete(self._open(connection))
        # What is left of a batch is kept over an outage, so that only that is sent again.
        self._batch: Batch | None = None
        self._lanes: deque[Lane] = deque()
        self._rejections: list[Rejection] = []
        self._failed = False
        self._pause = 0

    async def _open(self, connection: HttpConnection) -> Session:
        return Session(connection, self._target.where, self._context.clock)

    def write(self, batch: Batch) -> Sequence[Rejection]:
        if batch is not self._batch:
            self._batch, self._lanes, self._rejections = batch, self._plan(batch.rows()), []
        pause, self._pause = self._pause, 0
        self._context.clock.sleep(pause)
        self._loop.run_until_complete(self._send_all(batch.rows()))
        self._batch = None
        return sorted(self._rejections)

    def _plan(self, messages: list[Message]) -> deque[Lane]:
        lanes: dict[object, Lane] = defaultdict(deque)
        for rows in self._requests(messages):
            lanes[self._target.concurrency > 1 and (messages[rows.start].segment or rows)].append(rows)
        return deque(lanes.values())

    def _requests(self, messages: list[Message]) -> Iterator[range]:
        first = size = 0
        for row, message in enumerate(messages):
            size += len(message.body) + 1
            if row > first and (row - first == self._target.batch_size or size > self._largest):
                yield range(first, row)
                first, size = row, len(message.body) + 1
        if messages:
            yield range(first, len(messages))

    async def _send_all(self, messages: list[Message]) -> None:
        # The loop has stood still since the last batch, and has yet to notice connections that the server has closed.
        await asyncio.sleep(0)
        self._failed = False
        workers = [self._work(messages) for _ in range(min(self._target.concurrency, len(self._lanes)))]
        for failure in filter(None, await asyncio.gather(*workers, return_exceptions=True)):
            raise failure

    async def _work(self, messages: list[Message]) -> BaseException | None:
        while self._lanes and not self._failed:
            lane = self._lanes.popleft()
            try:
                while lane:
                    self._context.clock.sleep(0)
                    rows = lane[0]
                    self._settle(lane, await self._send(messages[rows.start : rows.stop]), messages[rows.start])
            except Outage as outage:
                self._failed = True
                self._lanes.appendleft(lane)
                return outage
        return None

    async def _send(self, messages: list[Message]) -> Reply:
        first, url = messages[0], self._target.url
        if self._target.batch_size > 1:
            body, content_type = b"\n".join([*(each.body for each in messages), b""]), "application/x-ndjson"
        else:
            body, content_type = first.body, first.content_type
        if first.segment:
            url = url.with_path(f"{url.raw_path.rstrip('/')}/{first.segment}", encoded=True, keep_query=True)
        ids = "\n".join(each.id for each in messages).encode(errors="backslashreplace")
        headers = {"content-type": content_type, "idempotency-key": hashlib.sha256(ids).hexdigest()[:32]}
        return await self._session.request(self._target.method, url, headers | (first.headers or {}), body)

    def _settle(self, lane: Lane, reply: Reply, first: Message) -> None:
        where, status = self._target.where, reply.status
        gone = status in _BAD_PATH and first.segment is not None
        if status < 300 or (gone and self._target.method == "DELETE"):
            self._context.note_success()
            lane.popleft()
        elif status in _BAD_CONTENT or gone:
            rows = lane.popleft()
            if len(rows) == 1:
                self._rejections.append(Rejection(rows.start, f"{where} answered {reply.text}"))
            else:
                lane.extendleft([rows[len(rows) // 2 :], rows[: len(rows) // 2]])
        elif status >= 500 or status in _PASSING:
            self._pause = min(int(reply.retry_after), _LONGEST_PAUSE_SECONDS) if reply.retry_after.isdecimal() else 0
            raise Outage(f"{where} is not available: it answered {reply.text}")
        else:
            advice = "; redirects are not followed, so give the final url" if status < 400 else ""
            raise AccessRefused(f"{where} refused us: it answered {reply.text}{advice}")

    def close(self) -> None:
        self._loop.run_until_complete(self._session.close())
        self._loop.close()
