"""The list prices of genai-prices, from a cached file: importing it takes most of a second."""

import hashlib
import os
from contextlib import suppress
from decimal import Context, localcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import msgspec
import platformdirs

from tokenbook.core.home import make_private_folder
from tokenbook.pricing.cards import Listing


class _CacheFile(msgspec.Struct):
    stamp: str
    # Left encoded, so that only the providers in use are decoded.
    providers: dict[str, msgspec.Raw]


@cache
def listings(catalog_provider: str) -> list[Listing]:
    encoded = _catalog().get(catalog_provider)
    return msgspec.json.decode(encoded, type=list[Listing]) if encoded else []


@cache
def _catalog() -> dict[str, msgspec.Raw]:
    here = Path(__file__).parent
    spec = find_spec("genai_prices")
    rates = Path(spec.origin if spec and spec.origin else "").with_name("data.py")
    inputs = [path.stat() for path in (rates, here / "compile.py", here / "cards.py")]
    stamp = " ".join(f"{stat.st_size}@{stat.st_mtime_ns}" for stat in inputs)
    installation = hashlib.sha256(os.fsencode(rates)).hexdigest()[:12]
    path = platformdirs.user_cache_path("tokenbook", False) / f"prices-{installation}.json"
    with suppress(OSError, msgspec.DecodeError):
        cached = msgspec.json.decode(path.read_bytes(), type=_CacheFile)
        if cached.stamp == stamp:
            return cached.providers

    with localcontext(Context()):  # Not the calling program's, whose precision may be low.
        from tokenbook.pricing.compile import compile_catalog

        compiled = compile_catalog()
    providers = {name: msgspec.Raw(msgspec.json.encode(rows)) for name, rows in compiled.items()}
    with suppress(OSError):  # Without a cache, the next start is only slower.
        make_private_folder(path.parent)
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        draft.write_bytes(msgspec.json.encode(_CacheFile(stamp, providers)))
        draft.replace(path)
    return providers
