"""Reading a table row by row."""

import io
from decimal import Decimal

import pytest

from tokenbook.model.errors import InputError
from tokenbook.tables.text import text_table

NOON_MS = 1_797_768_000_000  # 2026-12-20 12:00 UTC


def table_of(text, encoding="utf-8"):
    return text_table(io.BytesIO(text.encode(encoding)), "a.csv", lambda keys: "id" in keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp949"])
def test_a_file_is_read_to_its_end_in_any_encoding(encoding):
    table = table_of("id,name\n" + f"1,{'가나' * 100}\n" * 1000, encoding)
    assert list(table.rows([1])) == [("가나" * 100,)] * 1000


def test_a_joined_file_may_have_its_columns_in_another_order():
    table = table_of('id,cost\n1,"a\nb"\n\n\ufeffcost,id\nc,2\n')
    rows = [(row, table.line) for row in table.rows([0, None, 1])]
    assert rows == [(("1", "", "a\nb"), 2), (("2", "", "c"), 6)]


def test_rows_may_lack_their_last_cells_if_the_first_rows_do():
    table = table_of("id,a,b,c,d\n1,a,b,c\n2,a,b,c,d\n3,a,b,c\n")
    assert list(table.rows([0, 4])) == [("1", ""), ("2", "d"), ("3", "")]


def test_the_first_rows_show_the_decimal_mark():
    assert table_of("id;cost\n1;1.234\n2;0,5\n").number_reader(1)("1.234") == 1234
    assert table_of("id;cost\n1;1.234\n2;0.5\n").number_reader(1)("1.234") == Decimal("1.234")
    with pytest.raises(InputError, match=r"can be 1\.234 or 1234"):
        table_of("id;cost\n1;1.234\n").number_reader(1)("1.234")
    with pytest.raises(InputError, match="not a number with a decimal point"):
        table_of("id,cost\n1,0.5\n").number_reader(1)("0,5")


@pytest.mark.parametrize(
    "text",
    [
        "2026-12-20 12:00:00",
        "2026-12-20T21:00:00+09:00",
        "12/20/2026 12:00 PM",
        "46376.5",
        "1797768000",
    ],
)
def test_times(text):
    assert table_of(f"id,time\n1,{text}\n").time_reader(1)(text) == NOON_MS


def test_an_ambiguous_time_is_rejected():
    with pytest.raises(InputError, match="can be more than one day"):
        table_of("id,time\n1,01/02/2027 10:00\n").time_reader(1)("01/02/2027 10:00")


def test_an_endless_line_is_not_read_to_its_end():
    class Endless(io.BufferedIOBase):
        start = b"id,name\n1,"

        def read(self, size):
            start, self.start = self.start, b""
            return start.ljust(size, b"x")

    with pytest.raises(InputError, match="a line of over 32 MB"):
        text_table(Endless(), "a.csv", lambda keys: "id" in keys)
