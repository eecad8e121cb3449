"""Imported once by the fork server of `forked.py`, so that its children start at once."""

import gc
import importlib
import pkgutil

import tokenbook

# These need optional or slow libraries, and few commands use them.
_LEFT_OUT = (".sdk", ".web", ".proxy", ".clickhouse", ".valkey", "bigquery", "__main__")

for module in pkgutil.walk_packages(tokenbook.__path__, "tokenbook."):
    if not any(part in module.name for part in _LEFT_OUT):
        importlib.import_module(module.name)
gc.freeze()
