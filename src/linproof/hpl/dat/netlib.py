"""The error that netlib's reader would give for a file: it is what people have seen, and search for."""

import re

from linproof.hpl.dat.layout import LINES, MOST_VALUES, Q


def netlib_error(lines: list[str]) -> str | None:
    previous = lines[3].split()[:1] if len(lines) > 3 else []

    def read(number: int, count: int) -> list[int]:
        """Past the end it rereads the last line, past the last word that word, and any word is a number."""
        nonlocal previous
        words = lines[min(number, len(lines)) - 1].split()[:count] or previous or ["0"]
        previous = words[-1:]
        digits = (re.match(r"[+-]?[0-9]{1,18}", word) for word in words + previous * (count - len(words)))
        return [int(match[0]) if match else 0 for match in digits]

    count = 1
    for field, number in LINES.items():
        if field.counted_as:
            [count] = read(number - 1, 1)
            if not 1 <= count <= MOST_VALUES:
                return field.count_error
        elif field is not Q:
            count = 1
        if min(read(number, count)) < (float("-inf") if field.least is None else field.least):
            return field.value_error
    return None
