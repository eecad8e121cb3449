"""A provider of WebSockets on loopback."""

import threading

from websockets.sync.server import serve


class SocketProvider:
    def __enter__(self):
        self._server = serve(
            self._handle,
            "127.0.0.1",
            0,
            process_request=self._check,
            select_subprotocol=lambda _, offered: offered[0] if offered else None,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        return self

    def __exit__(self, *details):
        self._server.shutdown()

    def _handle(self, socket):
        self.talk(socket)

    def _check(self, socket, request):
        self.request = request
        return socket.respond(401, "A wrong key.") if "refuse" in request.path else None
