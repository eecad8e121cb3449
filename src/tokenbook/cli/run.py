"""`tokenbook run`"""

import os
import signal
import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from tokenbook.cli.report import print_report
from tokenbook.config.home import default_home
from tokenbook.config.sections import parse_limit_nanos
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.render.tables import printable
from tokenbook.services.context import open_context

if TYPE_CHECKING:
    from tokenbook.sdk.run.job import RunResult

# What follows the command's name is the command's, with or without `--`.
CONTEXT = {"allow_interspersed_args": False}


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGUMENT]...")],
    feature: Annotated[str | None, typer.Option(help="For calls that name none.")] = None,
    user: Annotated[str | None, typer.Option(help="For calls that name none.")] = None,
    session: Annotated[str | None, typer.Option(help="For calls that name none.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Any other tag. Repeatable.")
    ] = None,
    limit: Annotated[
        str | None, typer.Option(metavar="USD", help="Turn down calls that would spend more.")
    ] = None,
) -> None:
    """Run a program in any language, and print on stderr what its calls cost."""
    from tokenbook.metering.tags import parse_tags
    from tokenbook.sdk.run import job
    from tokenbook.sdk.run.job import CommandNotStarted

    named = parse_tags({"feature": feature, "user": user, "session": session})
    tags, began = named.over(parse_tags(dict(map(_tag, tag or ())))), datetime.now(UTC)
    if limit is not None:
        tags = tags.with_limit(parse_limit_nanos(limit))
    try:
        finished = job.run(default_home(), command, tags)
    except CommandNotStarted as error:
        print(f"tokenbook: {printable(error)}", file=sys.stderr)
        raise typer.Exit(error.status) from None
    # Whatever becomes of the summary, the status must be the command's.
    try:
        with redirect_stdout(sys.stderr):
            try:
                _print_summary(finished, began)
            except TokenbookError as error:
                print(f"tokenbook: {error}")
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    if finished.status == -signal.SIGINT:
        # A shell stops its script only if its child has died of the signal itself.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    raise typer.Exit(finished.status if finished.status >= 0 else 128 - finished.status)


def _tag(given: str) -> tuple[str, str]:
    name, equals, value = given.partition("=")
    if not (name.strip() and equals):
        raise InputError(f"{given!r} is not a tag. Write it like --tag team=search.")
    return name.strip(), value


def _print_teams_summary(finished: "RunResult") -> None:
    from tokenbook.sdk.run.job import RUN_TAG

    print(f"\ntokenbook: the calls are booked to {finished.server_url}.")
    if finished.proxied.calls:
        print(f"Those that went through this run's proxy came to {finished.proxied}.")
    print(f"List them there with `tokenbook calls --where tag:{RUN_TAG}={finished.run_id}`.")


def _print_own_summary(finished: "RunResult", began: datetime) -> None:
    from tokenbook.sdk.run.job import RUN_TAG, list_rejections, report_run_cost

    with open_context(default_home()) as books:
        found = report_run_cost(books, finished.run_id, began)
        refusals = list_rejections(books, found.query, began)
    if found.lines:
        print()
        print_report(found)
        print(f"List them with `tokenbook calls --where tag:{RUN_TAG}={finished.run_id}`.")
    else:
        print(
            "tokenbook: no calls were seen. A program must take its base URL from the environment, "
            "or be in Python."
        )
    if refusals:
        print(f"A limit turned down {len(refusals):,} of them: {printable(refusals[-1])}")


def _print_summary(finished: "RunResult", began: datetime) -> None:
    if finished.server_url:
        _print_teams_summary(finished)
    else:
        _print_own_summary(finished, began)
    for name, file in finished.env_file_variables.items():
        print(
            f"{name} was left alone, as {printable(file)} sets it, so only Python's calls to it "
            "were seen. Export it to have every program's seen."
        )
    for python in finished.untracked:
        print(f"Calls to a hard-coded base URL were not seen from {printable(python)}.")
