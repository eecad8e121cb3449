"""Recognises a log by its columns, and parses its rows, whether they are JSON or a table's."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import tzinfo
from functools import lru_cache, partial
from typing import Any

from tokenbook.importers.history import cells, own_log
from tokenbook.importers.history.cells import JsonColumn, Parser, TableColumn
from tokenbook.importers.history.own_log import OWN_LOG
from tokenbook.importers.history.row import LogFormat, LogRow
from tokenbook.importers.history.trackers import NOT_LOGS, TABLE_READERS, TRACKERS
from tokenbook.model.call import TAG_PREFIX
from tokenbook.model.errors import InputError
from tokenbook.model.periods import MINUTE_MS, from_ms, to_ms
from tokenbook.tables.stream import TableStream
from tokenbook.tables.values import column_key, parse_times

_NUMBER_FIELDS = ("cost", "latency_ms", "first_token_ms", "calls")
_JSON_FIELDS = ("tags", "usage", "metadata", "response", "own_cost")
_HAS_ZONE = re.compile(r"(?i):\d\d[.,\d]*\s*(?:[ap]m\s*)?(?:z|utc|gmt|kst|[+-]\d)|^\d{10}")
_CLOCK = re.compile(r"(오[전후] )?\d\d?:\d\d")
_NO_SECONDS = re.compile(r"[^:]*\d:\d\d(?![:.\d])")
_DURATION = re.compile(r"\d{1,9}(\.\d*)?")
_MIDNIGHT = re.compile(r"[ T]00:00:00$")
# An export, an exchange or a whole response has these, and has a reader of its own.
_NOT_IN_LOGS = {"tokenbook", "body", "bodybase64", "choices", "candidates"}
# A response has these too, but not both of its counts beside them.
_IN_RESPONSES = {"object", "stopreason"}
_NUMBER = re.compile(r"[$\d\s.,()-]+")
_TOTAL = re.compile(r"(?i)(grand |sub)?total|sum|합계|총계")
_OTHER_CURRENCY = re.compile(r"(?i)\b(eur|gbp|krw|jpy|cny|inr|cad|aud|cents?)\b|[€£₩¥]")
_MAX_KEYS = 500


class Layout:
    """Where a format's fields are in the rows of one file, and how to parse each."""

    def __init__(self, form: LogFormat, columns: list[tuple[str, Any, Parser]]) -> None:
        """Each column is a field, an index or a key, and a parser. A field's best comes last."""
        self.format = form
        self._clock = next((place for field, place, _ in columns if field == own_log.CLOCK), None)
        columns = [each for each in columns if each[0] != own_log.CLOCK]
        self._fields = [each for each in columns if not each[0].startswith(TAG_PREFIX)]
        tags = (each for each in columns if each[0].startswith(TAG_PREFIX))
        self._tags = [(field.removeprefix(TAG_PREFIX), place) for field, place, _ in tags]
        self._times = [place for field, place, _ in columns if field == "time"]

    @property
    def has_time(self) -> bool:
        return bool(self._times)

    def read(self, values: Any) -> LogRow:
        row = LogRow()
        if self._clock is not None:
            values = self._with_whole_time(values)
        for field, place, parse in self._fields:
            cell = values[place]
            if (cell or (cell is not None and cell != "")) and (value := parse(cell)) is not None:
                setattr(row, field, value)
        for name, place in self._tags:
            if (cell := values[place]) and (text := cells.text(cell)):
                row.other_tags[name] = text
        if row.time and not row.time % MINUTE_MS:
            row.lacks_seconds = any(_NO_SECONDS.match(str(values[at])) for at in self._times)
        self.format.adjust(row)
        return row

    def _with_whole_time(self, values: Any) -> Any:
        """Put the time of day into the date's cell. Its column may also hold the whole time."""
        values = dict(values if type(values) is dict else enumerate(values))
        (place,), clock = self._times, values[self._clock]
        if _CLOCK.match(text := str(clock or "")):
            values[place] = f"{_MIDNIGHT.sub('', str(values[place] or ''))} {text}"
        elif parse_times(text[:80]) and not _DURATION.fullmatch(text):
            values[place] = clock
        return values

    def is_note(self, texts: Sequence[str]) -> bool:
        """Whether a table's row is a note or a total that someone added."""
        for place in self._times:
            if texts[place][:1].isdigit():
                return False
        filled = list(filter(None, texts))
        labels = [text for text in filled if not _NUMBER.fullmatch(text)]
        return len(filled) < 2 or (len(labels) < 2 and all(map(_TOTAL.match, labels)))


class LogReader:
    """Reads logs under one set of options."""

    def __init__(self, columns: Sequence[str], zone: tzinfo, has_model: bool) -> None:
        """`columns` is from `--column`, and `zone` is for an own log's times that have none."""
        self._chosen = own_log.parse_column_options(columns)
        self._zone, self._has_model = zone, has_model
        self.has_used_zone = False
        # Each takes the keys of a JSON object.
        self.layout_of = lru_cache(maxsize=256)(self._log_layout)
        self.context_layout_of = lru_cache(maxsize=256)(self._context_layout)

    def format_of(self, titles: Sequence[str]) -> LogFormat | None:
        """Raises InputError for columns that would be misread."""
        keys = set(map(column_key, titles))

        def has(names: str) -> bool:
            return keys.issuperset(map(column_key, names.split()))

        for form in TRACKERS:
            if any(map(has, form.known_by)):
                return form
        if names := next(filter(has, NOT_LOGS), None):
            raise InputError(NOT_LOGS[names])
        return own_log.own_log_format(titles, self._chosen, self._has_model)

    def has_times(self, titles: Sequence[str]) -> bool:
        """Whether a log with these columns dates its rows. Raises InputError like `format_of`."""
        form = self.format_of(titles)
        return bool(form and (form.client != OWN_LOG.client or form.columns["time"]))

    def _log_layout(self, keys: tuple[str, ...]) -> Layout | None:
        if len(keys) > _MAX_KEYS or not _NOT_IN_LOGS.isdisjoint(map(column_key, keys)):
            return None
        if not _IN_RESPONSES.isdisjoint(map(column_key, keys)) and not own_log.has_counts(keys):
            return None
        form = self.format_of(keys)
        return self._json_layout(form, keys) if form and form.columns else None

    def _context_layout(self, keys: tuple[str, ...]) -> tuple[Layout, list[str]] | None:
        """Return the layout and the keys of a time and tags that are written beside a response."""
        keys = keys[:_MAX_KEYS]
        columns = own_log.own_columns(keys, own_log.CONTEXT_COLUMNS, self._chosen)
        form = LogFormat(OWN_LOG.title, OWN_LOG.client, (), columns)
        wanted = {key for _, key in _present(form, set(map(column_key, keys)))}
        own = [key for key in keys if column_key(key) in wanted]
        return (self._json_layout(form, own), own) if own else None

    def _json_layout(self, form: LogFormat, keys: Sequence[str]) -> Layout:
        titles = {column_key(key): key for key in reversed(keys)}
        columns = [
            (field, titles[key], self._parser(form, field, JsonColumn(titles[key])))
            for field, key in _present(form, titles)
        ]
        return Layout(form, columns)

    def table_rows(self, table: TableStream) -> tuple[LogFormat, Iterator[LogRow | InputError]]:
        """A row that cannot be read gives its error. One that ends the table raises it."""
        form = self.format_of(table.titles)
        assert form
        if form in TABLE_READERS:
            return form, TABLE_READERS[form](table)
        present = [(field, table.column(key) or 0) for field, key in _present(form, table.keys)]
        columns = [
            (field, place, self._parser(form, field, TableColumn(table, index)))
            for place, (field, index) in enumerate(present)
        ]
        rows = table.rows([index for _, index in present])
        return form, _read_table(table, Layout(form, columns), rows)

    def _parser(self, form: LogFormat, field: str, column: JsonColumn | TableColumn) -> Parser:
        if field.endswith("_tokens"):
            return column.count
        if field == "cost" and _OTHER_CURRENCY.search(title := column.title):
            raise InputError(f"its costs are not in US dollars. Pass --column 'ignore={title}'")
        if field in _NUMBER_FIELDS:
            return column.number
        if field.endswith("time"):
            is_own = form.client == OWN_LOG.client
            return partial(self._own_time, column.time) if is_own else column.time
        is_json = field in _JSON_FIELDS or field.endswith("_details")
        return cells.json_value if is_json else cells.text

    def _own_time(self, parse: Parser, cell: Any) -> int | None:
        time_ms: int | None = parse(cell)
        if time_ms is None or type(cell) is not str or _HAS_ZONE.search(cell):
            return time_ms
        self.has_used_zone = True
        return to_ms(from_ms(time_ms).replace(tzinfo=self._zone))


def _present(form: LogFormat, keys: Collection[str]) -> list[tuple[str, str]]:
    """Return each field with each of its columns that the file has, the best one last."""
    names = ((field, titles.split()[::-1]) for field, titles in form.columns.items())
    return [(field, key) for field, own in names for key in map(column_key, own) if key in keys]


def _read_table(
    table: TableStream, layout: Layout, rows: Iterator[Sequence[str]]
) -> Iterator[LogRow | InputError]:
    for texts in rows:
        if not layout.is_note(texts):
            table.currencies.clear()
            try:
                row = layout.read(texts)
            except InputError as error:
                yield InputError(re.sub(r"^Line \d+[,:] ", "", str(error)))
            else:
                is_usd = table.currencies <= {"$", "USD"}
                yield row if is_usd else InputError("its cost is not in US dollars")
