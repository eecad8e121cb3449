"""ClickHouse's HTTP interface around its real engine, as far as the client library uses it.

python clickhouse_server.py FOLDER PORT PASSWORD prints its port once it listens on loopback.
"""

import base64
import io
import re
import socket
import sys
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import clickhouse_connect
import lz4.frame
from clickhouse_connect.driver._backend.chdb_backend import CHDB_TRANSPORT_SETTINGS
from clickhouse_connect.driver.exceptions import DatabaseError

FOLDER, PORT, PASSWORD = sys.argv[1:]
INSERT = re.compile(rb"INSERT INTO (\S+) \((.*?)\) FORMAT Native\n")
FORMAT = re.compile(r"\s+FORMAT (\w+)\s*$")
idle = defaultdict(list)


@contextmanager
def session(settings):
    """Requests run side by side, as on a server, so each needs a session to itself."""
    pool = idle[tuple(sorted(settings.items()))]
    try:
        client = pool.pop()
    except IndexError:
        client = clickhouse_connect.get_client(dsn=f"chdb://{FOLDER}", settings=settings)
    try:
        yield client
    finally:
        pool.append(client)


def run(parameters, body):
    settings = {k: v for k, v in parameters.items() if k not in {"query", *CHDB_TRANSPORT_SETTINGS}}
    with session(settings) as client:
        client.database = parameters.get("database", "default")
        if insert := INSERT.match(body):
            names = [name.strip(" `") for name in insert[2].decode().split(",")]
            client.raw_insert(insert[1].decode(), names, body[insert.end() :], fmt="Native")
            return b""
        sql = parameters.get("query", "") + body.decode()
        named = FORMAT.search(sql[-40:])
        if named or sql.startswith(("SELECT", "EXISTS")):
            sql = sql.removesuffix(named[0]) if named else sql
            return client.raw_query(sql, fmt=named[1] if named else "TabSeparated")
        client.command(sql)
        return b""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.body()
        given = base64.b64decode(self.headers["Authorization"].split()[1]).decode()
        if given.partition(":")[2] != PASSWORD:
            return self.respond(
                403, b"Code: 516. Authentication failed. (AUTHENTICATION_FAILED)", 516
            )
        try:
            return self.respond(200, run(dict(parse_qsl(urlsplit(self.path).query)), body))
        except DatabaseError as error:
            return self.respond(500, str(error).encode(), error.code or 1000)

    do_GET = do_POST

    def body(self):
        chunks = [self.rfile.read(int(self.headers.get("Content-Length", 0)))]
        while "Transfer-Encoding" in self.headers:
            size = int(self.rfile.readline(), 16)
            chunks.append(self.rfile.read(size + 2)[:size])
            if not size:
                break
        if self.headers.get("Content-Encoding") == "lz4":
            return lz4.frame.open(io.BytesIO(b"".join(chunks))).read()
        return b"".join(chunks)

    def respond(self, status, body, code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-ClickHouse-Exception-Code", str(code))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client that was killed.
            super().handle_error(request, address)


with session({}), Server(("127.0.0.1", int(PORT)), Handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
