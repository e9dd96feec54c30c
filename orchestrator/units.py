"""Sizes, token counts and durations. GB is 10^9 bytes and GiB is 2^30, and neither is ever guessed."""

import re

MIB = 2**20
GIB = 2**30
MIB_PER_GIB = 1024

_BYTES = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": 2**10,
    "mib": MIB,
    "gib": GIB,
    "tib": 2**40,
}
_NUMBER = r"(\d{1,3}(?:,\d{3})+|\d[\d_]{0,20}(?:\.\d+)?)"


def parse_size(text: str) -> int:
    """Bytes from "96.8GB", "3 GiB" or a plain byte count."""
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", text.strip().lower())
    if not match or (match[2] and match[2] not in _BYTES):
        raise ValueError(f"{text!r} is not a size; write it like 96.8GB or 90GiB")
    number = float(re.sub("[,_]", "", match[1]))
    if not match[2] and 0 < number < MIB:
        raise ValueError(f"{text!r} has no unit; write {text}GB or {text}GiB")
    return round(number * _BYTES[match[2] or "b"])


def parse_count(text: str) -> int:
    """A count from "4096", "131,072" or "128K", where K is 1,024 as on model cards."""
    match = re.fullmatch(rf"(-?){_NUMBER}\s*([km]?)", text.strip().lower())
    if not match or ("." in match[2] and not match[3]):  # 1.5K is a count, and 1.5 is not
        raise ValueError(f"{text!r} is not a whole number; write it like 4096 or 128K")
    sign, digits, suffix = match.groups()
    return round(float(sign + re.sub("[,_]", "", digits)) * {"": 1, "k": 2**10, "m": 2**20}[suffix])


def parse_duration(text: str) -> float:
    """Seconds from "90s", "45 min" or "1h30m"."""
    part = r"(\d{1,6}(?:\.\d+)?)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
    words = text.strip().lower()
    if not re.fullmatch(f"(?:{part})+", words):
        raise ValueError(f"{text!r} is not a time; write it like 45m or 2h")
    return sum(float(number) * {"h": 3600, "m": 60, "s": 1}[unit[0]] for number, unit in re.findall(part, words))


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def format_mib(mib: float | None) -> str:
    if mib is None:
        return "unknown"
    return f"{mib / MIB_PER_GIB:,.1f} GiB" if abs(mib) >= MIB_PER_GIB else f"{mib:,.0f} MiB"


def format_bytes(size: float) -> str:
    return format_mib(size / MIB)


def format_count(count: int) -> str:
    return f"{count // 1024}K" if count and count % 1024 == 0 else f"{count:,}"


def format_seconds(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def listed(words: list[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def figure(value: float | None, spec: str = ",.1f") -> str:
    """A number as text, or "unknown" if it was not measured."""
    return "unknown" if value is None else f"{value:{spec}}"
