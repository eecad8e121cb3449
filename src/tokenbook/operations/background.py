"""The jobs that `serve` runs beside the proxy."""

from pathlib import Path

from tokenbook.core.settings import Settings


def start_background_jobs(home: Path, settings: Settings) -> None:
    if hours := settings.bills.refresh_hours:
        from tokenbook.operations.bill_refresh import BillRefresher

        BillRefresher(home, settings).start(float(hours) * 3600)
