"""The holds and allowances of any number of machines. `counters.lua` describes what is kept."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import islice
from typing import Any, TypeVar

import msgspec

from tokenbook.budgets.claims import (
    Claim,
    Hold,
    Shortfall,
    SyncState,
    allowance_value,
    find_shortfall,
)
from tokenbook.budgets.valkey.connection import (
    ScriptConnection,
    as_ledger_errors,
    make_client,
    take_lease,
)
from tokenbook.config.sections import Budget
from tokenbook.config.service_url import ServiceUrl
from tokenbook.model.errors import LedgerError
from tokenbook.model.periods import HOUR_MS

Item = TypeVar("Item")

LEASE_MS = 5000
# What a process has said of its budgets, or of its journal, stands for this long.
HEARD_SECONDS = 60
# The server does one thing at a time, so holds wait while it does this many of anything.
STEP = 500
_FIGURES, _HOLDS, _WANTED = (f"tokenbook:{name}" for name in ("figures", "holds", "budgets"))
_SCRIPT = (files(__package__) / "counters.lua").read_text(encoding="utf-8")
_WANT = """
local now = redis.call('TIME')[1]
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], now, ARGV[i]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - ARGV[1])
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""
# Each home folder has the time when it last said that it is behind, or infinity once it is not.
_ROLL_CALL = """
local now = redis.call('TIME')[1]
redis.call('ZADD', KEYS[1], 'GT', ARGV[3] == '1' and '+inf' or now, ARGV[2])
redis.call('EXPIRE', KEYS[1], ARGV[1])
return redis.call('ZCOUNT', KEYS[1], now - ARGV[1], '(+inf')
"""
_HOLD = msgspec.json.Decoder(list[str])


def _in_steps(items: Iterable[Item]) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(islice(rest, STEP)), [])


def _text(time_ms: int | None) -> str:
    return "" if time_ms is None else str(time_ms)


class ValkeyCounters:
    """`budgets.counters.Counters` describes each method."""

    exist = True

    def __init__(self, service: ServiceUrl, is_tended: bool) -> None:
        self._service, self._client = service, make_client(service)
        self._line = ScriptConnection(service, _SCRIPT, (_FIGURES, _HOLDS), is_tended)
        self._script = self._client.register_script(_SCRIPT)
        self._run_id = ""

    def close(self) -> None:
        self._line.close()
        self._client.close()

    def hold(
        self, call_id: str, time_ms: int, claims: Sequence[Claim], hold: Hold, anyway: bool
    ) -> Shortfall | None:
        terms: list[str | int] = [hold.nanos, max(hold.bounded_nanos, 1), int(anyway)]
        for claim in claims:
            terms += claim.key, claim.limit_nanos, _text(claim.expires_ms)
        try:
            figures = self._line.ask("hold", call_id, time_ms, *terms)
        except LedgerError:
            if not anyway:  # The server may have granted it all the same.
                self.settle(call_id, 0)
            raise
        if not figures:
            return None
        if figures == "uncounted":
            raise LedgerError("The spend so far is being counted again from the ledger.")
        found = (
            find_shortfall(c, hold, *map(int, f)) for c, f in zip(claims, figures, strict=True)
        )
        return min(filter(None, found), key=lambda short: short.reason == "busy")

    def settle(self, call_id: str, nanos: int) -> None:
        self._line.tell("settle", call_id, nanos)

    def write_off(self, call_ids: Collection[str]) -> None:
        for some in _in_steps(call_ids):
            self._do("write off", *some)

    def sync_state(self) -> SyncState:
        self._line.tend()
        with as_ledger_errors(self._service):
            asked = self._client.pipeline(transaction=False).info("server")
            server, (mark, run_id, json) = asked.hmget(_FIGURES, "mark", "run", "json").execute()
        self._run_id = str(server["run_id"])
        found = msgspec.json.decode(json, type=SyncState) if run_id == self._run_id else SyncState()
        return msgspec.structs.replace(found, mark=mark)

    def calls(self) -> dict[str, int]:
        return {call: int(_HOLD.decode(hold)[0]) for call, hold in self._scan(_HOLDS).items()}

    def held(self, but: Collection[str]) -> dict[str, int]:
        holds, amounts = self._scan(_HOLDS), Counter[str]()
        for call in holds.keys() - but:
            _, held, spent, *keys = _HOLD.decode(holds[call])
            amounts.update(dict.fromkeys(keys, int(held) + int(spent)))
        return dict(+amounts)

    def register_budgets(self, budgets: Sequence[Budget]) -> Sequence[Budget]:
        own = map(msgspec.json.encode, budgets)
        with as_ledger_errors(self._service):
            found = self._client.eval(_WANT, 1, _WANTED, HEARD_SECONDS, *own)
        return [msgspec.json.decode(json, type=Budget) for json in found]

    def report_backlog(self, home: str, has_stored_all: bool) -> bool:
        name, answer = f"tokenbook:roll:{self._run_id}", (home, int(has_stored_all))
        with as_ledger_errors(self._service):
            return not self._client.eval(_ROLL_CALL, 1, name, HEARD_SECONDS, *answer)

    def acquire_lease(self) -> bool:
        with as_ledger_errors(self._service):
            return take_lease(self._client, "follower", self, LEASE_MS)

    def release_lease(self) -> None:
        with suppress(LedgerError), as_ledger_errors(self._service):  # It lapses by itself.
            take_lease(self._client, "follower", self, 0)

    def apply_sync(
        self,
        before: SyncState,
        after: SyncState,
        kept_scope_ids: Collection[str],
        spend: Mapping[str, tuple[int, int | None]],
        ended: Collection[str],
    ) -> bool:
        changes = dict(spend)
        for scope_id in after.scope_ids.difference(kept_scope_ids):
            for field, had in self._scan(_FIGURES, f"l:{scope_id} *").items():
                nanos, expires_ms = changes.get(field[2:], (0, None))
                changes[field[2:]] = nanos - int(had), expires_ms
        added = [(key, str(nanos), _text(ms)) for key, (nanos, ms) in changes.items() if nanos]
        # Much is done in several steps. The spend goes first, so that none is ever missing.
        steps: list[tuple[list[Any], list[str]]] = [(some, []) for some in _in_steps(added)]
        endings = _in_steps(ended)
        steps[-1:] = [(steps[-1][0] if steps else [], next(endings, []))]
        steps += [([], some) for some in endings]
        last = {f"c:{scope_id}": "" for scope_id in before.scope_ids}
        last |= {f"c:{scope_id}": self._run_id for scope_id in after.scope_ids}
        json = msgspec.json.encode(after).decode()
        last |= {"mark": after.mark or "", "run": self._run_id, "json": json}
        mark = before.mark or ""
        for number, (some, calls) in enumerate(steps, 1):
            # If the rest never comes, the mark is nobody's, and all is counted again.
            fields = last if number == len(steps) else {"mark": os.urandom(8).hex()}
            step = msgspec.json.encode({"fields": fields, "spend": some, "ended": calls})
            if not self._do("follow", mark, step):
                return False
            mark = fields["mark"]
        if before.time_ms // HOUR_MS != after.time_ms // HOUR_MS:
            expiries = self._scan(_FIGURES, "e:*").items()
            gone = (field[2:] for field, ms in expiries if ms and int(ms) < after.time_ms)
            self._forget(gone, after.time_ms)
        return True

    def purge(self, is_unwanted: Callable[[str], bool]) -> None:
        keys = (field[2:] for field in self._scan(_FIGURES, "e:*"))
        self._forget((key for key in keys if is_unwanted(allowance_value(key))), None)
        with as_ledger_errors(self._service):
            self._client.hset(_FIGURES, "mark", os.urandom(8).hex())

    def _forget(self, keys: Iterable[str], before_ms: int | None) -> None:
        for some in _in_steps(keys):
            self._do("forget", _text(before_ms), *some)
        for some in _in_steps(self._scan(_HOLDS)):
            self._do("trim", *some)

    def _scan(self, name: str, pattern: str | None = None) -> dict[str, str]:
        with as_ledger_errors(self._service):
            return dict(self._client.hscan_iter(name, pattern, STEP))

    def _do(self, *arguments: str | bytes) -> Any:
        with as_ledger_errors(self._service):
            return self._script((_FIGURES, _HOLDS), (self._run_id, *arguments))
