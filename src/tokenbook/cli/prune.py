"""`tokenbook prune`"""


def prune() -> None:
    """Drop old calls, or erase one user, and keep the totals."""
