"""Divides one invoice among groups, in whole cents or won that add up to it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import cast

from tokenbook.config.allocation import AssignRule, FixedWeights
from tokenbook.ledger.query import Group
from tokenbook.model.call import UNTAGGED_LABEL
from tokenbook.reconcile.currencies import round_parts
from tokenbook.reconcile.statement.result import Amounts, CallSpend, Division, GroupShare
from tokenbook.reconcile.statement.terms import AllocationRules, StatementOptions

# Fixed weights are divided among a group's calls as integers of this size.
_WEIGHT_SCALE = 10**24


def _round_groups(total: int, parts: Mapping[Group, int], divisor: int) -> dict[Group, int]:
    """Round field by field, so that a team's features add up to the team's own rounded amount."""
    if (fields := len(next(iter(parts), ()))) == 1:
        return round_parts(total, parts, divisor)
    units: dict[Group, int] = {(): total}
    for depth in range(1, fields + 1):
        children: dict[Group, Counter[Group]] = defaultdict(Counter)
        for group, part in parts.items():
            children[group[: depth - 1]][group[:depth]] += part
        parents, units = units, {}
        for parent, own in children.items():
            units |= round_parts(parents[parent], own, divisor)
    return units if parts else {}


class Allocator:
    """Divides one account's invoice.

    A cell is a group by all of `fields`: those that are shown, and those that a filter, a rule or
    the weights need.
    """

    def __init__(
        self, options: StatementOptions, rules: AllocationRules, provider: str, account: str
    ) -> None:
        self._options, self._own = options, {"provider": provider, "account": account}
        applying = (each for each in rules.weights if each.applies_to(provider, account))
        self._weights: FixedWeights | None = next(applying, None) if options.allocate else None
        self._filtered = tuple(dict.fromkeys(each.dimension for each in options.where))
        needed = [*options.by, *self._filtered, *([self._weights.by] if self._weights else [])]
        self._rules = [rule for rule in rules.assign if not rule.to.keys().isdisjoint(needed)]
        self.fields = tuple(dict.fromkeys([*needed, *(f for r in self._rules for f in r.where)]))
        self.notes: list[str] = []

    def divide(self, spends: Mapping[Group, CallSpend], invoice: Amounts) -> Division:
        """`spends` has the account's cells, and `invoice` its rounded amounts."""
        options, cells = self._options, self.assign(spends)
        rate = options.currency.exact(1) * 10**options.currency.places
        costs = {cell: spend.nanos * rate.numerator for cell, spend in cells.items()}
        direct = self._round(invoice.direct, costs, rate.denominator)
        rest = invoice.remainder, invoice.exchange, invoice.vat
        shared: list[dict[Group, Decimal]] = [{}, {}, {}]
        if options.allocate:
            weights = self._weigh(cells, needs_payer=any(rest))
            shared = [self._share_out(amount, weights) for amount in rest]
        by_group: dict[Group, CallSpend] = defaultdict(CallSpend)
        for cell in filter(self._is_selected, cells):
            by_group[cell[: len(options.by)]] += cells[cell]
        shares, zero = [], self._amount(0)
        for group in {*by_group, *(g for part in shared for g, amount in part.items() if amount)}:
            spend, parts = by_group[group], [part.get(group) for part in shared]
            if spend.is_known:
                amounts = Amounts(direct.get(group, zero), *parts)
            else:  # A share of nothing must not make an unknown cost look like 0.
                amounts = Amounts(None, *(part or None for part in parts))
            shares.append(GroupShare(group, spend, amounts))
        is_whole = not (options.allocate or options.where)
        return Division.of(shares, Amounts(None, *rest) if is_whole else Amounts())

    def assign(self, spends: Mapping[Group, CallSpend]) -> Mapping[Group, CallSpend]:
        """Move untagged cells to the groups that the rules name."""
        if not self._rules:
            return spends
        cells: dict[Group, CallSpend] = defaultdict(CallSpend)
        assigned = CallSpend()
        for cell, spend in spends.items():
            new = self._assigned(dict(zip(self.fields, cell, strict=True)))
            cells[new] += spend
            if new != cell and self._is_selected(new):
                assigned += spend
        if assigned.calls:
            currency = self._options.currency
            cost = currency.with_code(
                currency.rounded(assigned.nanos) if assigned.is_known else None
            )
            self.notes.append(f"Rules assign {assigned.calls:,} of the calls, untagged: {cost}.")
        return cells

    def _assigned(self, values: Mapping[str, str | int | None]) -> Group:
        """The first rule that matches a call as it was recorded fills each missing field."""
        filled = {name: value for name, value in values.items() if value is not None}
        for rule in self._rules:
            if _matches(rule, values):
                filled = rule.to | filled
        return tuple(map(filled.get, self.fields))

    def _weigh(self, cells: Mapping[Group, CallSpend], needs_payer: bool) -> dict[Group, int]:
        if not self._weights:
            if needs_payer and not any(spend.nanos for spend in cells.values()):
                how = "by the number of calls" if cells else "to no group"
                self.notes.append(f"No call has a known cost, so the invoice is allocated {how}.")
            return _by_cost(cells) or {self._assigned(self._own): 1}
        field, weights = self._weights.by, dict[Group, int]()
        place, members = self.fields.index(field), defaultdict[str, dict[Group, CallSpend]](dict)
        for cell, spend in cells.items():
            members[str(cell[place] or UNTAGGED_LABEL)][cell] = spend
        self.notes.append(f"The remainder and VAT are shared by fixed weights for {field}.")
        for value, weight in self._weights.shares.items():
            named = {} if value == UNTAGGED_LABEL else {field: value}
            own = _by_cost(members[value]) or {self._assigned(self._own | named): 1}
            if weight and not members[value] and not self._options.where:
                self.notes.append(f"{value!r} has a weight, but no calls in this account.")
            scale = int(Fraction(weight) * _WEIGHT_SCALE) // sum(own.values())
            for cell, part in own.items():
                weights[cell] = weights.get(cell, 0) + part * scale
        return dict.fromkeys(cells, 0) | weights

    def _share_out(self, amount: Decimal | None, weights: dict[Group, int]) -> dict[Group, Decimal]:
        if amount is None:
            return {}
        units = self._units(amount)
        parts = {cell: weight * units for cell, weight in weights.items()}
        return self._round(amount, parts, sum(weights.values()))

    def _round(
        self, total: Decimal | None, parts: Mapping[Group, int], divisor: int
    ) -> dict[Group, Decimal]:
        """Return the selected groups' amounts. They equal those on the unfiltered statement."""
        by, units, amount = self._options.by, self._units(total), cache(self._amount)
        if set(self._filtered) <= set(by):
            rounded = _round_groups(units, self._merge(parts.items(), by), divisor)
            return {g: amount(n) for g, n in rounded.items() if self._is_selected(g)}
        outer = _round_groups(units, self._merge(parts.items(), self._filtered), divisor)
        units = sum(n for group, n in outer.items() if self._is_selected(group, self._filtered))
        selected = (each for each in parts.items() if self._is_selected(each[0]))
        rounded = _round_groups(units, self._merge(selected, by), divisor)
        return {group: amount(n) for group, n in rounded.items()}

    def _merge(self, parts: Iterable[tuple[Group, int]], by: Sequence[str]) -> dict[Group, int]:
        if by == self.fields:
            return dict(parts)
        places, merged = [self.fields.index(name) for name in by], Counter[Group]()
        for cell, part in parts:
            merged[tuple([cell[place] for place in places])] += part
        return merged

    def _is_selected(self, group: Group, fields: Sequence[str] = ()) -> bool:
        for each in self._options.where:
            value = group[(fields or self.fields).index(each.dimension)]
            if (_text(value) in each.values) == each.exclude:
                return False
        return True

    def _units(self, amount: Decimal | None) -> int:
        return int((amount or Decimal(0)).scaleb(self._options.currency.places))

    def _amount(self, units: int) -> Decimal:
        return Decimal(units).scaleb(-self._options.currency.places)


def _text(value: str | int | None) -> str:
    return "" if value is None else str(value)


def _matches(rule: AssignRule, values: Mapping[str, str | int | None]) -> bool:
    conditions = cast(Iterator[tuple[str, tuple[str, ...]]], rule.where.items())
    return all(_text(values.get(field)) in wanted for field, wanted in conditions)


def _by_cost(cells: Mapping[Group, CallSpend]) -> dict[Group, int]:
    """Weigh cells by their cost, or by their calls if none has a cost."""
    has_cost = any(spend.nanos for spend in cells.values())
    return {cell: spend.nanos if has_cost else spend.calls for cell, spend in cells.items()}
