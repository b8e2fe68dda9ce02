"""Vocabulary compression, for Engram's hash."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable


def compress_vocabulary(tokens: Iterable[str]) -> list[int]:
    """Return a canonical id for each token's text: a `token_map` for `Engram`.

    Tokens share an id if they differ only in case, accents, Unicode form or whitespace. A token
    that holds U+FFFD, as part of a character decodes to, shares its id with no other.

    >>> compress_vocabulary(["Café", " cafe", "tea", "\\n", " "])
    [0, 0, 1, 2, 2]
    """
    ids: dict[str | int, int] = {}
    canonical = []
    for position, token in enumerate(tokens):
        if not isinstance(token, str):
            raise TypeError(
                f"compress_vocabulary: tokens must be str, but number {position} is "
                f"{type(token).__name__}"
            )
        key = position if "\ufffd" in token else _canonical_text(token)
        canonical.append(ids.setdefault(key, len(ids)))
    return canonical


def _canonical_text(token: str) -> str:
    decomposed = unicodedata.normalize("NFKD", token)
    letters = "".join(c for c in decomposed if not unicodedata.category(c).startswith("M"))
    text = re.sub(r"[ \t\r\n]+", " ", letters.lower())
    return text if text == " " else text.strip() or token
