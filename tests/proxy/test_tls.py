"""TLS is verified against the system's certificates, and HTTPS_PROXY is honoured."""

import base64
import select
import socket
import ssl
import sys

import pytest
import trustme

from tests.support import responses
from tests.support.provider import Provider, ProviderRequest

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="SSL_CERT_FILE is OpenSSL's"),
]
CHAT = "/openai/v1/chat/completions"


class Tunnel(ProviderRequest):
    def do_CONNECT(self):
        self.server.visits.append((self.path, self.headers["proxy-authorization"]))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.head(200, [])
            other_end = {far: self.connection, self.connection: far}
            while data := (end := select.select(list(other_end), [], [])[0][0]).recv(65536):
                other_end[end].sendall(data)


def secure_provider(product, trusted=True, name="127.0.0.1"):
    authority = trustme.CA()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(tls)
    bundle = product.home.parent / "authorities.pem"
    (authority if trusted else trustme.CA()).cert_pem.write_to_path(bundle)
    product.environment["SSL_CERT_FILE"] = str(bundle)
    provider = Provider(tls)
    provider.answer = lambda visit: visit.stream(responses.sse(responses.chat_events()))
    return provider


@pytest.mark.parametrize("flaw", [{"trusted": False}, {"name": "other.invalid"}])
def test_a_bad_certificate_stops_the_request(product, flaw):
    with secure_provider(product, **flaw) as provider, product.serving(provider.url) as server:
        reply = server.request(CHAT, {})
        assert (reply.status, b"certificate" in reply.body, provider.visits) == (502, True, [])
        assert server.row(reply)["usage_status"] == "none"


@pytest.mark.parametrize("bypassed", [False, True])
def test_https_proxy_and_no_proxy(product, provider, bypassed):
    tunnel = provider
    tunnel.RequestHandlerClass = Tunnel
    product.environment["HTTPS_PROXY"] = tunnel.url.replace("//", "//name:word@")
    product.environment["NO_PROXY"] = "127.0.0.1" if bypassed else ""
    with secure_provider(product) as secure, product.serving(secure.url) as server:
        assert server.row(server.request(CHAT, {}))["cost_usd"] == "0.003"
    login = "Basic " + base64.b64encode(b"name:word").decode()
    assert tunnel.visits == ([] if bypassed else [(f"127.0.0.1:{secure.server_port}", login)])
    assert "proxy-authorization" not in secure.visits[0].headers
