"""Restores a backup in place.

The backup is copied to a draft, which is checked and given the later keys and erasures. Only then
does it take the ledger's place, and what it replaces is kept. A preview stops before that step.
"""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import filelock
import msgspec
from msgspec.structs import replace

from tokenbook.alerts.state import STATE_FILE
from tokenbook.budgets.terms import ALLOWANCE, CREDIT, DEFAULT_LIMIT
from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.loading import SETTINGS_FILE, load_file_settings, load_settings
from tokenbook.config.run_time import CLOSE, KEY, PRICE_LISTS, PRICE_LISTS_FILE, REVENUE, copy_name
from tokenbook.keys.roles import OWNER
from tokenbook.keys.sessions import end_all_sessions
from tokenbook.keys.store import KEYS_FILE, Keys, KeyStore, open_keys, read_keys
from tokenbook.ledger.ingest import mark_calls_lost
from tokenbook.ledger.journal import JOURNAL_FOLDER
from tokenbook.ledger.location import LEDGER_FILE
from tokenbook.ledger.opening import (
    catch_up,
    configured_service,
    open_store,
    translate_sqlite_errors,
)
from tokenbook.ledger.query import Query
from tokenbook.ledger.sqlite.store import SqliteStore
from tokenbook.ledger.store import Store
from tokenbook.metering.prompts import SECRET_FILE
from tokenbook.model.errors import InputError, LedgerError, SettingsError
from tokenbook.model.periods import now_ms
from tokenbook.pricing.book import PriceBook, lazy_pricer
from tokenbook.pricing.catalog import Catalog
from tokenbook.reconcile.statement.notices import ClosedMonthWatch
from tokenbook.render.machine import print_json_lines
from tokenbook.reports.report import ReportFigures, sum_totals
from tokenbook.services import later_state
from tokenbook.services.audit import RESTORE, SETTING_KINDS, AuditEntry
from tokenbook.services.context import AppContext, open_context
from tokenbook.services.imports import ImportRequest, import_files
from tokenbook.services.prune import REPLACED_PREFIX
from tokenbook.services.reports import SAVINGS_CACHE_FOLDER
from tokenbook.services.transfer import export_lines

LATER_CALLS_FILE = "later-calls.jsonl"
_ALWAYS_KEPT = (KEY, CLOSE, RESTORE)
_DRAFT_FOLDER = "restore-draft"
# Each takes the place of the home folder's file, if the backup has it.
_RESTORED = (SETTINGS_FILE, SECRET_FILE, STATE_FILE, PRICE_LISTS_FILE, LEDGER_FILE)
# What was derived from the ledger that is replaced, and the fetched prices that were in its log.
_DERIVED = (
    "holds.db*", "status.json", SAVINGS_CACHE_FOLDER, PRICE_LISTS_FILE,
    copy_name(PRICE_LISTS), f"{LEDGER_FILE}*",
)  # fmt: skip


class RestoreRequest(msgspec.Struct, frozen=True):
    """Which backup to restore, and what to keep besides the keys, closed months and erasures."""

    backup: Path
    apply: bool = False
    keep_calls: bool = False
    undo_changes: bool = False
    keep_settings: bool = False


class RestoreResult(msgspec.Struct):
    """What a restore did, or would do."""

    applied: bool
    backup: ReportFigures
    # None if there is no ledger, or it cannot be read.
    current: ReportFigures | None = None
    later_calls: int = 0
    # Budgets, allowances, credit, prices and revenue that differ. `before` is the backup's value.
    later_changes: list[AuditEntry] = []
    # The keys that work in the backup, and were revoked or given a new secret since.
    revoked_keys: list[str] = []
    # The keys that work in the backup, of which this home folder knows nothing.
    unknown_keys: list[str] = []
    erased_users: int = 0
    replaces_settings: bool = False
    # The folder that has what was replaced, and the later calls.
    replaced_folder: str | None = None
    notes: list[str] = []

    def notify(self, message: str) -> None:
        self.notes.append(message)

    def advance(self, done_bytes: int, total_bytes: int | None) -> None:
        """An import's progress is not shown."""


def restore(home: Path, request: RestoreRequest) -> RestoreResult:
    if service := configured_service(home):
        raise InputError(
            f"This ledger is in ClickHouse at {service}. Use ClickHouse's own RESTORE DATABASE."
        )
    try:
        with _empty_draft(home) as draft:
            if request.apply:
                _require_stopped(home)
            _copy_backup(home, request, draft)
            result = _prepare(home, request, draft)
            if request.apply:
                _require_stopped(home)
                result.replaced_folder = str(_swap(home, draft, result.replaces_settings))
    except OSError as error:
        raise LedgerError(f"The restore did not finish: {error}. Run it again.") from error
    if result.replaced_folder:
        with open_keys(home), open_context(home) as context:  # This puts the log in force.
            if request.keep_calls and result.later_calls:
                later = Path(result.replaced_folder, LATER_CALLS_FILE)
                import_files(context, ImportRequest([later]), result)
                result.notes += (n.message for n in ClosedMonthWatch(context.store).adjusted())
    return result


@contextmanager
def _empty_draft(home: Path) -> Iterator[Path]:
    make_private_folder(home)
    try:
        lock = filelock.FileLock(home / "restore.lock", 0, OWNER_ONLY_FILE).acquire()
    except filelock.Timeout:
        raise InputError("Another `tokenbook restore` is running in this home folder.") from None
    draft = home / _DRAFT_FOLDER
    with lock:
        shutil.rmtree(draft, ignore_errors=True)  # A killed restore left it.
        try:
            make_private_folder(draft)
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _require_stopped(home: Path) -> None:
    for path in (*home.glob("proxies/*.lock"), *home.glob(f"{JOURNAL_FOLDER}/*.lock")):
        try:
            with filelock.FileLock(path, 0.5, OWNER_ONLY_FILE):
                pass
        except filelock.Timeout:
            raise InputError(
                f"Nothing was restored: `tokenbook serve` or a tracked program is using {home}. "
                "Stop it, and run this again."
            ) from None


def _copy_backup(home: Path, request: RestoreRequest, draft: Path) -> None:
    """The backup is only ever read, since opening a ledger upgrades it."""
    backup = request.backup
    sources = {name: backup / name for name in (*_RESTORED, KEYS_FILE)}
    if not backup.is_dir():
        sources = {LEDGER_FILE: backup}
    ledger = sources[LEDGER_FILE]
    if not ledger.is_file():
        raise InputError(f"{backup} is not a backup: there is no file {ledger}.")
    if ledger.resolve() == (home / LEDGER_FILE).resolve():
        raise InputError(f"{backup} is the ledger that is in use, and not a backup of it.")
    has_own = (backup / SETTINGS_FILE).is_file() and not (home / SETTINGS_FILE).is_symlink()
    settings_folder = backup if has_own and not request.keep_settings else home
    sources[SETTINGS_FILE] = settings_folder / SETTINGS_FILE
    try:
        if load_file_settings(settings_folder).store_service:
            raise SettingsError(f"{sources[SETTINGS_FILE]} names a ledger in ClickHouse.")
    except SettingsError as error:
        fix = " To use the home folder's settings, add --keep-settings."
        raise SettingsError(f"{error}{fix * (settings_folder == backup)}") from None
    for name, source in sources.items():
        for suffix in ("", "-wal"):
            if (file := Path(f"{source}{suffix}")).is_file():
                (draft / (name + suffix)).touch(OWNER_ONLY_FILE)
                shutil.copyfile(file, draft / (name + suffix))
    _check_ledger(draft / LEDGER_FILE, backup)


def _check_ledger(path: Path, backup: Path) -> None:
    try:
        with closing(sqlite3.connect(path)) as db:
            (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
            db.execute("SELECT 1 FROM call_rows")
    except sqlite3.Error as error:
        verdict = str(error)
    if verdict != "ok":
        raise InputError(f"{backup} is damaged, or is not a backup of a ledger: {verdict}.")


def _prepare(home: Path, request: RestoreRequest, draft: Path) -> RestoreResult:
    with ExitStack() as stack:
        stack.enter_context(translate_sqlite_errors(draft))
        store = stack.enter_context(closing(SqliteStore(draft / LEDGER_FILE, lazy_pricer(draft))))
        store.changes.refresh()
        mark_calls_lost(None, store)
        store.detach()
        # Without Valkey, whose counters belong to the ledger that is in use.
        prices = PriceBook(replace(load_settings(draft), counters=None), Catalog(draft))
        result = RestoreResult(request.apply, _total(store))
        result.replaces_settings = _content(draft) not in (None, _content(home))
        current = _open_current(home, prices, stack, result)
        backup_keys = read_keys(draft)
        later = later_state.later_changes(current.changes, store.changes) if current else []

        def carry_over(*kinds: str) -> None:
            changes = [change for change in later if change.kind in kinds]
            result.later_changes += later_state.net_changes(changes, store.changes)
            kept = (c for c in changes if c.kind in _ALWAYS_KEPT or not request.undo_changes)
            later_state.carry_over(kept, store.changes)

        if current:
            later_state.carry_over_months(current, store, all_bills=not request.undo_changes)
        carry_over(*_ALWAYS_KEPT, *{*SETTING_KINDS} - {ALLOWANCE, CREDIT, REVENUE})
        _keep_keys(home, KeyStore(draft, store.changes), backup_keys, result)
        context = AppContext(draft, prices, store)
        result.erased_users = later_state.repeat_erasures(home, current, context)
        # These follow the erasures, since an erased user may have come back and paid again.
        carry_over(ALLOWANCE, CREDIT, DEFAULT_LIMIT, REVENUE)
        if current:
            calls = later_state.LaterCalls(current, store)
            (draft / LATER_CALLS_FILE).touch(OWNER_ONLY_FILE)
            with (draft / LATER_CALLS_FILE).open("w", encoding="utf-8") as file:
                print_json_lines(export_lines(calls.rows()), file)
            result.later_calls = calls.count
        if not (request.keep_calls and result.later_calls):
            result.notes += (notice.message for notice in ClosedMonthWatch(store).adjusted())
        end_all_sessions(store.changes)  # One may have been signed out since.
        note = {"calls": result.backup.calls, "kept_changes": not request.undo_changes}
        store.changes.put(OWNER.name, RESTORE, str(now_ms()), note)
    return result


def _content(folder: Path) -> bytes | None:
    return (folder / SETTINGS_FILE).read_bytes() if (folder / SETTINGS_FILE).exists() else None


def _total(store: Store) -> ReportFigures:
    return sum_totals(store.totals(Query()).values()).figures()


def _open_current(
    home: Path, prices: PriceBook, stack: ExitStack, result: RestoreResult
) -> Store | None:
    """Return None if the ledger is lost or damaged. Keys and erasures have copies in files."""
    if not (home / LEDGER_FILE).exists():
        return None
    try:
        with ExitStack() as opening:
            store = opening.enter_context(open_store(home, prices.reprice, None))
            if (verdict := store.db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                with suppress(sqlite3.Error):
                    store.changes.refresh()
                raise sqlite3.DatabaseError(verdict.rpartition("\n")[2])
            store.changes.refresh()
            catch_up(home, store)
            result.current = _total(store)
            stack.enter_context(opening.pop_all())
            return store
    except LedgerError as error:
        if not _is_damage(error.__cause__):
            raise
        result.notify(f"{error} Its later calls and changes cannot be kept.")
        return None


def _is_damage(error: BaseException | None) -> bool:
    """A lock or a full disk is an OperationalError, and no reason to give up the later calls."""
    return type(error) is sqlite3.DatabaseError


def _keep_keys(home: Path, store: KeyStore, backup_keys: Keys, result: RestoreResult) -> None:
    """Keys stay as they are now, since an edit or a rotation takes access away too."""
    try:
        current = {key.hash: key for key in read_keys(home)}
    except SettingsError as error:
        current = {}
        result.notify(str(error))
    for key in backup_keys:
        if key.state(now_ms()) != "active":
            continue
        if (now := current.get(key.hash)) is None:
            result.unknown_keys.append(key.name)
        elif now.revoked_ms or now.grace_ends_ms != key.grace_ends_ms:
            result.revoked_keys.append(now.name)
    store.move_in([*current.values(), *backup_keys], are_newer=True)


def _swap(home: Path, draft: Path, with_settings: bool) -> Path:
    """If this is interrupted, running the restore again finishes it."""
    prefix = f"{REPLACED_PREFIX}{datetime.now(UTC):%Y-%m-%d-%H%M%S}-"
    replaced = Path(tempfile.mkdtemp(prefix=prefix, dir=home))
    if (later := draft / LATER_CALLS_FILE).exists() and later.stat().st_size:
        later.rename(replaced / LATER_CALLS_FILE)
    restored = [n for n in _RESTORED if (draft / n).exists() and not (home / n).is_symlink()]
    if (home / SETTINGS_FILE).exists():  # It is copied, so that no budget is ever missing.
        shutil.copy(home / SETTINGS_FILE, replaced)
    patterns = *(f"{name}*" for name in restored if name == STATE_FILE), *_DERIVED
    for file in [file for pattern in patterns for file in sorted(home.glob(pattern))]:
        file.rename(replaced / file.name)
    for name in restored:
        if with_settings or name != SETTINGS_FILE:
            (draft / name).replace(home / name)
    return replaced
