"""A real Valkey or Redis server on a free loopback port, to stop, start and hang at will."""

import shutil
import socket
from contextlib import contextmanager

import psutil
import pytest
import valkey

from tests.support.product import eventually

PROGRAM = shutil.which("valkey-server") or shutil.which("redis-server")


class ValkeyServer:
    """`with ValkeyServer(folder) as server:`, and then `server.setting` for tokenbook.toml.

    If `durable`, it has all its data after `stop` and `start`; otherwise it comes back empty.
    `certificate` is a PEM file with its key, and makes it serve TLS alone.
    """

    def __init__(self, folder, durable=False, password=None, certificate=None):
        if not PROGRAM:
            pytest.skip("neither valkey-server nor redis-server is installed")
        folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        options = {"bind": "127.0.0.1", "port": self.port, "dir": folder, "save": ""}
        options["appendonly"] = "yes" if durable else "no"
        if password:
            options["requirepass"] = password
        if certificate:
            options |= {"port": 0, "tls-port": self.port, "tls-auth-clients": "no"}
            options |= {"tls-cert-file": certificate, "tls-key-file": certificate}
        self._command = [PROGRAM]
        for name, value in options.items():
            self._command += [f"--{name}", str(value)]
        self._log, self._is_tls, self._password = folder / "valkey.txt", bool(certificate), password
        scheme, login = "rediss" if certificate else "redis", f":{password}@" if password else ""
        self.url = f"{scheme}://{login}127.0.0.1:{self.port}"
        self.setting = f'counters = "{self.url}"\n'
        self.folder, self.process = folder, None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def client(self):
        return valkey.Valkey(
            "127.0.0.1", self.port, password=self._password, ssl=self._is_tls, ssl_cert_reqs="none"
        )

    def start(self):
        with self._log.open("w") as log:
            self.process = psutil.Popen(self._command, stdout=log, stderr=log)
        eventually(self._is_ready)

    def _is_ready(self):
        log = self._log.read_text()
        assert self.process.poll() is None, log
        return "ready to accept connections" in log.lower()

    def stop(self):
        """kill -9."""
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()

    def empty(self):
        with self.client() as client:
            client.flushall()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def hanging(self):
        """Connections are still accepted, and nothing is answered."""
        self.process.suspend()
        try:
            yield
        finally:
            self.process.resume()
