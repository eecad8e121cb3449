"""`tokenbook explain`"""


def explain() -> None:
    raise NotImplementedError
