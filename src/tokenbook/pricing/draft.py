"""Rates while they are being stacked."""

from decimal import Decimal

from tokenbook.model.usage import is_token_kind


class DraftRates:
    """One band's rates. A rate that rests on a guess carries that guess, in words."""

    def __init__(self, rates: dict[str, Decimal]) -> None:
        self.rates = dict(rates)
        self.assumptions: dict[str, str] = {}
        # The kinds that have no rate of their own, and take that of a plainer kind.
        self.fallbacks: set[str] = set()

    def put(self, kind: str, rate: Decimal, assumption: str | None = None) -> None:
        self.rates[kind] = rate
        if assumption:
            self.assumptions.setdefault(kind, assumption)

    def derive(
        self, kind: str, parent: str, multiplier: int = 1, assumption: str | None = None
    ) -> None:
        if kind not in self.rates and parent in self.rates:
            self.put(
                kind, self.rates[parent] * multiplier, assumption or self.assumptions.get(parent)
            )

    def scale_tokens(
        self, multiplier: Decimal, assumption: str | None = None, sure: tuple[str, ...] = ()
    ) -> None:
        for kind, rate in self.rates.items():
            if is_token_kind(kind):
                self.put(kind, rate * multiplier, None if kind.startswith(sure) else assumption)
