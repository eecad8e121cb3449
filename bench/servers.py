"""Starts each proxy under test against the fake provider, on loopback only."""

import json
import os
import socket
import subprocess
import sys
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PEER_ENVIRONMENTS = Path(".bench").absolute()
MODEL = "gpt-5.4-mini"
TRANSLATED_MODELS = {
    "Gemini": "gemini/gemini-2.5-flash-lite",
    "Claude": "anthropic/claude-sonnet-4-6",
}

TENSORZERO_CONFIG = """
[gateway]
observability.enabled = false
[object_storage]
type = "disabled"
[models.m]
routing = ["loopback"]
[models.m.providers.loopback]
type = "openai"
model_name = "{model}"
api_base = "{upstream}/v1"
api_key_location = "none"
"""
TENSORZERO_PROGRAM = """
import pathlib, sys, threading, tensorzero
gateway = tensorzero._start_http_gateway(
    config_file=sys.argv[1], clickhouse_url=None, postgres_url=None, valkey_url=None,
    async_setup=False,
)
pathlib.Path(sys.argv[2]).write_text(gateway.base_url)
threading.Event().wait()
"""
LITELLM_OFFLINE = {"LITELLM_TELEMETRY_DISABLED": "True"} | {
    f"LITELLM_LOCAL_{name}": "True"
    for name in (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
}


class Server:
    """A running proxy, with the URL, model and key to call it with."""

    # The second is the most that a load may have sent without waiting for the response.
    answered_calls = unanswered_calls = 0

    def __init__(self, process, url, model, key="sk-bench"):
        self.process, self.url, self.model, self.key = process, url, model, key

    def tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        """With that of children that have ended, or the sum would fall when one does."""
        return sum(sum(member.cpu_times()[:4]) for member in self.tree())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(ready, what):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(OSError):
            if answer := ready():
                return answer
        time.sleep(0.1)
    raise TimeoutError(f"{what} did not start.")


def wait_for_port(port):
    wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() or True, f"Port {port}")


@contextmanager
def running(command, folder, **environment):
    with (folder / "servers.log").open("a") as log:
        process = psutil.Popen(
            list(map(str, command)), env=os.environ | environment, stdout=log, stderr=log
        )
        try:
            yield process
        finally:
            process.terminate()
            process.wait(60)


def peer_bin_folder(name):
    """Return a peer's bin folder. The peer is installed in its own environment on first use."""
    pins = Path(__file__).with_name("peers.txt").read_text().split()
    (pin,) = (line for line in pins if line.startswith(name))
    folder = PEER_ENVIRONMENTS / name
    installed = folder / "installed"
    if not installed.exists() or installed.read_text() != pin:
        print(f"Installing {pin}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", pin], check=True)
        installed.write_text(pin)
    return folder / "bin"


@contextmanager
def provider(folder, chunk_gap_seconds=0.005):
    port = free_port()
    with running([sys.executable, "-m", "bench.upstream", port, chunk_gap_seconds], folder):
        wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


def write_settings(home, upstream, settings=""):
    names = "openai", "gemini", "anthropic", "upstage"
    table = '\n[providers.{}]\nbase_url = "{}"\nkey_env = "BENCH_PROVIDER_KEY"\n'
    tables = (table.format(name, upstream) for name in names)
    (home / "tokenbook.toml").write_text(settings + "".join(tables))


@contextmanager
def tokenbook(folder, upstream, dashboard_port=None, settings="", has_virtual_key=False):
    """The dashboard is off by default, because its start-up would count as CPU for calls."""
    port = free_port()
    folder.mkdir(exist_ok=True)
    write_settings(folder, upstream, settings)
    program, key = [sys.executable, "-m", "tokenbook"], "sk-bench"
    environment = {"TOKENBOOK_HOME": str(folder), "BENCH_PROVIDER_KEY": key}
    if has_virtual_key:
        creating = [*program, "keys", "create", "bench"]
        created = subprocess.run(
            creating, env=os.environ | environment, capture_output=True, text=True, check=True
        )
        key = created.stdout.strip()
    command = [*program, "serve", "--port", port]
    command += ["--dashboard-port", dashboard_port] if dashboard_port else ["--no-dashboard"]
    with running(command, folder, **environment) as process:
        wait_for_port(port)
        yield Server(process, f"http://127.0.0.1:{port}/openai/v1/chat/completions", MODEL, key)


@contextmanager
def tensorzero(folder, upstream):
    config, address = folder / "tensorzero.toml", folder / "tensorzero.url"
    config.write_text(TENSORZERO_CONFIG.format(model=MODEL, upstream=upstream))
    command = [peer_bin_folder("tensorzero") / "python", "-c", TENSORZERO_PROGRAM, config, address]
    with running(command, folder, TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS="1") as process:
        url = wait_for(address.read_text, "TensorZero").rstrip("/")
        yield Server(process, f"{url}/chat/completions", "tensorzero::model_name::m")


@contextmanager
def litellm(folder, upstream):
    port, config = free_port(), folder / "litellm.yaml"
    route = {"model": f"openai/{MODEL}", "api_base": f"{upstream}/v1", "api_key": "none"}
    models = [{"model_name": "m", "litellm_params": route}]
    for name in TRANSLATED_MODELS.values():
        translated = {"model": name, "api_base": upstream, "api_key": "none"}
        models.append({"model_name": name, "litellm_params": translated})
    config.write_text(json.dumps({"model_list": models}))
    command = [peer_bin_folder("litellm") / "litellm", "--config", config, "--host", "127.0.0.1"]
    environment = LITELLM_OFFLINE | {"LITELLM_MASTER_KEY": "sk-bench"}
    with running([*command, "--port", port], folder, **environment) as process:
        wait_for_port(port)
        yield Server(process, f"http://127.0.0.1:{port}/v1/chat/completions", "m")
