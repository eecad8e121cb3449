"""Imports calls from files, lists past imports, and undoes them."""

from collections.abc import Sequence
from contextlib import nullcontext
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from tokenbook.config.run_time import IMPORT
from tokenbook.importers.agents.log import log_folders
from tokenbook.importers.batch import ImportOutcome
from tokenbook.importers.corrections import (
    find_earlier_imports,
    sole_imports_of,
    unclear_correction,
)
from tokenbook.importers.files import FileImporter, ImportListener, import_lock, path_text
from tokenbook.importers.history.comparison import Comparison
from tokenbook.importers.inputs import STANDARD_INPUT
from tokenbook.importers.options import ImportOptions
from tokenbook.importers.preview import preview_store
from tokenbook.ledger.bodies import BodyStore
from tokenbook.ledger.changes.log import Edit, Note
from tokenbook.ledger.imports import ImportEntry
from tokenbook.ledger.undo import ImportUndo
from tokenbook.model.errors import InputError
from tokenbook.model.money import usd
from tokenbook.model.periods import from_ms
from tokenbook.reconcile.statement.notices import ClosedMonthNotice, ClosedMonthWatch
from tokenbook.services.agent_billing import note_routes
from tokenbook.services.context import AppContext


class ImportRequest(msgspec.Struct, frozen=True):
    """What to import, and how."""

    paths: Sequence[Path]
    options: ImportOptions = ImportOptions()
    # Also import the agents' own log folders.
    agents: bool = False
    again: bool = False
    # Undo the earlier imports of these files, once the files have been read.
    replace: bool = False
    preview: bool = False
    # The ids of other imports to undo then.
    replace_imports: Sequence[str] = ()
    # Store the files even if they seem to correct an earlier import.
    keep_earlier: bool = False


def import_files(
    context: AppContext, request: ImportRequest, listener: ImportListener
) -> ImportOutcome:
    """Import files and folders. A preview does the same with a temporary ledger."""
    watch = ClosedMonthWatch(context.store)
    outcome, entry = _import_files(context, request, listener)
    if not request.preview:
        outcome.closed_months = watch.notices()
    elif entry.first_ms and entry.last_ms and (outcome.added or outcome.updated):
        outcome.closed_months = watch.for_period((entry.first_ms, entry.last_ms + 1))
    return outcome


def _import_files(
    context: AppContext, request: ImportRequest, listener: ImportListener
) -> tuple[ImportOutcome, ImportEntry]:
    folders = log_folders() if request.agents else []
    named = {_find_import(context, each).id for each in request.replace_imports}
    if request.replace and not named:
        paths = [None if path == STANDARD_INPUT else path_text(path) for path in request.paths]
        named = sole_imports_of(context.store.imports(), paths)
    with preview_store(context.store) if request.preview else nullcontext(context.store) as store:
        importer = FileImporter(context.home, store, context.prices, request.options, listener)
        outcome = importer.outcome
        try:
            importer.import_paths(request.paths, folders, request.again or bool(named))
        except KeyboardInterrupt:
            outcome.interrupted = True
        importer.complete_outcome()
        if not request.preview:
            open_grounds = ("assumed", "option") if request.agents else ("assumed",)
            decisions = outcome.billing_decisions
            note_routes(context, (each.route for each in decisions if each.grounds in open_grounds))
        if outcome.interrupted or not outcome.calls_read:
            return outcome, importer.entry
        outcome.earlier = find_earlier_imports(
            context.store, store, importer.entry, importer.read_again, named
        )
    unclear = [each for each in outcome.earlier if each.seems_corrected and not each.is_replaced]
    if unclear and not (request.keep_earlier or named):
        if not request.preview:
            with import_lock(context.home, listener.notify):
                bodies = BodyStore(context.home, context.settings.bodies)
                ImportUndo(context.store, bodies).undo([importer.entry.id])
        raise unclear_correction(unclear)
    if outcome.rejected:  # Such a line may be the new form of a call that the file seems to lack.
        for earlier in outcome.earlier:
            earlier.is_replaced = False
    if replaced := [each for each in outcome.earlier if each.is_replaced]:
        if request.preview:
            outcome.cost_nanos -= max(each.lost_nanos for each in replaced)
        else:
            outcome.cost_nanos += _undo(
                context, [each.id for each in replaced], True
            ).counts.cost_nanos
    return outcome, importer.entry


class ImportSummary(msgspec.Struct, frozen=True):
    """The JSON of an import. `id` is None if nothing was stored that could be undone."""

    id: str | None
    added: int
    updated: int
    duplicate: int
    never_billed: int
    rejected: int
    # By how much the ledger's total has changed.
    cost_usd: Decimal
    comparisons: list[Comparison]
    replaced: list[str]
    closed_months: list[ClosedMonthNotice]


def import_summary(outcome: ImportOutcome) -> ImportSummary:
    counts = outcome.added, outcome.updated, outcome.duplicate, outcome.free, outcome.rejected
    replaced = [each.id for each in outcome.earlier if each.is_replaced]
    cost = usd(outcome.cost_nanos)
    details = outcome.comparisons, replaced, outcome.closed_months
    return ImportSummary(outcome.import_id, *counts, cost, *details)


class PastImport(msgspec.Struct, frozen=True):
    """One import that can be undone."""

    id: str
    time: datetime
    paths: list[str]
    added: int
    updated: int
    duplicate: int
    # What it added to the ledger's total at the time.
    cost_usd: Decimal
    first_call: datetime | None
    last_call: datetime | None


class UndoResult(msgspec.Struct, frozen=True):
    """What undoing an import did, or would do. The counts are those of `UndoCounts`."""

    id: str
    paths: list[str]
    applied: bool
    removed: int
    kept: int
    changed: int
    pruned: int
    # By how much the ledger's total falls.
    cost_usd: Decimal
    closed_months: list[ClosedMonthNotice]


def list_imports(context: AppContext) -> list[PastImport]:
    """Return the imports, oldest first."""
    return list(map(_past_import, context.store.imports()))


def _past_import(entry: ImportEntry) -> PastImport:
    first, last = (from_ms(ms) if ms else None for ms in (entry.first_ms, entry.last_ms))
    counts = entry.added, entry.updated, entry.duplicate
    cost = usd(entry.cost_nanos)
    return PastImport(entry.id, from_ms(entry.time_ms), entry.paths, *counts, cost, first, last)


def _find_import(context: AppContext, import_id: str) -> ImportEntry:
    entry = next((each for each in context.store.imports() if each.id == import_id), None)
    if entry is None:
        problem = f"There is no import {import_id[:40]!r}, or it has been undone"
        raise InputError(f"{problem}. `tokenbook imports list` shows the ids.")
    return entry


def undo_import(context: AppContext, import_id: str, apply: bool) -> UndoResult:
    entry = _find_import(context, import_id)
    watch = ClosedMonthWatch(context.store)
    undo = _undo(context, [entry.id], apply)
    counts, notices = (
        undo.counts,
        watch.notices() if apply else watch.for_cost_changes(undo.changes),
    )
    calls = counts.removed, counts.kept, counts.changed, counts.pruned
    return UndoResult(entry.id, entry.paths, apply, *calls, usd(-counts.cost_nanos), notices)


def _undo(context: AppContext, import_ids: list[str], apply: bool) -> ImportUndo:
    bodies = BodyStore(context.home, context.settings.bodies) if apply else None
    undo = ImportUndo(context.store, bodies)
    with import_lock(context.home, lambda message: None) if apply else nullcontext():
        edits = [_undo_note(each) for each in list_imports(context) if each.id in import_ids]
        undo.undo(import_ids)
        if apply:
            context.store.changes.commit(context.principal.name, lambda: edits)
    return undo


def _undo_note(undone: PastImport) -> Edit:
    """The paths are left out, since one may have the name of a user who is erased later."""
    before = {name: value for name, value in asdict(undone).items() if name not in ("id", "paths")}
    return Edit(IMPORT, undone.id, Note(before, None))
