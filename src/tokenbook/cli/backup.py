"""`tokenbook backup`"""


def backup() -> None:
    """Copy the ledger while it is in use."""
