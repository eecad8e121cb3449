"""Starts the `tokenbook` command."""

import gc


def main() -> None:
    # Imports create many objects and no garbage. Collecting would take a fifth of a short command.
    gc.set_threshold(50_000)
    from tokenbook.cli.app import main as run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
