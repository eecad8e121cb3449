"""`tokenbook migrate`"""


def migrate() -> None:
    """Move the ledger between SQLite and ClickHouse."""
