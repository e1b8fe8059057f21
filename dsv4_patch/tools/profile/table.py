"""A profiler's CSV file, as it was written or as a spreadsheet saved it again."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

OP_STATISTIC, KERNEL_DETAILS = "op_statistic", "kernel_details"
_NEEDED = {
    OP_STATISTIC: ("OP Type", "Count", "Total Time(us)"),
    KERNEL_DETAILS: ("Name", "Duration(us)"),
}
_LONGEST_LINE = 256 * 1024
_ROWS_ABOVE_THE_HEADER = 20
_SAMPLE = 200
# Either a fraction or a thousand, by the file's decimal mark.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_NUMBERS = {
    mark: re.compile(rf"(\d+|\d{{1,3}}([{other} ']\d{{3}})+)([{mark}]\d*)?([eE][-+]?\d{{1,2}})?")
    for mark, other in (".,", ",.")
}


class BadProfile(Exception):
    pass


def _key(heading: str) -> str:
    """Normalises a heading, whose case, spaces and brackets a spreadsheet may have changed."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).lower().replace("μ", "u"))


class Table:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path = path
        lines = iter(partial(file.readline, _LONGEST_LINE), "")
        self._skipped, delimiter, headings = self._find_header(lines)
        self._columns = {_key(each): index for index, each in reversed([*enumerate(headings)])}
        self.width = max(index for index, each in enumerate(headings) if each.strip()) + 1
        self.kind = OP_STATISTIC if _key("Total Time(us)") in self._columns else KERNEL_DETAILS
        if missing := [each for each in _NEEDED[self.kind] if self.column(each) is None]:
            raise BadProfile(f"{path} has no column {missing[0]!r}")
        self.time_column = self._columns[_key(_NEEDED[self.kind][-1])]
        read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        sample = list(islice(lines, _SAMPLE))
        self.rows: Any = read(chain(sample, lines))
        self._mark = self._decimal_mark(list(read(sample)), delimiter)
        # The fast path. It raises for some numbers that `number` can read.
        self.quick_number: Callable[[str], float] = float if self._mark == "." else self.number

    def column(self, heading: str) -> int | None:
        return self._columns.get(_key(heading))

    def number(self, cell: str) -> float:
        text = unicodedata.normalize("NFKC", cell).strip()
        if not _NUMBERS[self._mark].fullmatch(text):
            raise ValueError(cell)
        return float(re.sub(rf"[^\deE+\-{self._mark}]", "", text).replace(",", "."))

    def fault(self, cause: str) -> BadProfile:
        return BadProfile(f"{self.path}, line {self._skipped + self.rows.line_num}: {cause}")

    def _find_header(self, lines: Iterator[str]) -> tuple[int, str, list[str]]:
        times = {_key(needed[-1]) for needed in _NEEDED.values()}
        start = ""
        for count, line in enumerate(islice(lines, _ROWS_ABOVE_THE_HEADER), 1):
            start = start or line
            if "\0" in line:
                raise BadProfile(
                    f"{self.path} is not text in UTF-8. From a spreadsheet, save it as CSV UTF-8"
                )
            for delimiter in ",;\t":
                headings = next(csv.reader([line[:9000]], delimiter=delimiter), [])
                if len(headings) > 1 and not times.isdisjoint(map(_key, headings)):
                    return count, delimiter, headings
        if not start:
            raise BadProfile(f"{self.path} is empty")
        raise BadProfile(
            f"{self.path} is neither an op_statistic.csv nor a kernel_details.csv: it has no "
            "column 'Total Time(us)' or 'Duration(us)'"
        )

    def _decimal_mark(self, rows: list[list[str]], delimiter: str) -> str:
        timed = [i for key, i in self._columns.items() if key.endswith(("us", "ratio"))]
        # A start time ends in a tab, so that a spreadsheet leaves it as it is.
        timed = [self.time_column, *(i for i in timed if i != self.column("Start Time(us)"))]
        cells = [row[i].strip() for i in timed for row in rows if i < len(row)]
        marked = [cell for cell in cells if re.search("[.,]", cell)]
        for cell in marked:
            fitting = [mark for mark, form in _NUMBERS.items() if form.fullmatch(cell)]
            if len(fitting) == 1:
                return fitting[0]
            if fitting and not _AMBIGUOUS.fullmatch(cell):
                return "," if "," in cell else "."
        doubtful = [cell for cell in marked if _AMBIGUOUS.fullmatch(cell)]
        if doubtful and (delimiter != "," or any("," in cell for cell in doubtful)):
            raise BadProfile(
                f"{self.path}: {doubtful[0]} may be a fraction or a thousand. Use the profiler's "
                "own file, or save it with commas between cells and points in numbers"
            )
        return "."
