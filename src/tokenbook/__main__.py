"""Starts the `tokenbook` command."""

import gc

_MOST_YOUNG_OBJECTS = 50_000


def main() -> None:
    # Starting makes many objects and no garbage. Looking for some took a fifth of a short command.
    gc.set_threshold(_MOST_YOUNG_OBJECTS)
    from tokenbook.cli.app import main as run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
