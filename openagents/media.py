"""A file that goes with a message: its type, its text, and where its data is."""

import base64
import mimetypes
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

# How each type of file begins. No model takes the last four, but they are often named as one that it does.
SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-\d",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"\0...ftyp(hei[cx]|mif1)",
    "image/avif": rb"\0...ftypavi[fs]",
}
TEXT_TYPE = re.compile(r"text/|[\w.+-]+/([\w.-]+[+-])?(json|xml|yaml)\s*(;|$)", re.IGNORECASE)
CHARSET = re.compile(r';\s*charset="?([\w.:-]{1,40})', re.IGNORECASE)


def sniffed_type(content: bytes) -> str:
    """The media type that the first bytes show, or nothing."""
    return next((name for name, start in SIGNATURES.items() if re.match(start, content, re.DOTALL)), "")


class _BesideFields:
    """`_source` is as in `with_source`. `_shown` has a text file as a model reads it, after what that was made from."""

    __slots__ = ("_shown", "_source")
    _source: Callable[[], str]
    _shown: tuple[tuple[str, str, str], str]


@dataclass(slots=True)
class Attachment(_BesideFields):
    """An image, a PDF or a text file, as base64 `data`. An image or a PDF may be at a `url` instead.

    Where the data shows its type, that is `media_type`. Text is UTF-8, unless it has a BOM or its type names a charset,
    as "text/csv; charset=gbk" does.

    In `context.history`, the `data` of an image or a PDF is read from the store when it is first used.
    """

    media_type: str
    data: str = field(default="", repr=False)
    url: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        with suppress(ValueError, TypeError):  # what is not base64 is refused where it is used
            self.media_type = sniffed_type(base64.b64decode(self.data[:16])) or self.media_type

    if not TYPE_CHECKING:  # or a type checker would let any name pass

        def __getattr__(self, name: str) -> str:
            return self._source() if name == "data" else object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        """Data is read from the store only if nothing else tells."""
        if not isinstance(other, Attachment):
            return NotImplemented
        if (self.media_type, self.url, self.name) != (other.media_type, other.url, other.name):
            return False
        source = source_of(self)
        return (source is not None and source is source_of(other)) or self.data == other.data

    def __getstate__(self) -> tuple[Any, dict[str, Any]]:
        """A copy holds its data itself."""
        return getattr(self, "__dict__", None), {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str = "") -> "Attachment":
        """One with this content."""
        return cls(media_type, base64.b64encode(content).decode(), name=name)

    @classmethod
    def from_file(cls, path: str | Path) -> "Attachment":
        """One with a file's content. Its name gives the type only if its bytes do not."""
        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        return cls.from_bytes(Path(path).read_bytes(), media_type, Path(path).name)

    @property
    def is_text(self) -> bool:
        """Whether its type is one of text. A run gives such a type to each text file that it is sent."""
        return not self.url and bool(TEXT_TYPE.match(self.media_type))

    def read_text(self) -> str:
        """Its text, with "\\n" for each line end. Raises `ValueError`, which says why, if it is not text."""
        import webencodings

        file = f'The attachment "{self.name:.200}"' if self.name else f'An attachment of type "{self.media_type:.200}"'
        if self.url:
            raise ValueError(f"{file} is at a URL, where only an image or a PDF may be. Give its content.")
        declared = CHARSET.search(self.media_type)
        charset = declared[1] if declared else "UTF-8"
        try:
            content = base64.b64decode("".join(self.data.split()), validate=True)  # or strange characters are skipped
        except ValueError:
            raise ValueError(f"{file} has data that is not base64. Encode it.") from None
        try:
            text: str = webencodings.decode(content, charset, "strict")[0]
        except LookupError:
            raise ValueError(f'{file} has the unknown charset "{charset}". Use a name such as gbk or cp1252.') from None
        except UnicodeError:
            if b"\0" not in content:
                advice = 'Save it as UTF-8, or name its charset in its type, as in "text/csv; charset=gbk".'
                raise ValueError(f"{file} is not {charset} text. {advice}") from None
            text = "\0"
        if "\0" in text:
            raise ValueError(f"{file} is binary, and no image or PDF. Convert it to one of those, or to UTF-8 text.")
        return text.replace("\r\n", "\n").replace("\r", "\n")


def with_source(media_type: str, name: str, source: Callable[[], str]) -> Attachment:
    """One whose data is what `source` gives, whenever that is asked for."""
    file = object.__new__(Attachment)
    file.media_type = media_type
    file.url = ""
    file.name = name
    file._source = source
    return file


def source_of(file: Attachment) -> Callable[[], str] | None:
    """None if it holds its data itself."""
    try:
        object.__getattribute__(file, "data")
    except AttributeError:
        return file._source
    return None
