"""Stand-ins on loopback for the services that alerts go to."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

SECRET = "s3cret-0f-the-hook"


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.received = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Webhook(_Server):
    """`status` is what it answers; with None it hangs up. It waits for `awake` before either."""

    def __init__(self):
        super().__init__(_Post)
        self.url = f"json://user:{SECRET}@{self.address}/{SECRET}"
        self.status, self.visits, self.awake = 200, 0, threading.Event()
        self.awake.set()

    @property
    def titles(self):
        return [message["title"] for message in self.received]


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        hook.visits += 1
        hook.awake.wait(30)
        if hook.status == 200:
            hook.received.append(message)
        if hook.status:
            self.send_response(hook.status)
            self.send_header("content-length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

    def log_message(self, *_):
        pass


class Mailbox(_Server):
    def __init__(self):
        super().__init__(_Smtp)
        self.url = f"mailto://{self.address}?from=book@example.com&to=ops@example.com"


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for command in self.rfile:
            if command.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                raw = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.received.append(
                    email.message_from_bytes(raw, policy=email.policy.default)
                )
            self.wfile.write(b"250 ok\r\n")
