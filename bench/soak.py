"""Measures the server's memory with many streams open: `python -m bench.soak`."""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import proxies, servers
from bench.load import chat_request, run_load

# A stream of 200 chunks then lasts 50 seconds, and is replaced when it ends.
CHUNK_GAP_SECONDS = 0.25
SAMPLES = 12


def run(folder, streams, seconds, size):
    most_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] % 2**63, 10_240)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print("| Second | Open streams | Resident memory of all processes |\n| ---: | ---: | ---: |")
    with (
        servers.provider(folder, CHUNK_GAP_SECONDS) as upstream,
        servers.tokenbook(folder, upstream, servers.free_port()) as server,
        ThreadPoolExecutor() as pool,
    ):
        request = chat_request(server.url, server.model, size, True)
        load, began = pool.submit(run_load, server.url, request, streams, seconds), time.monotonic()
        for sample in range(1, SAMPLES + 1):
            time.sleep(max(began + seconds * sample / SAMPLES - time.monotonic(), 0))
            tree = server.tree()
            megabytes = sum(member.memory_info().rss for member in tree) / 1e6
            far_ends = [each.raddr for member in tree for each in member.net_connections("tcp")]
            held = sum(bool(end) and upstream.endswith(f":{end.port}") for end in far_ends)
            print(f"| {time.monotonic() - began:.0f} | {held:,} | {megabytes:.0f} MB |", flush=True)
        calls = len(load.result())
    server.answered_calls = calls
    proxies.check_ledger(folder, {server: proxies.COST_PER_CALL})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.soak")
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--request-bytes", type=int, default=2000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), options.streams, options.seconds, options.request_bytes)
