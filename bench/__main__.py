"""`make bench`. docs/how-it-works/performance.md has the method and the current figures."""

import argparse
import tempfile
from pathlib import Path

from bench import (
    allowances,
    automatic_tags,
    bodies,
    budgets,
    clickhouse,
    cloud_bills,
    features,
    history,
    imports,
    in_process,
    large,
    month_end,
    pages,
    proxies,
    servers,
    status,
    storing,
    tracking,
    translation,
    whatif,
)
from bench.limits import run as limits

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("--peers", nargs="*", choices=proxies.PEERS, default=list(proxies.PEERS))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--seconds", type=float, default=2)
parser.add_argument("--seed", type=int, default=1)

PARTS = {
    "meter": in_process.meter,
    "proxy": lambda folder: proxies.run(folder, options.peers, options.rounds, options.seconds),
    "apis": lambda folder: proxies.run_apis(folder, options.rounds, options.seconds),
    "bodies": lambda folder: bodies.run(folder, min(options.rounds, 3), 1),
    "budgets": lambda folder: budgets.run(folder, options.rounds, options.seconds),
    "allowances": lambda folder: allowances.run(folder, options.rounds, options.seconds),
    "limits": lambda folder: limits.run(folder, options.seed, 120),
    "translation": lambda folder: translation.run(folder, options.rounds, options.seconds),
    "tracking": tracking.run,
    "tags": automatic_tags.run,
    "pages": lambda folder: pages.run(servers.PEER_ENVIRONMENTS / "ledgers", folder),
    "imports": imports.exchanges,
    "agents": imports.agents,
    "history": history.run,
    "bills": cloud_bills.run,
    "features": lambda _: features.run(servers.PEER_ENVIRONMENTS / "ledgers"),
    "status": lambda _: status.run(servers.PEER_ENVIRONMENTS / "ledgers"),
    "month": lambda _: month_end.run(servers.PEER_ENVIRONMENTS / "ledgers"),
    "whatif": lambda _: whatif.run(servers.PEER_ENVIRONMENTS / "ledgers"),
    "clickhouse": lambda _: clickhouse.run(servers.PEER_ENVIRONMENTS / "ledgers"),
    # Its ledgers take 8 GB and long to build, so they are kept.
    "large": lambda _: large.reports(servers.PEER_ENVIRONMENTS / "ledgers"),
    "growth": lambda folder: large.growth(folder, servers.PEER_ENVIRONMENTS / "ledgers"),
    "storing": lambda folder: storing.run(folder, servers.PEER_ENVIRONMENTS / "ledgers"),
}
parser.add_argument("--only", choices=PARTS)
options = parser.parse_args()
for name, run in PARTS.items():
    if options.only in (None, name):
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder))
