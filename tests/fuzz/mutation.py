"""Damages valid input a little, so that it still reaches deep into its reader."""

import json
import re

ODD_VALUES = [
    *b'null true false 0 -1 1.5 -0.0 1e3 1e400 1e-400 [] {} [[]] [null] [{}] [1] {"a":{}}'.split(),
    *rb'"" "7" "-7" "NaN" "1e999999999" "\u0000" "\ud83d" "\u00b2" "\u0663" "a/b" "http://["'.split(),
    *(b"%d" % number for number in (2**31, 2**53, 2**63 - 1, 2**63, 2**64, 10**30, -(2**63))),
    b'"0001-01-01T00:00:00+23:59"',
    b'"9999-12-31T23:59:59-23:59"',
    b"9" * 5000,
    b'"%b"' % (b"x" * 5000),
    b"[" * 400 + b"]" * 400,
    b"[" * 3000 + b"]" * 3000,
]
ODD_BYTES = [
    *(bytes([byte]) for byte in b'\0\r\n"\\{}[],;:.-( \t\xff'),
    *(b"\n\n", b"\r\n\r\n", b"\r\r", b"data:", b"data: [DONE]\n\n", b"\xef\xbb\xbf"),
    *(b"9999-12-31", b"0001-01-01", b"1e999999", "\u00b2".encode(), b"9" * 40),
]
_KEY = re.compile(rb'"[\w.]+": ?')
_WORD = re.compile(rb"[\w.-]+")


def mutated(draw, data, relatives=()):
    """`relatives` are other inputs of the kind, which lend their parts."""
    for _ in range(draw.choice((1, 1, 2, 4))):
        change = draw.choice((_value, _value, _value, _field, _word, _bytes, _bytes, _lines))
        data = change(draw, data, draw.choice(relatives or [data]))
    return data


def cut_up(draw, data):
    size = draw.choice((1, 3, 17, 200)) + len(data) // 500
    at, chunks = 0, []
    while at < len(data):
        chunks.append(data[at : (at := at + draw.randint(1, size))])
    return chunks


def _some_field(draw, data):
    """Where a field of the JSON begins, where its value begins, and where both end."""
    if keys := list(_KEY.finditer(data)):
        key = draw.choice(keys)
        try:
            return *key.span(), json.JSONDecoder().raw_decode(data.decode("latin-1"), key.end())[1]
        except (ValueError, RecursionError):
            pass
    return _some_word(draw, data)[0], *_some_word(draw, data)


def _some_word(draw, data):
    return draw.choice([word.span() for word in _WORD.finditer(data)] or [(0, 0)])


def _value(draw, data, relative):
    _, start, end = _some_field(draw, data)
    _, lent_start, lent_end = _some_field(draw, relative)
    value = draw.choice(ODD_VALUES) if draw.random() < 0.8 else relative[lent_start:lent_end]
    return data[:start] + value + data[end:]


def _field(draw, data, relative):
    start, _, end = _some_field(draw, data)
    lent_start, _, lent_end = _some_field(draw, relative)
    return data[:start] + relative[lent_start:lent_end] + draw.choice((b"", b",")) + data[end:]


def _word(draw, data, relative):
    start, end = _some_word(draw, data)
    lent = relative[slice(*_some_word(draw, relative))]
    return data[:start] + draw.choice((lent, lent, draw.choice(ODD_BYTES))) + data[end:]


def _bytes(draw, data, relative):
    at = draw.randint(0, len(data))
    added = draw.choice((b"", draw.randbytes(1), draw.choice(ODD_BYTES), draw.choice(ODD_BYTES)))
    return data[:at] + added + data[at + draw.choice((0, 0, 1, 9, len(data))) :]


def _lines(draw, data, relative):
    lines = data.splitlines(keepends=True)
    at = draw.randint(0, len(lines))
    lent = draw.choice(relative.splitlines(keepends=True) or [b""])
    lines[at : at + draw.randint(0, 2)] = [lent] * draw.randint(0, 2)
    return b"".join(lines)
