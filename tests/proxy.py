"""A loopback proxy in front of an S3 server that counts requests, and delays or breaks them."""

import http.client
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REFUSED_DELETE = (
    b"<DeleteResult><Error><Key>key</Key><Code>AccessDenied</Code><Message>Access Denied</Message>"
    b"</Error></DeleteResult>"
)


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` returns None, an HTTP status, "reset", "lose reply" or "refuse"."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target, latency):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.latency = target.removeprefix("http://"), latency
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.fault = lambda method, path: None

    def handle_error(self, request, client_address):
        """Clients hang up when they are killed, and that is expected."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        """Stay silent."""

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        length = dict(headers).get("Content-Length", 0) if self.command == "HEAD" else len(body)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        time.sleep(self.server.latency)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            return self._reply(fault, [], f"<Error><Code>{code}</Code></Error>".encode())
        if fault == "refuse":
            return self._reply(200, [], REFUSED_DELETE)
        if fault == "reset":
            return self._reset()
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(self.server.target)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            response = upstream.getresponse()
            reply = response.status, response.getheaders(), response.read()
        return self._reset() if fault == "lose reply" else self._reply(*reply)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _forward


@contextmanager
def proxy(target, latency=0.0):
    with Proxy(target, latency) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
