"""`tokenbook savings`"""


def savings() -> None:
    raise NotImplementedError
