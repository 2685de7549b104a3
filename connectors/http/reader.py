"""The HTTP source's server. On a thread of its own, it can refuse requests while the pipeline is busy."""

from __future__ import annotations

import asyncio
import hmac
import logging
import threading
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.http import HttpProcessingError

from voltray.connectors.network.arrivals import Arrivals
from voltray.connectors.network.sockets import listen
from voltray.core.addresses import address
from voltray.core.chunk import Chunk
from voltray.core.context import Context
from voltray.core.errors import VoltrayError, summary
from voltray.core.formats.contract import chosen
from voltray.core.records import Headers
from voltray.core.sources import Assignment, Reader
from voltray.core.values import seconds

if TYPE_CHECKING:
    from voltray.connectors.http.source import HttpSource

_TYPES_WITH_LINES = {"application/x-ndjson", "application/ndjson", "application/jsonl", "application/x-jsonlines"}
_BYTES_PER_READ = 4 * 2**20
_OVERHEAD_BYTES = 4096
"""What a waiting request is taken to cost beside its body."""
_SECONDS_TO_CLOSE = 1
_STOPPING = 503, "the pipeline is stopping; send the request again"

# The server's own lines quote malformed requests, and with them any credentials.
_server_log = logging.getLogger("voltray.http")
_server_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))

Answer = tuple[int, str]


@dataclass(slots=True)
class _Request:
    messages: list[bytes]
    size: int
    headers: Headers | None
    answer: asyncio.Future[Answer]


class _Server:
    def __init__(self, source: HttpSource, context: Context) -> None:
        self.requests: SimpleQueue[_Request] = SimpleQueue()
        self._source = source
        self._context = context
        self._authorization = source.auth.authorization().encode() if source.auth else None
        self._types = {each.partition(";")[0].strip().lower() for each in source.expected_content_types}
        self._idle_seconds = seconds(source.read_idle_timeout)
        self._waiting_bytes = 0
        self._unanswered: set[asyncio.Future[Answer]] = set()
        self._tls = source.ssl.server_context() if source.ssl else None
        self._socket = listen(address(source.address), "tcp", {}, context)
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self.thread = threading.Thread(target=self._run, name="http-source", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with self._socket, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = web.Server(self._handle, access_log=None, logger=_server_log)
        runner = web.ServerRunner(server, shutdown_timeout=_SECONDS_TO_CLOSE)
        await runner.setup()
        await web.SockSite(runner, self._socket, ssl_context=self._tls, backlog=1024).start()
        await self._stop.wait()
        _resolve(list(self._unanswered), _STOPPING)
        await runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        status, text = self._refusal(request) or await self._take(request)
        if status == 200:
            return web.Response()
        self._context.count("requests_refused")
        scheme = 'Basic realm="voltray"' if self._source.auth and self._source.auth.username else "Bearer"
        hints = {401: {"WWW-Authenticate": scheme}, 405: {"Allow": "POST"}, 503: {"Retry-After": "1"}}
        response = web.Response(status=status, text=f"{text}\n", headers=hints.get(status))
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.force_close()
        return response

    def _refusal(self, request: web.BaseRequest) -> Answer | None:
        source = self._source
        if self._authorization:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, self._authorization):
                return 401, "the credentials are missing or wrong"
        if source.path and request.path != source.path:
            return 404, "there is nothing at this path"
        if request.method != "POST":
            return 405, "send records with POST"
        if self._types and request.content_type not in self._types:
            return 415, f"the content type must be {' or '.join(sorted(self._types))}"
        return self._excess(request.content_length or 0, 0)

    def _excess(self, size: int, counted: int) -> Answer | None:
        if size > self._source.max_request_bytes:
            return 413, f"the body is larger than {self._source.max_request_bytes:,} bytes"
        if self._waiting_bytes - counted >= self._source.max_waiting_bytes:
            return 503, "the pipeline is busy; send the request again"
        return None

    async def _take(self, request: web.BaseRequest) -> Answer:
        parts: list[bytes] = []
        size = 0
        self._waiting_bytes += _OVERHEAD_BYTES
        try:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            while not request.content.at_eof():
                parts.append(request.content.read_nowait() or await self._next_part(request))
                size += len(parts[-1])
                self._waiting_bytes += len(parts[-1])
                if excess := self._excess(size, size + _OVERHEAD_BYTES):
                    return excess
            return await self._deliver(request, b"".join(parts))
        except TimeoutError:
            return 408, "the rest of the body did not come"
        except (OSError, HttpProcessingError, web.RequestPayloadError):
            return 400, "the body is cut short, or is not encoded as its headers say"
        finally:
            self._waiting_bytes -= size + _OVERHEAD_BYTES

    async def _next_part(self, request: web.BaseRequest) -> bytes:
        async with asyncio.timeout(self._idle_seconds):
            return await request.content.readany()

    async def _deliver(self, request: web.BaseRequest, body: bytes) -> Answer:
        if self._stop.is_set():
            return _STOPPING
        messages = list(filter(None, body.splitlines())) if request.content_type in _TYPES_WITH_LINES else [body]
        if not messages:
            return 200, ""
        headers = [
            (name, value.encode(errors="surrogateescape"))
            for name in self._source.headers
            for value in request.headers.getall(name, ())
        ]
        answer: asyncio.Future[Answer] = self._loop.create_future()
        self._unanswered.add(answer)
        self.requests.put(_Request(messages, len(body), headers or None, answer))
        try:
            return await answer
        finally:
            self._unanswered.discard(answer)

    def answer(self, requests: Sequence[_Request], answer: Answer) -> None:
        self._loop.call_soon_threadsafe(_resolve, [request.answer for request in requests], answer)

    def close(self) -> None:
        with suppress(RuntimeError):  # The loop has already ended.
            self._loop.call_soon_threadsafe(self._stop.set)
        self.thread.join()


def _resolve(futures: Sequence[asyncio.Future[Answer]], answer: Answer) -> None:
    for future in futures:
        if not future.done():
            future.set_result(answer)


class HttpReader(Reader):
    def __init__(self, source: HttpSource, assignment: Assignment, context: Context) -> None:
        ((partition, position),) = assignment.starts.items()
        self._arrivals = Arrivals("http", partition, position)
        self._decode = chosen(source.format).decoder(source.schema, context) if source.format else None
        self._unchecked: list[_Request] = []
        self._unconfirmed: deque[tuple[int, list[_Request]]] = deque()
        self._server = _Server(source, context)

    def read(self, limit: int, timeout: float) -> Sequence[Chunk]:
        if not self._server.thread.is_alive():
            raise VoltrayError("the HTTP source's server has died")
        if not self._unchecked:
            self._gather(limit, timeout)
        requests = self._decodable(self._unchecked) if self._unchecked else []
        self._unchecked = []
        if not requests:
            return []
        headers = [request.headers for request in requests for _ in request.messages]
        chunk = self._arrivals.chunk(_messages(requests), header_lists=headers if any(headers) else None)
        self._unconfirmed.append((chunk.end, requests))
        return [chunk]

    def _gather(self, limit: int, timeout: float) -> None:
        size = 0
        with suppress(Empty):
            while limit > 0 and size < _BYTES_PER_READ:
                self._unchecked.append(request := self._server.requests.get(timeout=timeout))
                limit, size, timeout = limit - len(request.messages), size + request.size, 0

    def _decodable(self, requests: list[_Request]) -> list[_Request]:
        """Answers the others: their senders can mend them, and must not be able to stop the pipeline."""
        errors = dict(self._decode(_messages(requests))[1]) if self._decode else {}
        if not errors:
            return requests
        good = []
        first = 0
        for request in requests:
            rows = range(first, first := first + len(request.messages))
            if (bad := next((row for row in rows if row in errors), None)) is None:
                good.append(request)
            else:
                which = f"record {rows.index(bad) + 1}" if len(rows) > 1 else "the body"
                self._server.answer([request], (400, f"{which} cannot be read: {summary(errors[bad])}"))
        return good

    def caught_up(self) -> Collection[str]:
        return [self._arrivals.partition] if self._server.requests.empty() and not self._unchecked else []

    def confirm(self, partition: str, position: int) -> None:
        while self._unconfirmed and self._unconfirmed[0][0] <= position:
            self._server.answer(self._unconfirmed.popleft()[1], (200, ""))

    def close(self) -> None:
        self._server.close()


def _messages(requests: list[_Request]) -> list[bytes]:
    return list(chain.from_iterable(request.messages for request in requests))
