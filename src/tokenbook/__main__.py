"""Starts the `tokenbook` command."""

import gc

_GC_THRESHOLD = 50_000


def main() -> None:
    # Imports create many objects and no garbage. Collecting would take a fifth of a short command.
    gc.set_threshold(_GC_THRESHOLD)
    from tokenbook.cli.app import main as run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
