"""Rules on the recorded calls: spikes, errors, silence, missing prices, digests and bill gaps."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from decimal import Decimal
from fractions import Fraction

from tokenbook.alerts.alert import FOREVER_MS, PendingAlert
from tokenbook.alerts.context import DAY, TIME_FORMAT, WEEK, RuleContext, dedup_key
from tokenbook.alerts.wording import quote, truncate_list, unpriced_note
from tokenbook.config.settings import Account, ProviderSettings
from tokenbook.incidents.incident import incident_costs
from tokenbook.incidents.search import find_incidents
from tokenbook.ledger.bills import stored_bills
from tokenbook.ledger.query import BILLED_ONLY, Filter, Group, Query
from tokenbook.ledger.time_windows import CallWindow, spend_by_hour, unpriced_models
from tokenbook.model.errors import LIMIT_ERRORS, UNPRICED, count_text
from tokenbook.model.money import CENT_NANOS, to_nanos
from tokenbook.model.periods import DAY_MS, HOUR_MS, period_days
from tokenbook.providers.bills import billing_day
from tokenbook.providers.registry import provider_named
from tokenbook.reconcile.account import reconcile_account
from tokenbook.reconcile.gap.result import Reconciliation
from tokenbook.reports.incidents import ListedIncident

_BASELINE_DAYS = 2 * WEEK
# An hour is a spike only if it also costs this share of the daily baseline.
_HOUR_SHARE = Fraction(1, 4)
_MAX_INCIDENTS = 2

# These errors are not the provider's, so their calls are left out of its error rate.
_LOCAL_ERRORS = (*LIMIT_ERRORS, "caller_left", "proxy_stopped")
_MAX_SAMPLE = 20_000
_ERRORS_QUIET_MS = 6 * HOUR_MS

_SOURCE_FIELDS = ("source", "provider", "account")
# Imports are left out, because they stop wherever their file ends.
_LIVE = Filter("source", ("import",), exclude=True)
_WEEK_MS = 7 * DAY_MS
# A source with too few active hours, such as a nightly job, is silent after missing this many days.
_MISSED_DAYS = 5

_DIGEST_TOP = 3


def check_spikes(context: RuleContext) -> Iterator[PendingAlert]:
    """Find a day or an hour that costs far more than those before it."""
    for day in context.recent_days():
        key, totals = dedup_key("spike", day), context.spend_by_day.get(day)
        if totals is None or not context.has_baseline(day) or context.was_raised(key):
            continue
        for when, unit, window, baseline, threshold in _spike_candidates(context, day):
            # Check the calls too, since rollups include old calls that were imported with no time.
            if (spent := window.spend()[()]) > threshold:
                ratio = Decimal(spent) / baseline if baseline else 0
                times = f", {ratio:,.1f} times as much" if ratio >= 2 else ""
                lines = [
                    f"A busy {unit} of the two weeks before cost {context.money(baseline)}. "
                    f"This is {context.money(spent - baseline)} more{times}.",
                    *_describe_incidents(context, window),
                    *_describe_causes(context, day, window, baseline),
                    *unpriced_note(totals.calls - totals.priced),
                ]
                title = f"Spend spike: {context.money(spent)} {when}"
                yield PendingAlert("spike", title, lines, [key])
                break


def _spike_candidates(
    context: RuleContext, day: date
) -> Iterator[tuple[str, str, CallWindow, int, int]]:
    """Yield the label, unit, calls, baseline and threshold of each likely spike in the rollups."""
    start_ms, end_ms = context.start_ms(day), min(context.end_ms(day), context.now_ms + 1)
    days = {each: totals.cost_nanos for each, totals in context.spend_by_day.items()}
    day_baseline = _baseline(days, day)
    if days[day] > (threshold := _spike_threshold(context, day_baseline)):
        window = context.window(start_ms, BILLED_ONLY, end_ms=end_ms)
        yield f"on {day}", "day", window, day_baseline, threshold
    hours = spend_by_hour(context.store, context.start_ms(day - _BASELINE_DAYS), end_ms)
    peaks: dict[date, int] = {}
    for hour_ms, nanos in hours.items():
        hour_day = context.day_of(hour_ms)
        peaks[hour_day] = max(peaks.get(hour_day, 0), nanos)
    hour_baseline = _baseline(peaks, day)
    threshold = max(_spike_threshold(context, hour_baseline), int(day_baseline * _HOUR_SHARE))
    for hour_ms, nanos in hours.items():
        if nanos > threshold and hour_ms >= max(start_ms, context.recent_from_ms - HOUR_MS):
            when = f"in the hour from {context.local_time(hour_ms):{TIME_FORMAT}}"
            window = context.window(hour_ms, BILLED_ONLY, end_ms=hour_ms + HOUR_MS)
            yield when, "hour", window, hour_baseline, threshold


def _baseline(by_day: Mapping[date, int], day: date) -> int:
    """Return the second most expensive of the previous 14 days, or that of a week ago if higher.

    The second keeps one earlier spike from hiding another, and the week-old day covers weekly jobs.
    """
    before = sorted(nanos for each, nanos in by_day.items() if day - _BASELINE_DAYS <= each < day)
    return max([*before[-2:][:1], by_day.get(day - WEEK, 0)])


def _spike_threshold(context: RuleContext, baseline: int) -> int:
    multiple = int(baseline * Fraction(context.options.spike_factor))
    return max(multiple, baseline + to_nanos(context.options.spike_min_usd))


def _describe_incidents(context: RuleContext, window: CallWindow) -> Iterator[str]:
    """Name the incidents behind a spike, as `explain` does."""
    found = find_incidents(context.store, *window.span_ms, context.now_ms)
    costs = incident_costs(context.store, found, Query(end_ms=context.now_ms + 1))
    for cost in [each for each in costs if each.extra_nanos][:_MAX_INCIDENTS]:
        listed = ListedIncident.build(cost)
        yield listed.sentence(context.zone, lambda amount: context.money(to_nanos(amount)), quote)


def _describe_causes(
    context: RuleContext, day: date, window: CallWindow, baseline: int
) -> Iterator[str]:
    """Name what has grown most beyond its usual share, which may not be what costs most."""
    for dimension in ("model", "feature", "user"):
        before = context.totals([dimension], day - _BASELINE_DAYS, day - DAY, BILLED_ONLY)
        total = sum(totals.cost_nanos for totals in before.values()) or 1
        usual = {group: totals.cost_nanos * baseline // total for group, totals in before.items()}
        now = window.spend([dimension])
        group = max(now, key=lambda each: now[each] - usual.get(each, 0))
        if group != (None,) or len(now) > 1:
            amounts = f"{context.money(now[group])}, usually {context.money(usual.get(group, 0))}"
            yield f"{dimension.capitalize()} {quote(group[0])}: {amounts}."


def check_error_rates(context: RuleContext) -> Iterator[PendingAlert]:
    """Find providers that have failed a large share of their recent calls."""
    options = context.options
    start_ms = context.now_ms - options.errors_minutes * 60_000
    if context.total(context.day_of(start_ms), context.today).errors < options.errors_min_calls:
        return
    has_ended = Filter("usage_status", ("pending",), exclude=True)
    window = context.window(start_ms, Filter("error", _LOCAL_ERRORS, exclude=True), has_ended)
    calls: Counter[str] = Counter()
    failures: defaultdict[str, Counter[str]] = defaultdict(Counter)
    groups = window.counts(["provider", "model", "status", "error"], _MAX_SAMPLE)
    for (provider, model, status, error), count in groups.items():
        calls[str(provider)] += count
        if error:
            kind = f"{quote(error)}{f' ({status})' if status else ''} on model {quote(model)}"
            failures[str(provider)][kind] += count
    for provider, kinds in failures.items():
        failed, ended = kinds.total(), calls[provider]
        if failed >= options.errors_min_calls and failed * 100 >= options.errors_percent * ended:
            title = f"Error rate of {failed * 100 // ended}% at {quote(provider)}"
            lines = [
                f"{failed:,} of the last {count_text(ended)} failed, within "
                f"{count_text(options.errors_minutes, 'minute')}.",
                *truncate_list([f"{kind}: {count:,}." for kind, count in kinds.most_common()]),
            ]
            keys = [dedup_key("errors", provider)]
            yield PendingAlert("errors", title, lines, keys, "critical", _ERRORS_QUIET_MS, "errors")


def check_silent_sources(context: RuleContext) -> Iterator[PendingAlert]:
    """Find sources that have stopped making calls at hours when they are usually active."""
    days: defaultdict[Group, list[date]] = defaultdict(list)
    since = context.today - 3 * WEEK
    for group in context.totals([*_SOURCE_FIELDS, "day"], since, context.today, _LIVE):
        days[group[:-1]].append(date.fromisoformat(str(group[-1])))
    for source, active in days.items():
        values = zip(_SOURCE_FIELDS, source, strict=True)
        where = [Filter(field, (str(value),)) for field, value in values]
        start_ms, end_ms = context.start_ms(max(active)), context.end_ms(max(active))
        if context.now_ms - end_ms > _WEEK_MS:
            continue
        last_ms = context.window(start_ms, *where, end_ms=end_ms).last_call_ms()
        key = dedup_key("silence", source, last_ms)
        if last_ms is None or context.was_raised(key):
            continue
        # Compare the same hours of the last two weeks, or of one week for a newer source.
        weeks = (1, 2) if min(active) <= max(active) - 2 * WEEK else (1,)
        spans = ((last_ms - n * _WEEK_MS, context.now_ms - n * _WEEK_MS) for n in weeks)
        if all(_was_active(context, *span, where) for span in spans):
            source_name, provider, account = map(quote, source)
            hours = count_text((context.now_ms - last_ms) // HOUR_MS, "hour")
            last = context.local_time(last_ms)
            title = f"Source {source_name} has been silent on {provider} for {hours}"
            lines = [
                f"Its last call, for account {account}, was at {last:{TIME_FORMAT}}. "
                "It usually has calls at these hours of the week.",
                "The program may be down, or calling the provider without tokenbook.",
            ]
            yield PendingAlert("silence", title, lines, [key], subject="silence")


def _was_active(context: RuleContext, start_ms: int, end_ms: int, where: list[Filter]) -> bool:
    min_hours = context.options.silence_hours
    if end_ms - start_ms < min_hours * HOUR_MS:
        return False
    hours = context.window(start_ms + 1, *where, end_ms=end_ms).active_hours()
    return len(hours) >= min_hours or len(set(map(context.day_of, hours))) >= _MISSED_DAYS


def check_unpriced_models(context: RuleContext) -> Iterator[PendingAlert]:
    """Find models whose usage has no price, which makes totals and budgets too low."""
    problems = *_models_rejected_as_unpriced(context), *_models_with_unpriced_usage(context)
    models = {
        dedup_key("unpriced", provider, model): (calls, quote(model), quote(provider), problem)
        for provider, model, calls, problem in problems
        if calls >= context.options.unpriced_min_calls
    }
    if not (new := context.new_keys(models)):
        return
    rows = sorted((models[key] for key in new), reverse=True)
    lines = [
        f"{model} at {provider}: {count_text(calls)} {problem}."
        for calls, model, provider, problem in rows
    ]
    which = f"model {rows[0][1]}" if len(new) == 1 else count_text(len(new), "model")
    fix = "Run tokenbook prices update, or add a price to the settings."
    lines = [*truncate_list(lines), f"Totals and budgets leave out unpriced usage. {fix}"]
    title, keys = f"No price for {which}", list(new)
    yield PendingAlert("unpriced", title, lines, keys, quiet_ms=FOREVER_MS, subject="unpriced")


def _models_with_unpriced_usage(context: RuleContext) -> Iterator[tuple[str, str, int, str]]:
    kinds: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    span = min(context.recent_from_ms, context.now_ms - DAY_MS), context.now_ms + 1
    for provider, model, kind, calls in unpriced_models(context.store, *span):
        kinds[provider, model][kind] = calls
    for (provider, model), by_kind in kinds.items():
        problem = f"with no rate for {quote(', '.join(sorted(by_kind)))}"
        yield provider, model, max(by_kind.values()), problem


def _models_rejected_as_unpriced(context: RuleContext) -> Iterator[tuple[str, str, int, str]]:
    """A blocking budget rejects calls to an unpriced model, so they never show any usage."""
    if not any(budget.action == "block" for budget in context.budgets):
        return
    window = context.window(context.recent_from_ms, Filter("error", (UNPRICED,)))
    groups = window.counts(["provider", "unpriced_model"], _MAX_SAMPLE)
    for (provider, model), calls in groups.items():
        if model:
            yield str(provider), str(model), calls, "rejected under a limit"


def check_digest(context: RuleContext) -> Iterator[PendingAlert]:
    """Summarize the last complete day or week."""
    options = context.options
    if not options.digest:
        return
    period = "day" if options.digest == "daily" else "week"
    # Before the digest's hour, the previous digest is the one that is due.
    clock = context.local_time(context.now_ms) - timedelta(hours=options.digest_hour)
    first, last = period_days(period, period_days(period, clock.date())[0] - DAY)
    if context.was_raised(key := dedup_key("digest", period, first)):
        return
    total = context.total(first, last, BILLED_ONLY)
    before = context.total(*period_days(period, first - DAY), BILLED_ONLY)
    if not (total.calls or before.calls):
        return
    month = context.total(last.replace(day=1), last, BILLED_ONLY)
    lines = [f"{count_text(total.calls)}, {total.errors:,} with an error."]
    lines += unpriced_note(total.calls - total.priced)
    for label, other in ((f"The {period} before", before), (f"The month up to {last}", month)):
        not_priced = other.calls - other.priced
        caveat = f" ({count_text(not_priced)} not fully priced)" if not_priced else ""
        lines.append(f"{label}: {context.money(other.cost_nanos)}{caveat}.")
    for dimension in ("model", "feature", "user"):
        groups = context.totals([dimension], first, last, BILLED_ONLY)
        costs = Counter({value: t.cost_nanos for (value,), t in groups.items()})
        top = {value: nanos for value, nanos in costs.most_common(_DIGEST_TOP) if nanos}
        if any(top):
            parts = (f"{quote(value)} {context.money(nanos)}" for value, nanos in top.items())
            lines.append(f"Top {dimension}s: {', '.join(parts)}.")
    days = f"on {first}" if first == last else f"from {first} to {last}"
    title = f"{options.digest.capitalize()} digest: {context.money(total.cost_nanos)} {days}"
    yield PendingAlert("digest", title, lines, [key], "info")


def check_bill_gaps(context: RuleContext) -> Iterator[PendingAlert]:
    """Find stored bills that differ from the ledger by more than the tolerance."""
    min_gap_nanos = to_nanos(context.options.gap_min_usd)
    last_month = period_days("month", context.today.replace(day=1) - DAY)
    for first_day, last_day in (last_month, period_days("month", context.today)):
        span = context.start_ms(first_day), context.end_ms(last_day)
        bills = stored_bills(context.store, None, None, *span)
        accounts = {(bill.provider, bill.account) for bill in bills if bill.holds == "costs"}
        for provider, name in sorted(accounts):
            key = dedup_key("gap", provider, name, first_day)
            if context.was_raised(key) or not (start := _first_whole_day(context, provider, name)):
                continue
            days = max(first_day, start), min(last_day, billing_day(provider, context.now_ms))
            if days[0] > days[1]:
                continue
            # A stored bill can be compared even if the settings no longer have its account.
            account = Account(name, provider_named(provider), name, None, ProviderSettings())
            outcome = reconcile_account(context.store, context.prices, account, days, fetch=False)
            result = outcome.reconciliation
            if result.disputed_nanos > max(result.tolerated_nanos, min_gap_nanos):
                yield _gap_alert(context, result, key)


def _first_whole_day(context: RuleContext, provider: str, account: str) -> date | None:
    """Days before the account's first recorded call are on the bill, but are not a gap."""
    where = BILLED_ONLY, Filter("provider", (provider,)), Filter("account", (account,))
    days = context.store.totals(Query(("day",), where, zone=context.zone))
    if not days:
        return None
    first = date.fromisoformat(min(str(day) for (day,) in days))
    return billing_day(provider, context.end_ms(first) - 1) + DAY


def _gap_alert(context: RuleContext, result: Reconciliation, key: str) -> PendingAlert:
    sums = ((cause, sum(r.beyond_rounding(cause) for r in result.rows)) for cause in result.causes)
    causes = [(cause, nanos) for cause, nanos in sums if abs(nanos) >= CENT_NANOS]
    causes.sort(key=lambda entry: -abs(entry[1]))
    parts = (f"{cause.replace('_', ' ')} {context.money(nanos)}" for cause, nanos in causes)
    billed, recorded = context.money(result.billed_nanos), context.money(result.ledger_nanos)
    lines = [
        f"From {result.since} to {result.until}, account {quote(result.account)} was billed "
        f"{billed}, and the ledger has {recorded}.",
        f"By cause: {', '.join(parts) or 'gaps on different days that cancel out'}.",
    ]
    disputed = context.money(result.disputed_nanos)
    if abs(result.disputed_nanos - abs(result.gap_nanos)) >= CENT_NANOS:
        lines.append(
            "Without tax, credits, rounding and the last unfinished days, the differences add up "
            f"to {disputed}."
        )
    if result.incomplete_calls:
        lines.append(f"Calls whose cost is not fully known: {result.incomplete_calls:,}.")
    lines.append("Run tokenbook reconcile for the days and models.")
    bill = f"The {result.since:%B %Y} bill of {quote(result.provider)}"
    title = f"{bill} differs from the ledger by {disputed}"
    return PendingAlert("gap", title, lines, [key])
