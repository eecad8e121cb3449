"""Moves a home folder's ledger to another store, and proves that the totals came along."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import timedelta, tzinfo
from pathlib import Path

import filelock
import msgspec
from xxhash import xxh3_64_hexdigest

from tokenbook.config.home import OWNER_ONLY_FILE, make_private_folder
from tokenbook.config.service_url import STORE, ServiceUrl, parse_service_url
from tokenbook.ledger.account_totals import lines_by_day
from tokenbook.ledger.location import location_of
from tokenbook.ledger.opening import LEDGER_FILE, catch_up, open_ledger, open_store
from tokenbook.ledger.query import TOTALS, Group, Query, Totals
from tokenbook.ledger.sqlite.store import SqliteStore
from tokenbook.ledger.store import Store
from tokenbook.ledger.transfer import LedgerTransfer, all_bills
from tokenbook.model.errors import InputError, LedgerError
from tokenbook.model.merge import Pricer
from tokenbook.model.periods import EPOCH
from tokenbook.pricing.book import PriceBook
from tokenbook.reports.report import ReportLine, sum_totals

WORK_FOLDER = "migration"
# When a round has copied no more than this, the next is short enough to do under the lock.
_FEW_ROWS, _MOST_ROUNDS = 20_000, 5
_LINE_FIGURES = ("lines", "unpriced lines", "quantity", "cost_nanos")
_MOST_SHOWN = 10


class Moved(msgspec.Struct, frozen=True):
    source: str
    total: ReportLine
    # What was found equal.
    days_and_models: int
    kinds: int
    bills: int


def place_name(home: Path, service: ServiceUrl | None) -> str:
    return str(service or home / LEDGER_FILE)


def migrate(
    home: Path, prices: PriceBook, to: ServiceUrl | None, advance: Callable[[int, int], None]
) -> Moved | None:
    """`to` is None for SQLite. Returns None if the ledger is there already."""
    origin, zone = _origin(home, prices.settings.store_service, to), prices.settings.zone
    if str(origin) == str(to):
        return None
    names = place_name(home, origin), place_name(home, to)
    with (
        _alone(home),
        open_ledger(home, zone, prices.reprice, service=origin) as source,
        _open_target(home, to, prices.reprice) as target,
    ):
        target.set_zone(str(zone))
        move = LedgerTransfer(source, target)
        if not move.has_begun and _is_used(target):
            raise InputError(_not_empty(names[1], to))
        move.begin()
        for _ in range(_MOST_ROUNDS):
            copied = move.copy_changes(advance)
            catch_up(home, source)
            if copied <= _FEW_ROWS:
                break
        # From here this machine's calls wait in the journal, and go to whichever store wins.
        with source.writing():
            move.copy_changes(advance)
            move.copy_bills()
            moved = _prove(source, target, zone, names)
            move.switch_over(home)
        move.end()
    shutil.rmtree(home / WORK_FOLDER, ignore_errors=True)
    return moved


def _origin(home: Path, configured: ServiceUrl | None, to: ServiceUrl | None) -> ServiceUrl | None:
    """Where the ledger is, which the settings may no longer say."""
    if location := location_of(home):
        is_configured = str(configured) == location.address
        return configured if is_configured else parse_service_url(location.address, STORE)
    return None if (home / LEDGER_FILE).exists() or str(configured) == str(to) else configured


@contextmanager
def _alone(home: Path) -> Iterator[None]:
    make_private_folder(home)
    try:
        held = filelock.FileLock(home / "migrate.lock", 0, OWNER_ONLY_FILE).acquire()
    except filelock.Timeout:
        raise InputError("Another `tokenbook migrate` is moving this ledger.") from None
    with held:
        yield


def _open_target(home: Path, to: ServiceUrl | None, price: Pricer) -> AbstractContextManager[Store]:
    """A server is opened as the store of a folder of its own, until it becomes the home's."""
    if to is None:
        return closing(SqliteStore(home / LEDGER_FILE, price))
    make_private_folder(home / WORK_FOLDER)
    return open_store(home / WORK_FOLDER / xxh3_64_hexdigest(str(to).encode()), price, to)


def _is_used(store: Store) -> bool:
    return bool(list(store.rows(Query(), limit=1, with_settled=True)) or all_bills(store))


def _not_empty(name: str, to: ServiceUrl | None) -> str:
    if to is None:
        return (
            f"Nothing was moved: {name} holds a ledger, perhaps as it was before an earlier move. "
            f"Stop tokenbook, put {LEDGER_FILE}* somewhere else, and run this again."
        )
    return (
        f"Nothing was moved: {name} holds a ledger already, so the totals could not be proved. "
        "Name an empty database. To add these calls to that ledger, `tokenbook export` them and "
        "`tokenbook import` them from a home folder that uses it."
    )


def _prove(source: Store, target: Store, zone: tzinfo, names: tuple[str, str]) -> Moved:
    query, stores = Query(("day", "provider", "model"), zone=zone), (source, target)
    totals = [store.sums(query, TOTALS) for store in stores]
    lines = [
        {
            (str(EPOCH.date() + timedelta(int(day or 0))), *rest): sums
            for (day, *rest), sums in found
        }
        for found in (lines_by_day(store).items() for store in stores)
    ]
    bills = list(map(all_bills, stores))
    faults = [*_differences(totals, TOTALS), *_differences(lines, _LINE_FIGURES)]
    faults += ["the bills"] * (bills[0] != bills[1])
    if faults:
        more = [f"and {len(faults) - _MOST_SHOWN:,} more"] * (len(faults) > _MOST_SHOWN)
        raise LedgerError(
            "\n  ".join(
                [
                    f"The ledger has not moved: {names[1]} differs from it in",
                    *faults[:_MOST_SHOWN],
                    *more,
                ]
            )
            + f"\n{names[0]} is still the ledger, and is whole. Stop any other machine that "
            "writes to either, run `tokenbook doctor`, and migrate to an empty store."
        )
    total = sum_totals(Totals(*sums) for sums in totals[0].values())
    return Moved(names[0], total, len(totals[0]), len(lines[0]), len(bills[0]))


def _differences(
    both: Sequence[Mapping[Group, tuple[int, ...]]], figures: Sequence[str]
) -> Iterator[str]:
    for group in sorted({*both[0], *both[1]}, key=str):
        ours, theirs = (side.get(group, (0,) * len(figures)) for side in both)
        for figure, own, other in zip(figures, ours, theirs, strict=True):
            if own != other:
                yield f"{' '.join(map(repr, group))}: {figure} is {other:,}, not {own:,}"
                break
