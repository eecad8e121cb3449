"""Exits with 0 if the proxy in this container is ready."""

import os

import urllib3

# The certificate of a server with TLS does not name its loopback address.
urllib3.disable_warnings()
reply = urllib3.PoolManager(cert_reqs="CERT_NONE", retries=False).request(
    "GET", os.environ["TOKENBOOK_HEALTH_URL"], timeout=4
)
raise SystemExit(0 if reply.status == 200 else reply.data.decode())
