"""Byte counts, read from and written for people."""

import re

MIB = 2**20
GIB = 2**30


def parse_bytes(text: str) -> int | None:
    """The bytes in a size such as "6GB", or None. Units are powers of 1024, as on a card's box.

    >>> parse_bytes("1.5 GiB") == parse_bytes("1536mb") == 1536 * MIB
    True
    """
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?b?|b)\s*", text.lower())
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else None


def format_bytes(count: float) -> str:
    """
    >>> format_bytes(1.6 * GIB), format_bytes(200 * MIB), format_bytes(2048)
    ('1.6 GiB', '200 MiB', '2.0 KiB')
    """
    unit, size = ("GiB", GIB) if count >= GIB else ("MiB", MIB) if count >= MIB else ("KiB", 1024)
    return f"{count / size:.{1 if count < 100 * size else 0}f} {unit}"


def to_mib(count: float | None) -> float | None:
    return None if count is None else round(count / MIB, 2)
