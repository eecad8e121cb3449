"""Diagnoses a ledger's problems, and backs up a home folder while it is in use."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec

from tokenbook.alerts.state import STATE_FILE
from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.loading import LAST_GOOD_FILE, SETTINGS_FILE, load_settings
from tokenbook.keys.store import KEYS_FILE
from tokenbook.ledger.database import copy_database
from tokenbook.ledger.ingest import mark_calls_lost
from tokenbook.ledger.journal import JOURNAL_FOLDER, UNREADABLE_FILE
from tokenbook.ledger.location import LEDGER_FILE
from tokenbook.ledger.query import Query
from tokenbook.ledger.reader import ROLLUP_MISMATCH
from tokenbook.ledger.sqlite.store import SqliteStore
from tokenbook.metering.prompts import SECRET_FILE
from tokenbook.model.errors import InputError, LedgerError, count_text
from tokenbook.pricing.catalog import UPDATE_FILE
from tokenbook.remote.server import RemoteServer
from tokenbook.reports.pricing_problems import (
    PriceDisagreement,
    PricingProblems,
    find_disagreements,
    find_pricing_problems,
)
from tokenbook.reports.report import ReportFigures, sum_totals
from tokenbook.services.context import AppContext, open_context
from tokenbook.services.outdated_costs import OutdatedModel, find_outdated_models
from tokenbook.services.spool import SpoolStatus, list_spools, send_spool

_UNREADABLE = f"{JOURNAL_FOLDER}/{UNREADABLE_FILE}"
# Holds and caches are left out because they can be rebuilt, and prompts because they must expire.
_COPIED_FILES = (SETTINGS_FILE, LAST_GOOD_FILE, KEYS_FILE, UPDATE_FILE, SECRET_FILE, _UNREADABLE)
_LEDGER_ONLY_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class Diagnosis(PricingProblems, frozen=True):
    """The problems with pricing, and any integrity faults in the ledger."""

    outdated: list[OutdatedModel]
    disagreements: list[PriceDisagreement]
    faults: list[str]
    notes: list[str]
    spools: list[SpoolStatus]

    @property
    def is_repairable(self) -> bool:
        return any(ROLLUP_MISMATCH in fault for fault in self.faults)


def diagnose(
    context: AppContext, repair: bool = False, server: RemoteServer | None = None
) -> Diagnosis:
    """Check the ledger. With `repair`, rebuild its stored totals from its calls first.

    With `server`, first send the calls that wait for it.
    """
    if repair:
        context.store.repair()
    with context.store.finding_faults() as wait_for_faults:
        problems = find_pricing_problems(context.store, context.prices)
        outdated = find_outdated_models(context)
        disagreements = find_disagreements(context.store, context.prices)
        faults = wait_for_faults()
    if (unreadable := context.home / _UNREADABLE).exists():
        faults.append(f"Journal lines that could not be read are in {unreadable}.")
    notes = list(filter(None, [context.prices.catalog.age_warning]))
    summed_in = str(context.store.rollup_zone)
    if summed_in != str(context.store.zone) and context.store.time_span(Query()):
        notes.append(
            f"The daily totals are in {summed_in}, so reports in {context.store.zone} are slower. "
            "`tokenbook doctor --repair` rebuilds them, as does starting `serve`."
        )
    if server and server.may_have_spooled(context.home):
        try:
            if sent := send_spool(context.home, server, with_rejected=False).sent_calls:
                notes.append(f"Sent {count_text(sent)} from the spool to {server.url}.")
        except LedgerError as error:
            notes.append(str(error))
    spools = list_spools(context.home)
    return Diagnosis(
        **msgspec.structs.asdict(problems),
        outdated=outdated,
        disagreements=disagreements,
        faults=faults,
        notes=notes,
        spools=spools,
    )


def back_up(home: Path, target: Path) -> ReportFigures:
    """Return the backup's totals. Nothing appears at `target` until the copy is verified."""
    _check_paths(home, target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".part", f".{target.name[:100]}.", target.parent) as work:
            draft = Path(work, "home")
            make_private_folder(draft)
            with open_context(home) as context:
                total = _copy_ledger(context, draft / LEDGER_FILE)
            if target.suffix.lower() in _LEDGER_ONLY_SUFFIXES:
                draft /= LEDGER_FILE
            else:
                _copy_other_files(home, draft)
            _check_paths(home, target)
            draft.rename(target)
    except (OSError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", None) or error
        raise LedgerError(f"No backup was made at {target}: {cause}.") from error
    return total


def _check_paths(home: Path, target: Path) -> None:
    if service := load_settings(home).store_service:
        raise InputError(
            f"This ledger is in ClickHouse at {service}. Use ClickHouse's own BACKUP DATABASE, "
            f"and copy the settings in {home}. `tokenbook export -o calls.jsonl.gz` "
            "makes a copy of the calls that any ledger can import."
        )
    if not any((home / name).exists() for name in (LEDGER_FILE, JOURNAL_FOLDER)):
        raise InputError(f"There is no ledger in {home}. Is TOKENBOOK_HOME set correctly?")
    if os.path.lexists(target):
        raise InputError(f"{target} exists, and a backup never overwrites. Choose a new name.")
    if target.resolve().is_relative_to(home.resolve()):
        raise InputError(f"{target} is inside {home}, and would be lost with it. Choose another.")


def _copy_ledger(context: AppContext, path: Path) -> ReportFigures:
    try:
        copy_database(context.home / LEDGER_FILE, path)
        with closing(SqliteStore(path, context.prices.reprice)) as copy:
            # Calls in flight will write their results to a journal that the copy never sees.
            mark_calls_lost(None, copy)
            copy.detach()
            copy.changes.refresh()  # It writes the files that processes read beside the ledger.
            stored, scanned = copy.totals(Query()), copy.totals(Query(), scan=True)
    except sqlite3.Error as error:
        raise LedgerError(f"No backup was made: {error}.") from error
    if stored != scanned:
        raise LedgerError(
            "No backup was made: the ledger's totals do not agree with its calls. "
            "`tokenbook doctor --repair` rebuilds them."
        )
    return sum_totals(scanned.values()).figures()


def _copy_other_files(home: Path, draft: Path) -> None:
    if (home / STATE_FILE).exists():
        copy_database(home / STATE_FILE, draft / STATE_FILE)
    for name in _COPIED_FILES:
        if (home / name).exists():
            make_private_folder((draft / name).parent)
            (draft / name).touch(OWNER_ONLY_FILE)
            with (home / name).open("rb") as source, (draft / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
