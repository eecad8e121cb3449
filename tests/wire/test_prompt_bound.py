"""The most tokens in a prompt's text and files. Image counts are from the providers' guides."""

import base64
import io
import json
import random
import struct
import wave
import zlib

import pypdf
import pytest

from tokenbook.providers.images import image_rule
from tokenbook.wire.media import read_media
from tokenbook.wire.prompt_bound import prompt_bound

PADDING = bytes(200)
LINK = "https://example.com/a"


def png(width, height):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height) + PADDING


def jpeg(width, height):
    """Its metadata holds a thumbnail, whose size comes first in the file."""
    frame = b"\xff\xc0\0\x11\x08%b" + bytes(10)
    metadata = frame % struct.pack(">HH", 120, 160) + bytes(40_000)
    head = b"\xff\xd8\xff\xe1" + struct.pack(">H", len(metadata) + 2) + metadata
    return head + frame % struct.pack(">HH", height, width) + PADDING


def webp(chunk, fields):
    return b"RIFF\0\0\0\0WEBP" + chunk + bytes(4) + fields + PADDING


def b64(data):
    return base64.b64encode(data).decode()


def bound(*parts, model="gpt-4o-mini"):
    return prompt_bound(json.dumps({"content": parts}).encode(), image_rule(model))


def image(url, **options):
    url = url if isinstance(url, str) else f"data:image/png;base64,{b64(url)}"
    return {"type": "image_url", "image_url": {"url": url, **options}}


@pytest.mark.parametrize(
    "data",
    [
        png(640, 480),
        jpeg(640, 480),
        b"GIF89a" + struct.pack("<HH", 640, 480) + PADDING,
        webp(b"VP8 ", bytes(6) + struct.pack("<HH", 640, 480)),
        webp(b"VP8L", b"\x2f" + struct.pack("<I", 639 | 479 << 14)),
        webp(b"VP8X", bytes(4) + (639).to_bytes(3, "little") + (479).to_bytes(3, "little")),
    ],
    ids=["png", "jpeg", "gif", "webp", "lossless-webp", "extended-webp"],
)
def test_an_images_size_is_read_from_any_base64(data):
    plain = base64.b64encode(data)
    in_lines = base64.encodebytes(data).replace(b"\n", rb"\n")
    for encoded in (plain, base64.urlsafe_b64encode(data), plain.replace(b"/", rb"\/"), in_lines):
        assert read_media(memoryview(encoded)).pixels == (640, 480)


@pytest.mark.parametrize(
    ("model", "part", "tokens"),
    [
        ("gpt-4o", image(png(1024, 1024)), 765),
        ("gpt-4o", image(png(2048, 4096)), 1105),
        ("gpt-4o-mini", image(jpeg(4032, 3024)), 2833 + 4 * 5667),
        ("gpt-4o-mini", image(jpeg(4032, 3024), detail="low"), 2833),
        ("gpt-4o-mini", image(LINK), 2833 + 8 * 5667),
        ("gpt-4o-mini", image(b"not an image" * 20), 2833 + 8 * 5667),
        ("gpt-4o-mini", {"type": "input_image", "detail": "low", "file_id": "file-1"}, 2833),
        ("gpt-4o-mini", {"image_url": LINK, "type": "input_image"}, 2833 + 8 * 5667),
        ("gpt-4.1-nano", image(png(1024, 1024)), 2520),
        ("gemini-3-pro", {"fileData": {"fileUri": LINK, "mimeType": "image/png"}}, 2300),
        ("gpt-4o", {"role": "user", "images": [b64(png(9, 9)), b64(png(9, 9))]}, 2 * 255),
    ],
)
def test_an_image_is_counted_by_its_model_size_and_detail(model, part, tokens):
    found = bound(part, model=model)
    assert (found.file_tokens, found.stored) == (tokens, [])
    assert found.text_tokens < 100


def test_one_images_detail_is_not_taken_for_the_next():
    assert bound(image(LINK, detail="low"), image(LINK), model="gpt-4o").file_tokens == 85 + 1445


def test_claude_counts_an_image_by_its_area():
    part = {"type": "image", "source": {"type": "base64", "data": b64(png(1000, 1000))}}
    assert 1334 <= bound(part, model="claude-sonnet-4-5").file_tokens < 1400


def test_a_file_in_a_text_and_a_link_in_a_tool_call_are_text():
    quoted = bound({"type": "text", "text": json.dumps(image(png(9, 9) * 1000))})
    assert (quoted.file_tokens, quoted.text_tokens > 90_000) == (0, True)
    assert bound({"type": "tool_use", "input": {"url": LINK}}).stored == []


@pytest.mark.parametrize(
    "part",
    [
        {"type": "document", "source": {"type": "url", "url": LINK}},
        {"type": "input_file", "file_id": "file-1"},
        {"fileData": {"fileUri": LINK, "mimeType": "video/mp4"}},
        {"type": "item_reference", "id": "msg_1"},
        {"inlineData": {"data": b64(b"PK\3\4" + PADDING)}},
    ],
)
def test_a_file_of_unknown_size_has_no_bound_even_after_an_image(part):
    assert [most for _, most in bound(image(LINK), part).stored] == [None]


def test_a_pdf_is_bounded_by_its_pages_even_if_they_are_compressed():
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(7):
        writer.add_blank_page(100, 100)
    writer.write(file)
    objects = zlib.compress(b"<</Type/Pages>>" + b"<</Type/Page>>" * 7)
    packed = b"%PDF-1.7 <</Type/ObjStm/Filter/FlateDecode>>stream\n" + objects + b"endstream  "
    for pdf in (file.getvalue(), packed):
        part = {"file": {"file_data": f"data:application/pdf;base64,{b64(pdf)}"}}
        assert bound(part, model="gpt-4o").stored[0][1] == 7 * (3000 + 765)


def test_sound_and_video_are_bounded_by_their_length():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000 * 10))
    assert bound({"input_audio": {"data": b64(file.getvalue())}}).stored[0][1] == 11 * 32
    video = b"\0\0\0\x18ftypisom" + PADDING + b"mvhd" + struct.pack(">12xII", 600, 35_700) + PADDING
    assert bound({"inline_data": {"data": b64(video)}}).file_tokens == 60 * 320


def test_a_damaged_file_is_never_an_error():
    draw = random.Random(1)
    heads = (
        png(9, 9),
        jpeg(9, 9),
        webp(b"VP8L", b""),
        b"RIFF....WAVEfmt ",
        b"....ftypmvhd",
        b"%PDF",
    )
    for _ in range(500):
        data = draw.choice(heads)[: draw.randrange(40)] + draw.randbytes(draw.randrange(60))
        assert bound(image(data), {"data": b64(data)[: draw.randrange(99)]}).tokens > 0


@pytest.mark.parametrize("escaped", [True, False])
def test_other_scripts_count_the_same_however_the_json_spells_them(escaped):
    body = json.dumps({"content": "한" * 10_000}, ensure_ascii=escaped).encode()
    # 30,000 bytes of Korean, and `{"content": ""}`, which has 8 letters or spaces and 7 symbols.
    assert prompt_bound(body, image_rule("")).tokens == 15_000 + 3 + 7


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize("label", ["€", "é", "서울", "abcdefghi"])
def test_no_width_of_a_tables_rows_changes_the_count(escaped, label):
    sixths_of_label = 2 * len(label) if label.isascii() else 3 * len(label.encode())
    for digits in range(1, 60):
        for rows in (2045, 5410):
            body = json.dumps((label + "7" * digits + ",") * rows, ensure_ascii=escaped).encode()
            sixths = rows * (sixths_of_label + 6 * (digits + 1)) + 2 * 6
            assert prompt_bound(body, image_rule("")).tokens == -(-sixths // 6)
