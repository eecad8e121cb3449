"""`tokenbook run`."""

import os
import signal
import sys
from contextlib import redirect_stdout
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import typer

from tokenbook.cli.output import output_file, warn_of_budgets
from tokenbook.config.home import default_home
from tokenbook.config.sections import parse_limit_nanos
from tokenbook.model.errors import InputError, TokenbookError
from tokenbook.render.machine import print_json
from tokenbook.render.tables import printable, terminal_width
from tokenbook.services.status import server_budget_notes

if TYPE_CHECKING:
    from tokenbook.reports.cost_check.baseline import Row
    from tokenbook.reports.cost_check.compare import Tolerance
    from tokenbook.sdk.run.job import RunResult
    from tokenbook.sdk.run.summary import RunSummary

_DEFAULT_PERCENT, _MAX_PERCENT = "10", 10**6
_TAG_HELP = "Any other tag. Repeatable."
_LIMIT_HELP = "Reject calls that would take the run's spend past this amount, and then fail."
_BASELINE_HELP = "Fail if the calls cost more than those that this file has."
_SAVE_HELP = "Write the run's calls and tokens to this file, for --baseline."
_PERCENT_HELP = f"The rise that --baseline allows. [default: {_DEFAULT_PERCENT}]"
_AMOUNT_HELP = "Also allow any rise of up to this amount. [default: 0]"
_FORMAT_HELP = "The summary's format. [default: by the name of --output, or else text]"
_OUTPUT_HELP = "Write the summary to this file, or - for standard output. Text is still printed."

Format = Literal["text", "table", "markdown", "json"]
_FORMATS_BY_SUFFIX: dict[str, Format] = {".json": "json", ".md": "markdown"}


class _CheckOptions(NamedTuple):
    baseline: "list[Row] | None"
    tolerance: "Tolerance"
    save_to: Path | None


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND [ARGUMENT]...")],
    feature: Annotated[str | None, typer.Option(help="The default feature of its calls.")] = None,
    user: Annotated[str | None, typer.Option(help="The default user of its calls.")] = None,
    session: Annotated[str | None, typer.Option(help="The default session of its calls.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help=_TAG_HELP)] = None,
    limit: Annotated[str | None, typer.Option(metavar="USD", help=_LIMIT_HELP)] = None,
    save_baseline: Annotated[Path | None, typer.Option(metavar="FILE", help=_SAVE_HELP)] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="FILE", help=_BASELINE_HELP)] = None,
    max_increase: Annotated[str | None, typer.Option(metavar="PERCENT", help=_PERCENT_HELP)] = None,
    max_increase_usd: Annotated[str | None, typer.Option(metavar="USD", help=_AMOUNT_HELP)] = None,
    output_format: Annotated[Format | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help=_OUTPUT_HELP)
    ] = None,
) -> None:
    """Run a program in any language, and print the cost of its calls to standard error."""
    from tokenbook.metering.tags import parse_tags
    from tokenbook.sdk.budget_watch import sending_alerts
    from tokenbook.sdk.run import job

    named = parse_tags({"feature": feature, "user": user, "session": session})
    tags = named.over(parse_tags(dict(map(_parse_tag, tag or ()))))
    if limit is not None:
        tags = tags.with_limit(parse_limit_nanos(limit))
    _check_files({"--baseline": baseline, "--save-baseline": save_baseline, "--output": output})
    check = _parse_check(baseline, save_baseline, max_increase, max_increase_usd)
    output_format = output_format or _FORMATS_BY_SUFFIX.get(output.suffix if output else "", "text")
    needs_calls = bool(output) or output_format in ("markdown", "json")
    try:
        with sending_alerts(default_home()):
            result = job.run(default_home(), command, tags, needs_calls, measures=bool(check))
    except job.CommandNotStarted as error:
        print(f"tokenbook: {printable(error)}", file=sys.stderr)
        sys.exit(error.status)
    summary = _summarize(result, check)
    if output:
        try:
            with output_file(output, default_home()) as file, redirect_stdout(file):
                _print_summary(result, summary, output_format)
        except TokenbookError as error:
            summary.notes.append(f"tokenbook: {error}")
            summary.exit_status = summary.exit_status or 1
    # The exit status must stay as it is, even if the summary cannot be printed.
    try:
        with redirect_stdout(sys.stderr):
            _print_summary(result, summary, "text" if output else output_format)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    if result.status == -signal.SIGINT:
        # A shell stops its script only if its child was killed by the signal itself.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    sys.exit(summary.exit_status)


def _parse_tag(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise InputError(f"{text!r} is not a tag. Write it like --tag team=search.")
    return name.strip(), value


def _check_files(files: dict[str, Path | None]) -> None:
    """Find these mistakes before the command spends anything."""
    options: dict[Path, str] = {}
    for option, path in files.items():
        if path is None:
            continue
        if str(path).startswith("--"):
            raise InputError(f"{option} needs the name of a file, and got {path}.")
        if (other := options.setdefault(path.resolve(), option)) != option:
            raise InputError(f"{other} and {option} both name {path}. Give each its own file.")
        if option != "--baseline" and (path.is_dir() or not path.parent.is_dir()):
            problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
            raise InputError(f"{path} cannot be written: {problem}.")


def _parse_check(
    baseline: Path | None, save_to: Path | None, percent: str | None, amount: str | None
) -> _CheckOptions | None:
    from tokenbook.reports.cost_check.baseline import read_baseline
    from tokenbook.reports.cost_check.compare import Tolerance

    if baseline is None and (percent, amount) != (None, None):
        raise InputError("--max-increase and --max-increase-usd need --baseline.")
    if not (baseline or save_to):
        return None
    allowed = _parse_percent(_DEFAULT_PERCENT if percent is None else percent)
    tolerance = Tolerance(allowed, 0 if amount is None else parse_limit_nanos(amount))
    return _CheckOptions(read_baseline(baseline) if baseline else None, tolerance, save_to)


def _parse_percent(text: str) -> Decimal:
    try:
        if 0 <= (percent := Decimal(text.strip().removesuffix("%"))) <= _MAX_PERCENT:
            return round(percent, 6).normalize()
    except InvalidOperation:
        pass
    raise InputError(f"--max-increase {text[:40]!r} is not a percentage. Write it like 10 or 2.5%.")


def _summarize(result: "RunResult", check: _CheckOptions | None) -> "RunSummary":
    from tokenbook.cli.run_summary import run_notes
    from tokenbook.sdk.instrument import tracked_server
    from tokenbook.sdk.run.summary import start_summary

    summary, server = start_summary(result), tracked_server()
    try:
        if not server or result.records is not None:
            _review(result, summary, check)
    except TokenbookError as error:
        summary.notes.append(f"tokenbook: {error}")
        if check or (result.has_limit and not summary.report):  # They must not pass unseen.
            summary.exit_status = summary.exit_status or 1
    if server and not result.spooled_calls:
        summary.notes += server_budget_notes(server)
    summary.notes += run_notes(result, summary)
    return summary


def _review(result: "RunResult", summary: "RunSummary", check: _CheckOptions | None) -> None:
    from tokenbook.reports.cost_check.baseline import baseline_text
    from tokenbook.sdk.run.summary import RunReview, open_run_ledger

    with open_run_ledger(default_home(), result) as context:
        review = RunReview(context, result, summary)
        review.add_cost()
        if not result.server_url:
            warn_of_budgets(context, summary.notes.extend)
        if not check:
            return
        usage = review.usage()
        if check.baseline:
            review.check(usage, check.baseline, check.tolerance)
        if check.save_to and review.is_fit_to_save(usage):
            with output_file(check.save_to, default_home()) as file:
                file.write(baseline_text(usage.rows))
            summary.saved_baseline = str(check.save_to)
            summary.notes.append(f"Saved the baseline to {check.save_to}.")


def _print_summary(result: "RunResult", summary: "RunSummary", output_format: Format) -> None:
    from tokenbook.cli.run_summary import summary_markdown, summary_text

    if output_format == "json":
        print_json(summary)
    elif output_format == "markdown":
        print(summary_markdown(summary))
    else:
        print(summary_text(result, summary, terminal_width()))
