"""A provider on loopback that answers as each test tells it to."""

import json
import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class ProviderRequest(BaseHTTPRequestHandler):
    """One request, and the means to answer it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.visits.append(Seen(self))
        self.server.answer(self)

    do_GET = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_OPTIONS = do_CONNECT = do_POST

    def log_message(self, *arguments):
        pass

    def json(self):
        return json.loads(self.body)

    def head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def respond(self, body, status=200, headers=(), content_type="application/json"):
        data = body if isinstance(body, bytes | str) else json.dumps(body)
        data = data.encode() if isinstance(data, str) else data
        self.head(status, [("content-type", content_type), ("content-length", len(data)), *headers])
        if self.command != "HEAD":
            self.wfile.write(data)

    def begin_stream(self, headers=(), content_type="text/event-stream"):
        self.head(200, [("content-type", content_type), ("transfer-encoding", "chunked"), *headers])

    def chunk(self, data):
        data = data.encode() if isinstance(data, str) else data
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def stream(self, body, size=97, headers=(), content_type="text/event-stream"):
        data = body.encode() if isinstance(body, str) else body
        self.begin_stream(headers, content_type)
        for start in range(0, len(data), size):
            self.chunk(data[start : start + size])
        self.chunk(b"")

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def is_hung_up_on(self, within):
        self.close_connection = True
        with suppress(ConnectionError):
            readable = select.select([self.connection], [], [], within)[0]
            return bool(readable) and not self.connection.recv(1)
        return True


class Seen:
    """A copy of a request, since one ProviderRequest serves every request of its connection."""

    def __init__(self, visit):
        self.method, self.path = visit.command, visit.path
        self.headers, self.body = visit.headers, visit.body


class Provider(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), ProviderRequest)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.visits = []
        self.answer = lambda visit: visit.respond({})

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # Many tests cut connections on purpose.
