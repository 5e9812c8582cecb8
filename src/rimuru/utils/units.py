"""Sizes in bytes and counts of tokens, as people write and read them."""

import re
from decimal import Decimal

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?b?)|b)", re.IGNORECASE | re.ASCII)
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 1 << 10, "M": 1 << 20}


def parse_size(text: str) -> int:
    """Bytes in `text`. `GiB` and `G` count in powers of 1024, `GB` in powers of 1000."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not a size: give a number and a unit, such as 512MiB or 24GiB")
    number, prefix, suffix = match.groups()
    if prefix is None:
        return int(Decimal(number))
    base = 1000 if suffix.lower() == "b" else 1024
    return int(Decimal(number) * base ** ("kmgt".index(prefix.lower()) + 1))


def parse_count(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768. `None` leaves the choice to the engine."""
    if text.lower() in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d{1,20})|(\d{1,9}(?:\.\d{1,3})?)([kKmM])", text, re.ASCII)):
        raise ValueError(f"{text[:100]!r} is not a count: give one such as 8192, 32K or auto")
    return int(match[1] or Decimal(match[2]) * _MULTIPLES[match[3]])


def format_size(size: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if abs(size) >= unit:
            return f"{size / unit:.2f} {name}"
    return f"{size:.0f} B"
