"""Numbers and lists, from formats that have them and from tables that hold them as text."""

import ast
import json
import re
from typing import Any

import numpy as np

from t5x_te.data.records import BadRecord, as_text, damaged, is_blank

_LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = {"true": "1", "false": "0"}
_DECIMAL_COMMA = re.compile(r"[+-]?(0?,\d+|\d+,(?!\d{3}$)\d+)(e[+-]?\d+)?")  # 1,000 could be a thousand.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_FIRST_ENTRY = r"""["'\u2018\u201c\u201e]|\{\s*["']|np\.str_\(|(None|null|nan)\s*,"""
_LIKE_LIST = re.compile(rf"\s*\[\s*(({_FIRST_ENTRY}).*)?\]\s*", re.DOTALL)
_OPENS_A_LIST = re.compile(rf"""\s*\[\s*({_QUOTED})\s*,\s*["']""", re.DOTALL)  # A spreadsheet may have cut its end.
# NumPy, and so pandas, writes no comma between entries. Python would take adjacent texts for one.
_BEFORE_AN_ENTRY = re.compile(rf"""({_QUOTED}|\}})(\s+(?=['"{{]))?""", re.DOTALL)
_NUMPY_TEXT = re.compile(rf"np\.str_\(({_QUOTED})\)|{_QUOTED}", re.DOTALL)  # As in a list made from an array.


def as_number(value: Any, field: str) -> float:
    """A finite number. True and false are 1 and 0."""
    if is_blank(value):
        raise damaged(f"{field} is empty")
    given = as_text(value, field)
    text = given.strip().lower()
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    try:
        number = float(_TRUTHS.get(text, text))
    except ValueError:
        raise damaged(f"{field} is {given[:40]!r}, not a number such as 1200.5") from None
    if not abs(number) <= _LARGEST:
        raise damaged(f"{field} is {given[:40]!r}, not a finite number")
    return number


def is_list(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LIKE_LIST.fullmatch(value) or _OPENS_A_LIST.match(value))
    return isinstance(value, list | tuple)


def as_list(value: Any, field: str) -> list[Any]:
    """A list, or one written as JSON, Python or NumPy writes it. Anything else is a list's only entry."""
    if not is_list(value):
        return [value]
    if not isinstance(value, str):
        return list(value)
    try:
        return json.loads(value, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        with_commas = _BEFORE_AN_ENTRY.sub(lambda match: match[1] + ("," if match[2] else ""), value.strip())
    try:
        entries = ast.literal_eval(_NUMPY_TEXT.sub(lambda match: match[1] or match[0], with_commas))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        entries = None
    if not isinstance(entries, list) or Ellipsis in entries:
        raise BadRecord(f"{field} begins as a list, but is not a valid one", 'Write it as JSON, as in ["a", "b"]')
    return entries
