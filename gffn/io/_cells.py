"""Lines of text as cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice

SEPARATORS = ("\t", ";", "|", ",", " ")
"""A space stands for any run of white space."""

_SAMPLE = 200
# What pandas, R, Polars and spreadsheets call a column or row that has no name.
_PLACEHOLDER = re.compile(r"(?:v|x|var|col|column)?[ _]?(\d+)", re.IGNORECASE)


def is_comment(line: str) -> bool:
    """A name may start with `#` or `%`, but not with one of them and a space."""
    return line[:2] in ("#", "# ", "%", "% ")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not empty, each after its number."""
    number, end = 1, 0
    for line in re.finditer(r"[^\n]+", text):
        number += line.start() - end
        end = line.end()
        yield number, line[0]


def first_lines(text: str) -> dict[int, str]:
    """The lines from which a dialect is judged, by number."""
    return dict(islice(numbered_lines(text), _SAMPLE))


def split_cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        cells = line.split(None if separator == " " else separator)
    else:
        line = " ".join(line.split()) if separator == " " else line
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except (
            csv.Error
        ):  # one enormous cell, as a wrong separator makes of a long line
            cells = [line]
    return [*map(str.strip, cells)]


def are_placeholders(labels: Sequence[str]) -> bool:
    """Whether the labels only count, as 0, 1, 2 or V1, V2, V3 do."""
    numbers = (found and found[1] for found in map(_PLACEHOLDER.fullmatch, labels))
    first = next(numbers, None)
    return first in ("0", "1") and all(
        number == str(place) for place, number in enumerate(numbers, int(first) + 1)
    )
