"""`make bench`. docs/performance.md has the method and the current figures."""

import argparse
import tempfile
from pathlib import Path

from bench import proxies

parser = argparse.ArgumentParser(prog="python -m bench")
parser.add_argument("--proxies", nargs="*", choices=proxies.PROXIES, default=list(proxies.PROXIES))
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--seconds", type=float, default=3)
options = parser.parse_args()

if options.proxies:
    with tempfile.TemporaryDirectory() as folder:
        proxies.run(Path(folder), options.proxies, options.rounds, options.seconds)
