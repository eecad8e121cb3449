"""Real recorded exchanges. They are other projects' data, kept beside the checkout if at all."""

import gzip
import json
from functools import cache
from pathlib import Path

import pytest

CORPUS = Path(__file__).parents[3] / "shared" / "corpus"
FILES = sorted(file.name.partition(".")[0] for file in CORPUS.glob("*.jsonl.gz"))
needs_corpus = pytest.mark.skipif(not CORPUS.is_dir(), reason="../shared/corpus is not there")


@cache
def recordings(name):
    with gzip.open(CORPUS / f"{name}.jsonl.gz") as file:
        return [json.loads(line) for line in file]
