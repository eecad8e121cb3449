"""`tokenbook dashboard`"""


def dashboard() -> None:
    raise NotImplementedError
