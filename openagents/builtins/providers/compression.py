"""Unpacks a compressed body in small pieces. httpx unpacks each chunk whole, which can make gigabytes of it."""

import zlib
from collections.abc import Iterable, Iterator

from openagents import ProviderError

MAX_LAYERS = 3
"""Layers of gzip or deflate."""
PIECE_BYTES = 2**16


class TooLarge(Exception):
    """A body has passed its limit."""


class Layer:
    """One application of gzip or deflate, which may unpack to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self._room = limit
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes either one's header

    def unpack(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            while not self._zlib.eof and (piece := self._zlib.decompress(chunk, PIECE_BYTES)):
                self._room -= len(piece)
                if self._room < 0:
                    raise TooLarge
                yield piece
                chunk = self._zlib.unconsumed_tail


def layers_of(content_encoding: str, limit: int) -> list[Layer]:
    if not content_encoding:
        return []
    names = [name.strip() for name in content_encoding.lower().split(",")]
    packed = [name for name in names if name in ("gzip", "x-gzip", "deflate")]
    if len(packed) > MAX_LAYERS or "br" in names or "zstd" in names:
        raise ProviderError(
            f'the reply has the encoding "{content_encoding:.100}", and only gzip and deflate are read, '
            f"up to {MAX_LAYERS} layers. Check any Accept-Encoding in llm.headers."
        )
    return [Layer(limit) for _ in packed]


def unpacked(chunk: bytes, layers: list[Layer]) -> Iterable[bytes]:
    pieces: Iterable[bytes] = [chunk]
    for layer in layers:
        pieces = layer.unpack(pieces)
    return pieces
