"""Images, audio and files of a request. A URL is handed on, never fetched."""

import base64
from urllib.parse import unquote_to_bytes

import msgspec

from tokenbook.translate.chat import Audio, File, ImageUrl
from tokenbook.translate.errors import Untranslatable

PDF = "application/pdf"
_SCHEMES = ("https://", "http://", "gs://")
# `mimetypes` reads the machine's files, so its answers differ from worker to worker.
_EXTENSIONS = {
    "image": ("png", "jpeg", "gif", "webp", "heic", "heif"),
    "audio": ("wav", "mp3", "aac", "aiff", "flac", "ogg"),
    "video": ("mp4", "webm", "mpeg"),
    "text": ("csv", "html"),
}
_TYPES = {name: f"{kind}/{name}" for kind, names in _EXTENSIONS.items() for name in names} | {
    "jpg": "image/jpeg",
    "pdf": PDF,
    "txt": "text/plain",
    "md": "text/markdown",
}
# How each kind of file begins, in base64.
_OPENINGS = {"JVBER": PDF, "iVBOR": "image/png", "/9j/": "image/jpeg", "R0lGOD": "image/gif"}
_MAX_HEADER = 256


class Media(msgspec.Struct, gc=False):
    """Either `data`, in base64, or `url`. A URL's `type` is empty if its name does not tell."""

    type: str
    data: str = ""
    url: str = ""
    filename: str | None = None
    is_image: bool = False


def read_media(source: ImageUrl | Audio | File) -> Media:
    if isinstance(source, ImageUrl):
        media = _located(source.url)
        if media is None:
            raise Untranslatable("", "must be a data: URL or an http(s) URL.")
    elif isinstance(source, Audio):
        media = _located(source.data) or Media(f"audio/{source.format}", source.data)
    elif source.file_id:
        raise Untranslatable("file_id", "names a file kept at OpenAI. Send it as `file_data`.")
    else:
        data = source.file_data or ""
        media = _located(data) or Media("", data)
        media.filename = source.filename
    if not media.data and not media.url:
        raise Untranslatable("", "has no data. Add it, or remove the part.")
    if media.type in ("", "application/octet-stream"):
        sniffed = (kind for start, kind in _OPENINGS.items() if media.data.startswith(start))
        media.type = next(sniffed, "") or _type_of(media.filename or "")
    if not media.type and not media.url:
        raise Untranslatable("", "has no media type. Send it as data:<type>;base64,<data>.")
    media.is_image = media.type.startswith("image/") if media.type else isinstance(source, ImageUrl)
    return media


def _type_of(name: str) -> str:
    return _TYPES.get(name.rpartition(".")[2].lower(), "")


def _located(url: str) -> Media | None:
    start = url[:_MAX_HEADER].lower()
    if start.startswith(_SCHEMES):
        return Media(_type_of(url.partition("#")[0].partition("?")[0]), url=url)
    if not start.startswith("data:"):
        return None
    comma = start.find(",")
    if comma < 0:
        raise Untranslatable("", "is not a whole data: URL. Write data:<type>;base64,<data>.")
    kind, *settings = start[5:comma].split(";")
    data = url[comma + 1 :]
    if "base64" not in settings:
        data = base64.b64encode(unquote_to_bytes(data)).decode()
    return Media("image/jpeg" if kind == "image/jpg" else kind, data)
