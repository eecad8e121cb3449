"""Opens the record of a call that is about to cross the proxy."""

from multidict import CIMultiDict

from tokenbook.capture.capture import Capture
from tokenbook.capture.live import LiveCall, new_call_id
from tokenbook.capture.proxy.headers import attempt_number, credential
from tokenbook.capture.proxy.targets import Target
from tokenbook.capture.tags import Tags
from tokenbook.core.periods import now_ms
from tokenbook.ledger.journal import Journal
from tokenbook.pricing.current import CurrentPrices
from tokenbook.wire.names import short_name
from tokenbook.wire.request import Request, key_fingerprint
from tokenbook.wire.routes import Endpoint


class Door:
    def __init__(self, journal: Journal, prices: CurrentPrices) -> None:
        self.journal = journal
        self._prices = prices

    def begin_call(
        self,
        target: Target,
        endpoint: Endpoint,
        asked: Request,
        headers: CIMultiDict[str],
        query: str,
        tags: Tags,
        is_under_way: bool = False,
    ) -> LiveCall:
        """Raises LedgerError if it cannot be written, unless the call `is_under_way` already."""
        time_ms = now_ms()
        capture = Capture(self._prices.book, target.provider, endpoint, asked)
        start = capture.start_record(
            new_call_id(time_ms),
            time_ms,
            "proxy",
            tags,
            account=target.account,
            region=target.region,
            key=key_fingerprint(credential(headers), query),
            client=short_name(headers.get("user-agent")),
            attempt=attempt_number(headers),
            writer=self.journal.writer,
        )
        return LiveCall(self.journal, start, capture, is_under_way)
