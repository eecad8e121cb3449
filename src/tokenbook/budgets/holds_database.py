"""The queries on the holds' SQLite file. `file_counters` runs them under the right locks."""

import os
import sqlite3
from collections.abc import Callable, Collection, Sequence

import msgspec

from tokenbook.budgets import counters
from tokenbook.budgets.counters import (
    JOB_PREFIX,
    Claim,
    Condition,
    Figures,
    HoldChange,
    SyncState,
    SyncUpdate,
)
from tokenbook.budgets.pending_holds import Entry
from tokenbook.model.periods import HOUR_MS

# What an allowance has spent and held, its notes, and its own terms.
Stored = tuple[int, int, str, str]

_THESE_CALLS = "call_id IN (SELECT value FROM json_each(?))"
_IS_JOB = f"key GLOB '{JOB_PREFIX}*'"
_TAKE = "INSERT OR IGNORE INTO holds VALUES (?, ?, 0, ?, ?, ?)"
_FIGURES = """SELECT coalesce(spent, 0), coalesce(held, 0), coalesce(json, ''),
    coalesce((SELECT held FROM holds WHERE call_id = ?2 AND key = ?1), 0)
    FROM (SELECT ?1 AS key) LEFT JOIN allowances USING (key) LEFT JOIN notes USING (key)"""
_USED_NOTES_TERMS = """SELECT coalesce(spent, 0), coalesce(held, 0),
    coalesce((SELECT json FROM notes WHERE key = ?1), ''),
    coalesce((SELECT json FROM terms WHERE key = ?2), '')
    FROM (SELECT ?1 AS key) LEFT JOIN allowances USING (key)"""
_STREAM_HOLDS = """SELECT call_id, held FROM holds WHERE key = ?1 AND held AND call_id != ?2
    AND call_id IN (SELECT key FROM json_each(?3, '$.streams'))"""
_SYNCED_SPEND = """SELECT key, spent - coalesce(settled, 0) FROM allowances
    LEFT JOIN (SELECT key, sum(spent) AS settled FROM holds GROUP BY key) USING (key)
    WHERE key GLOB ?"""


def read_state(db: sqlite3.Connection) -> SyncState:
    (json,) = db.execute("SELECT json FROM progress").fetchone()
    return msgspec.json.decode(json, type=SyncState)


def _write_state(db: sqlite3.Connection, state: SyncState) -> None:
    db.execute("UPDATE progress SET json = ?", (msgspec.json.encode(state),))


def read_allowance(db: sqlite3.Connection, claim: Claim) -> Stored:
    stored: Stored = db.execute(_USED_NOTES_TERMS, (claim.key, claim.terms_key)).fetchone()
    return stored


def read_figures(db: sqlite3.Connection, condition: Condition, change: HoldChange) -> Figures:
    claim = condition.claim
    call_id = change.hold_on(claim)[0]
    spent, held, notes, own = db.execute(_FIGURES, (claim.key, call_id)).fetchone()
    streams = dict(db.execute(_STREAM_HOLDS, (claim.key, call_id, notes))) if notes else {}
    return Figures(claim, spent + claim.base_nanos, held - own, notes, streams)


def read_holds(db: sqlite3.Connection, ids: Collection[str]) -> list[tuple[str, str, int, int]]:
    """The id, the allowance's key, and what is spent and held, of each of these holds."""
    sql = f"SELECT call_id, key, spent, held FROM holds WHERE {_THESE_CALLS}"
    return db.execute(sql, _json_parameter(ids)).fetchall()


def hold_times(db: sqlite3.Connection) -> dict[str, int]:
    return dict(db.execute("SELECT call_id, taken_ms FROM holds"))


def held_amounts(db: sqlite3.Connection, excluding: Collection[str]) -> dict[str, int]:
    sql = (
        "SELECT key, sum(held + spent) FROM holds "
        f"WHERE held + spent AND NOT {_THESE_CALLS} GROUP BY key"
    )
    return dict(db.execute(sql, _json_parameter(excluding)))


def own_terms(db: sqlite3.Connection, keys: Collection[str]) -> dict[str, str]:
    sql = "SELECT key, json FROM terms WHERE key IN (SELECT value FROM json_each(?))"
    return dict(db.execute(sql, _json_parameter(keys)))


def applied_position(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT applied FROM progress").fetchone()[0])


def apply_entries(
    db: sqlite3.Connection, entries: Sequence[Entry], position: int, ended: Collection[str] = ()
) -> None:
    """Leave out the `ended` holds, which are about to be removed, unless they are a job's."""
    taken = [
        (each.hold_id, each.key, each.nanos, each.taken_ms, each.expires_ms)
        for each in entries
        if each.key and (each.hold_id not in ended or each.key.startswith(JOB_PREFIX))
    ]
    db.executemany(_TAKE, taken)
    if ended:
        jobs = db.execute(f"SELECT call_id FROM holds WHERE {_IS_JOB}")
        ended = set(ended).difference(id_ for (id_,) in jobs)
    costs = [(e.nanos, e.hold_id) for e in entries if not (e.key or e.hold_id in ended)]
    db.executemany("UPDATE holds SET held = 0, spent = ? WHERE call_id = ?", costs)
    db.execute("UPDATE progress SET applied = ?", (position,))


def apply_change(db: sqlite3.Connection, change: HoldChange) -> None:
    time_ms = change.time_ms
    for each in change.conditions:
        key, (call_id, nanos) = each.claim.key, change.hold_on(each.claim)
        if nanos and time_ms is None:
            db.execute("UPDATE holds SET held = ? WHERE call_id = ? AND held", (nanos, call_id))
        elif nanos:
            db.execute(_TAKE, (call_id, key, nanos, time_ms, each.claim.expires_ms))
        if each.new_notes:
            db.execute("REPLACE INTO notes VALUES (?, ?)", (key, each.new_notes))
        elif each.new_notes is not None:
            db.execute("DELETE FROM notes WHERE key = ?", (key,))


def write_off(db: sqlite3.Connection, ids: Collection[str]) -> None:
    sql = f"UPDATE holds SET held = 0, spent = spent + held WHERE {_THESE_CALLS}"
    db.execute(sql, _json_parameter(ids))


def prepare_sync(db: sqlite3.Connection, update: SyncUpdate) -> Callable[[], None]:
    """Find the rows that differ, which needs no lock, and return the step that writes them."""
    before, after, ids = update.before, update.after, _json_parameter(update.ended_calls)
    spend, terms = _spend_changes(db, update), _terms_changes(db, update)

    def write() -> None:
        # The ledger does not know about jobs' limits, so a job's calls stay counted here.
        counted = f"iif({_IS_JOB}, spent + held, 0)"
        db.execute(f"UPDATE holds SET held = 0, spent = {counted} WHERE {_THESE_CALLS}", ids)
        db.execute(f"DELETE FROM holds WHERE {_THESE_CALLS}", ids)
        db.executemany(
            "INSERT INTO allowances VALUES (?, ?, 0, ?) "
            "ON CONFLICT DO UPDATE SET spent = spent + excluded.spent",
            spend,
        )
        _store_terms(db, terms, update.moved_keys)
        if before.steady_ms // HOUR_MS != after.steady_ms // HOUR_MS:
            _delete_expired(db, after)
        _write_state(db, after)

    return write


def _delete_expired(db: sqlite3.Connection, state: SyncState) -> None:
    db.execute("DELETE FROM holds WHERE expires_ms < ? AND NOT held", (state.steady_ms,))
    db.execute(
        "DELETE FROM allowances WHERE expires_ms < ? AND key NOT IN (SELECT key FROM holds)",
        (state.steady_ms,),
    )
    db.execute("DELETE FROM notes WHERE key NOT IN (SELECT key FROM holds)")
    db.execute(
        "DELETE FROM terms WHERE substr(key, 1, instr(key, ' ') - 1) "
        "NOT IN (SELECT value FROM json_each(?))",
        _json_parameter(state.scope_ids),
    )


def purge(db: sqlite3.Connection, is_unwanted: Callable[[str], bool]) -> None:
    db.create_function("is_unwanted", 1, lambda key: is_unwanted(counters.allowance_value(key)))
    for table in ("holds", "allowances", "notes", "terms"):
        db.execute(f"DELETE FROM {table} WHERE is_unwanted(key)")
    _write_state(db, msgspec.structs.replace(read_state(db), cursor=os.urandom(8).hex()))


def _json_parameter(texts: Collection[str]) -> tuple[str]:
    return (msgspec.json.encode(list(texts)).decode(),)


def _spend_changes(db: sqlite3.Connection, update: SyncUpdate) -> list[tuple[str, int, int | None]]:
    """What to add to each allowance, and its expiry. Only a sync changes the ledger's part."""
    changes = dict(update.spend)
    for scope_id in update.after.scope_ids.difference(update.kept_scope_ids):
        for key, synced in db.execute(_SYNCED_SPEND, (f"{scope_id} *",)):
            nanos, expires_ms = changes.get(key, (0, None))
            changes[key] = nanos - synced, expires_ms
    return [(key, nanos, expires_ms) for key, (nanos, expires_ms) in changes.items() if nanos]


def _terms_changes(db: sqlite3.Connection, update: SyncUpdate) -> list[tuple[str, str]]:
    stored: dict[str, str] = {}
    for scope_id in update.replaced_scope_ids:
        stored.update(db.execute("SELECT * FROM terms WHERE key GLOB ?", (f"{scope_id} *",)))
    terms = {**dict.fromkeys(stored, ""), **update.terms}
    return [(key, text) for key, text in terms.items() if stored.get(key) != text]


def _store_terms(
    db: sqlite3.Connection, terms: Sequence[tuple[str, str]], moved_keys: Collection[str]
) -> None:
    db.executemany("REPLACE INTO terms VALUES (?, ?)", (row for row in terms if row[1]))
    db.executemany("DELETE FROM terms WHERE key = ?", (row[:1] for row in terms if not row[1]))
    holds = db.execute("SELECT * FROM holds").fetchall() if moved_keys else []
    for call_id, key, spent, held, taken_ms, expires_ms in holds:
        if (own := counters.own_key_of(key)) in moved_keys:
            row = call_id, own, held, taken_ms, expires_ms
            if db.execute(_TAKE, row).rowcount:
                # A separate step, because only the trigger on updates counts `spent`.
                sql = "UPDATE holds SET spent = ? WHERE call_id = ? AND key = ?"
                db.execute(sql, (spent, call_id, own))
