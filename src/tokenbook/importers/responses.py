"""Lines that are bare provider replies, or the raw results of a batch.

meter = ReplyMeter(book, provider=..., model=..., batch=..., pages=...)
if is_reply(line):
    records = meter.records(line, occurrences)
# After the last line of a file, if none of its lines was rejected:
records = meter.settled_jobs(store, path.name)
"""

from collections import Counter
from functools import partial

import msgspec
from msgspec.structs import replace

from tokenbook.ledger.query import Filter, Query
from tokenbook.ledger.store import Store
from tokenbook.metering.finished import digest, number_repeats
from tokenbook.metering.response_only import CallContext, Overrides, ResponseOnlyMeter
from tokenbook.model.call import Call
from tokenbook.model.errors import InputError
from tokenbook.model.usage import SETTLED
from tokenbook.pricing.book import PriceBook
from tokenbook.wire.batches import is_batch_job, is_batch_result, is_file_named_after
from tokenbook.wire.decoding import BAD_JSON, LazyObject, decode
from tokenbook.wire.recognition import recognize_response, unwrap_response

_ANY = msgspec.json.Decoder()
_PENDING_JOBS = Query(where=(Filter("api", ("batch",)), Filter("usage_status", ("pending",))))


def is_response(line: bytes) -> bool:
    """Whether `ResponseImporter` is the one to read this line. It never raises.

    It is false for an exchange, an export's line, an agent's log line and anything but JSON.
    """
    try:
        shape = LazyObject(line)
        if shape.has("tokenbook") or (shape.has("url") and shape.has("status")):
            return False
        reply = unwrap_response(shape)
        return (
            bool(recognize_response(reply))
            or is_batch_result(reply)
            or is_batch_job(reply)
            or _is_error(reply)
        )
    except BAD_JSON:
        return False


def _is_error(reply: LazyObject) -> bool:
    return reply.inner("error").has("message") and not reply.has("timestamp", "usage")


class ResponseImporter:
    def __init__(
        self,
        book: PriceBook,
        *,
        provider: str | None = None,
        model: str | None = None,
        batch: bool = False,
        pages: int | None = None,
    ) -> None:
        """The options are `import`'s --provider, --model, --batch and --pages; errors name them so.

        Raises InputError for a provider that is not known, or an impossible number of pages.
        """
        self._book = book
        self._meter = ResponseOnlyMeter(
            book, "import", Overrides(provider, model, batch, pages), "--{}"
        )
        self._batch_providers: set[str] = set()

    def records(self, line: bytes, occurrences: Counter[str] | None = None) -> list[Call]:
        """No records for a reply or a result that failed, which is not billed.

        `occurrences` tells apart equal lines of one file that have no reply id; only they are
        counted in it. Raises InputError, which names the option to pass if one would help.
        """
        try:
            shape = LazyObject(line)
            if _is_error(shape) and not (recognize_response(shape) or is_batch_job(shape)):
                return []
            records = self._meter.records(
                shape, CallContext(partial(_content_id, line, occurrences))
            )
        except UnicodeError:
            raise InputError("this is not UTF-8 text; save the file again as UTF-8") from None
        except BAD_JSON as error:
            raise InputError(f"this is not one whole reply: {error}") from None
        self._batch_providers.update(each.provider for each in records if each.tier == "batch")
        return records

    def settled_jobs(self, store: Store, file_name: str) -> list[Call]:
        """Records that end the pending jobs which the file just read is named after.

        Call it at the end of every file, and store what it gives only if no line was rejected.
        It costs nothing for a file that held no batch results.
        """
        providers, self._batch_providers = self._batch_providers, set()
        # A job that has been polled waits under its file's id, and keeps the poll's path.
        return [
            self._settlement(job)
            for job in (store.calls(_PENDING_JOBS) if providers else ())
            if job.provider in providers
            and (
                is_file_named_after(file_name, job.response_id)
                or is_file_named_after(file_name, job.endpoint)
            )
        ]

    def _settlement(self, job: Call) -> Call:
        own_id = digest(f"settled {job.id}".encode())
        settled = replace(job, id=own_id, creates=False, usage_status=SETTLED, usage_note=None)
        return self._book.reprice(settled)


def _content_id(line: bytes, occurrences: Counter[str] | None) -> str:
    """Of the content, not the line, so that a file saved again by another tool adds nothing."""
    content = digest(msgspec.json.encode(decode(_ANY, line), order="deterministic"))
    return number_repeats(content, occurrences)
