"""Puts text in the one form that every store searches, so that a search is a test for substrings."""

import re
import unicodedata

from openagents.errors import ConfigError

MAX_WORDS = 64
"""Different words in one search."""
MAX_REMEMBERED = 50_000

# Scripts in which a word may begin at any character: Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese, Korean.
UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3005-\u31ff\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff]"
# Where such a script meets another, or a number. Its writers type no space there between two words of a search.
SCRIPT_CHANGE = f"(?<={UNSPACED})(?= (?!{UNSPACED}))|(?<!{UNSPACED})(?= {UNSPACED})"
# Marks that people leave out as they type: accents, Hebrew and Arabic vowels, and the selectors of a glyph's variant.
# Those of other scripts are part of the spelling.
OPTIONAL = re.compile("[\u0300-\u036f\u0591-\u05c7\u0610-\u061a\u064b-\u065f\u0670\ufe00-\ufe0f\U000e0100-\U000e01ef]")
TYPED_AS = {"\u0131": "i", "ø": "o", "ł": "l", "đ": "d", "ħ": "h", "æ": "ae", "œ": "oe", "\u0640": ""}
BREAKS = ",;!?、。"  # no word or id goes on past these
ZERO_WIDTH_SPACE = "\u200b"


class PlainLetters(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        parts = unicodedata.normalize("NFD", chr(code).casefold())
        kept = "".join(part for part in parts if not (OPTIONAL.match(part) and unicodedata.category(part) == "Mn"))
        folded = "".join(map(_folded, unicodedata.normalize("NFC", kept)))
        if len(self) < MAX_REMEMBERED:
            self[code] = folded
        return folded


def _folded(character: str) -> str:
    category = unicodedata.category(character)
    if character in BREAKS:
        return ","
    if category == "Cf" and character != ZERO_WIDTH_SPACE:
        return ""
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category == "So":  # an emoji is a word
        return f" {character} "
    if category[0] not in "LNM":
        return " "
    is_unspaced = not character.isascii() and re.match(UNSPACED, character)  # that pattern is slow to compile
    return f" {character} " if is_unspaced else TYPED_AS.get(character, character)


_folding = PlainLetters()


def searchable(text: str) -> str:
    """Its words without case or accents, each after one space. In an unspaced script, each character is a word."""
    words = unicodedata.normalize("NFKC", text).translate(_folding).replace(",", ", ").split()
    return " " + " ".join(words) if words else ""


def search_terms(search: str) -> list[str]:
    """The substrings to find in `searchable` text. Words that no space parts, as in an id, must follow one another."""
    parted = re.sub(SCRIPT_CHANGE, ",", ",".join(map(searchable, search.split())))
    terms = [*dict.fromkeys(filter(None, map(str.rstrip, parted.split(","))))]
    if len(terms) > MAX_WORDS:
        raise ConfigError(f"search has {len(terms)} different words, and the most is {MAX_WORDS}. Give fewer.")
    return terms
