"""A proxy that passes a client's requests on unchanged, and pairs each with its prompt and reply.

It also answers the worker, which asks what to recite. One request is passed on at a time, so the
worker's question is always about the latest one.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from devkit.clients.reply import Reply

# The address in docs/clients.md. It is always free in a new network namespace.
_ADDRESS = ("127.0.0.1", 8000)
_SCRIPT_PATH = "/script"
SCRIPT_URL = f"http://{_ADDRESS[0]}:{_ADDRESS[1]}{_SCRIPT_PATH}"
_PER_CONNECTION = ("connection", "content-length", "transfer-encoding")


@dataclass
class Exchange:
    path: str
    request: bytes
    status: int = 0
    response: bytes = b""
    # These two stay empty unless the request reaches the worker.
    prompt: Sequence[int] = ()
    reply: Reply | None = None


class Recorder(ThreadingHTTPServer):
    def __init__(self, upstream: str, model: Callable[[Sequence[int]], Reply]) -> None:
        super().__init__(_ADDRESS, _Handler)
        self.upstream = urlsplit(upstream).netloc
        self.model = model
        self.exchanges: list[Exchange] = []
        self.one_at_a_time = threading.Lock()


@contextmanager
def recording(upstream: str, model: Callable[[Sequence[int]], Reply]) -> Iterator[list[Exchange]]:
    with Recorder(upstream, model) as recorder:
        threading.Thread(target=recorder.serve_forever, args=(0.05,)).start()
        try:
            yield recorder.exchanges
        finally:
            recorder.shutdown()
            # A client may have left while its last request was still being answered.
            recorder.one_at_a_time.acquire(timeout=60)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Recorder

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == _SCRIPT_PATH:
            self._give_script(json.loads(body))
        else:
            with self.server.one_at_a_time:
                self._pass_on(Exchange(self.path, body))

    do_GET = do_HEAD = do_POST

    def _give_script(self, prompt: list[int]) -> None:
        exchange = self.server.exchanges[-1]
        exchange.prompt, exchange.reply = prompt, self.server.model(prompt)
        script = exchange.reply.script.encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(script)))
        self.end_headers()
        self.wfile.write(script)

    def _pass_on(self, exchange: Exchange) -> None:
        self.server.exchanges.append(exchange)
        with closing(HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, exchange.request, dict(self.headers))
            response = upstream.getresponse()
            exchange.status = response.status
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in _PER_CONNECTION:
                    self.send_header(name, value)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while piece := response.read1():
                exchange.response += piece
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            if self.command != "HEAD":
                self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: object) -> None:
        pass
