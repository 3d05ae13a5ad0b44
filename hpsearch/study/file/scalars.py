"""What a single value means: YAML 1.2's unquoted scalars, and durations."""

import re
from typing import Any

from hpsearch.study.file.problems import show

# YAML 1.2's core schema, with underscores between digits as in Python. Dates stay text.
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_LONGEST_NUMBER = 400

_SEPARATED = re.compile(r"[-+]?[\d.]+(?:[,;'’\s]+[\d.]+)+(?:[eE][-+]?\d+)?")
_TYPESET_MINUS = re.compile(r"[−–][\d.]+(?:[eE][-+−–]?\d+)?|-?[\d.]+[eE][−–]\d+")
_POWER = re.compile(r"-?(?:[\d.]+ ?[*x×] ?)?\d+ ?(?:\*\*|\^) ?-?\d+")

_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_PART = re.compile(r"(\d+(?:\.\d+)?) *([a-z]+) *")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def resolve(text: str) -> Any:
    """The value of an unquoted scalar."""
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _BASED.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return text


def doubt(text: str) -> str | None:
    """Why unquoted text that YAML takes for a string was probably meant as something else."""
    if text == "None":
        return "None is text in YAML. Write null for Python's None"
    if len(text) > _LONGEST_NUMBER:
        return None
    if _SEPARATED.fullmatch(text):
        return (
            f"{show(text)} is ambiguous. Write a number with a decimal point and no other separator "
            "(0.5, 1000), a list as [1, 2]"
        )
    if _TYPESET_MINUS.fullmatch(text):
        return f"{show(text)} has a dash for its minus sign. Write a plain -"
    if _POWER.fullmatch(text):
        return f"{show(text)} is text, because YAML does no arithmetic. Write a number such as 1e-3"
    if text[0] in "“”„‘’":
        return f"{text} is in typographic quotes, which YAML keeps as part of the text. Remove them"
    if (text[0] == "(" and ")" not in text) or re.fullmatch(r"\([\d\s.eE+-]+,[\d\s.,eE+-]*\)", text):
        return f"{show(text)} looks like a Python tuple, which YAML lacks. Write a list such as [64, 64]"
    return None


def seconds(text: str) -> float:
    """The length of "90s", "1h30m", "12:00:00" or Slurm's "2-12:00:00"."""
    text = text.strip().lower()
    if clock := _CLOCK.fullmatch(text):
        units = (86400, 3600, 60, 1)
        return sum(float(count or 0) * unit for count, unit in zip(clock.groups(), units, strict=True))
    if short := re.fullmatch(r"(\d+):(\d\d)", text):
        raise ValueError(f"{text} could be hours or minutes. Write {text}:00 or 0:{short[1]:0>2}:{short[2]}.")
    parts = _PART.findall(text) if len(text) <= _LONGEST_NUMBER else []
    if parts and not _PART.sub("", text) and all(unit in _UNITS for _, unit in parts):
        return sum(float(count) * _UNITS[unit] for count, unit in parts)
    raise ValueError(f"{show(text)} is not a duration. Write seconds, or 90s, 10m, 1.5h, 2d or 12:00:00.")
