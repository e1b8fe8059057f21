"""Sums a capture's rows by kernel, in one pass and in bounded memory."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from io import TextIOWrapper
from itertools import islice
from math import inf
from operator import itemgetter
from pathlib import Path

from dsv4_patch.tools.profile.capture import MOST_KERNELS, Capture
from dsv4_patch.tools.profile.rules import RULES
from dsv4_patch.tools.profile.table import KERNEL_DETAILS, OP_STATISTIC, BadProfile, Table

Progress = Callable[[Path, float], None]
_ROWS_PER_BATCH = 20_000
_MOST_SHAPES = 100_000
# As in MatMulV2, DispatchFFNCombineW4A8 and DispatchFFNCombineBF16.
_DIGITS_AFTER = {"V": 1, "A": 1, "F": 2}
# What a row of sums is called, in its first cell or for a name.
_SUMS = {
    spell(word) + end
    for word in ("total", "totals", "grand total", "sum", "合计", "总计", "汇总")
    for spell in (str.lower, str.upper, str.title)
    for end in ("", ":")
}


def read_capture(path: Path, progress: Progress = lambda *_: None) -> Capture:
    if not path.is_dir():
        return _read_file(path, progress)
    details, statistics = (_files_in(path, kind) for kind in (KERNEL_DETAILS, OP_STATISTIC))
    found = details or statistics
    if not found:
        raise BadProfile(
            f"{path} holds no kernel_details.csv or op_statistic.csv. If it is a raw capture, "
            "first run torch_npu.profiler.profiler.analyse on it"
        )
    if len(found) > 1:
        names = ", ".join(str(each.relative_to(path)) for each in found[:4])
        more = ", ..." if len(found) > 4 else ""
        raise BadProfile(f"{path} holds {len(found)} captures or ranks. Name one: {names}{more}")
    capture = _read_file(found[0], progress)
    if details and len(statistics) == 1:
        _cross_check(capture, statistics[0])
    return capture


def _files_in(folder: Path, kind: str) -> list[Path]:
    found = sorted(each for each in folder.rglob("*.[cC][sS][vV]") if kind in each.name.lower())
    # torch_npu keeps a dated copy of its own under PROF_*.
    return [each for each in found if each.stem == kind] or found


def _cross_check(details: Capture, path: Path) -> None:
    """Warns if the statistics count more calls. A file cut at a line's end looks whole."""
    try:
        expected = sum(op.count for op in _read_file(path, lambda *_: None).ops.values())
    except BadProfile as problem:
        details.warnings.append(str(problem))
        return
    if (found := sum(op.count for op in details.ops.values())) < expected:
        counts = f"it has {found:,} calls, and {path.name} counts {expected:,}"
        details.warnings.append(f"{details.path} looks cut off: {counts}")


def _read_file(path: Path, progress: Progress) -> Capture:
    try:
        with path.open("rb") as raw, TextIOWrapper(raw, "utf-8-sig", "replace", "") as file:
            table, size = Table(path, file), path.stat().st_size
            capture = Capture(path, table.kind)
            if table.kind == OP_STATISTIC:
                _sum_statistics(table, capture)
            else:
                while _sum_some_details(table, capture):
                    if size:
                        progress(path, raw.tell() / size)
    except OSError as error:
        raise BadProfile(f"{path} cannot be read: {error.strerror}") from None
    except csv.Error as error:
        raise BadProfile(f"{path} is damaged, or has an unclosed quote: {error}") from None
    if not capture.ops:
        raise BadProfile(f"{path} has a header and no rows")
    return capture


def _time_of(table: Table, row: Sequence[str], name_column: int) -> float | None:
    """Reads an irregular row's time, with every check. Returns None for a row of units or sums."""
    filled = [cell.strip() for cell in row if cell.strip(" \t-=`")]
    is_units = all(re.fullmatch(r"\W*(us|µs|μs|%)?\W*", cell) for cell in filled)
    if is_units or filled[0] in _SUMS:
        return None
    if len(row) < table.width:
        raise table.fault(f"it is cut off, with {len(row)} of {table.width} cells")
    if any(cell.strip() for cell in row[table.width :]):
        raise table.fault(f"it has {len(row)} cells, and the header {table.width}")
    if not row[name_column].strip():
        raise table.fault("the kernel has no name")
    return _number(table, row[table.time_column], "time")


def _number(table: Table, cell: str, what: str) -> float:
    try:
        return table.number(cell)
    except ValueError:
        raise table.fault(f"the {what} {cell[:40]!r} is not a number of zero or more") from None


def _sum_statistics(table: Table, capture: Capture) -> None:
    name, count = (table.column(each) or 0 for each in ("OP Type", "Count"))
    longest, ratio = table.column("Max Time(us)"), table.column("Ratio(%)")

    def optional(row: Sequence[str], column: int | None) -> float | None:
        try:
            return None if column is None else table.number(row[column].rstrip("% "))
        except ValueError:
            return None

    covered = 0.0
    for row in table.rows:
        if (time := _time_of(table, row, name)) is not None:
            if (calls := _number(table, row[count], "count")) % 1:
                raise table.fault(f"the count {row[count]!r} is not a whole number")
            capture.add(row[name].strip(), int(calls), time, optional(row, longest))
            capture.nz_calls += int(calls) * ("WeightNz" in row[name])
            covered += optional(row, ratio) or 0
    if 0 < covered < 99:
        cause = f"its Ratio(%) adds up to {covered:.0f}, so rows are missing"
        capture.warnings.append(f"{capture.path} looks cut off: {cause}")


def _sum_some_details(table: Table, capture: Capture) -> bool:
    """Adds the next batch of rows to the capture, by type. Returns False at the file's end."""
    name = table.column("Name") or 0
    others = (table.column(each) for each in ("Type", "Input Shapes"))
    key_of = itemgetter(name, *(name if each is None else each for each in others))
    width, column, parse = table.width, table.time_column, table.quick_number
    times: dict[tuple[str, str, str], list[float]] = {}
    has_types = table.column("Type") is not None
    lines_before = table.rows.line_num
    for row in islice(table.rows, _ROWS_PER_BATCH):
        try:
            time = parse(row[column])
            if len(row) != width or not 0 <= time < inf or not row[name] or row[0] in _SUMS:
                raise ValueError
        except (ValueError, IndexError):
            if (checked := _time_of(table, row, name)) is None:
                continue
            time = checked
        key = key_of(row)
        if key in times:
            times[key].append(time)
        else:
            times[key] = [time]
    for (full_name, kind, shapes), each in times.items():
        kind = kind.strip() if has_types else ""
        if kind in ("N/A", ""):
            if full_name in _SUMS:
                continue
            kind = type_from_name(full_name)
        capture.add(kind, len(each), sum(each), max(each))
        capture.nz_calls += len(each) * ("WeightNz" in full_name)
        if shapes != full_name and (inputs := _token_inputs(kind)):
            _add_batch(capture.batches.setdefault(kind, Counter()), shapes, inputs, len(each))
    return bool(table.rows.line_num > lines_before)


def type_from_name(name: str) -> str:
    """Derives a kernel's type from a Level0 name such as aclnnMm_MatMulCommon_MatMulV2."""
    name = name.strip()
    if name.startswith("hcom_"):
        return name.rstrip("0123456789_") + "_"
    last = name.rstrip("0123456789_").rpartition("_")[2]
    if not last[:1].isupper():
        return re.sub(r"(_\d+)+$", "", name) or name
    # The digits that follow are an instance's number, except those of a version or a dtype.
    digits = name[name.rindex(last) + len(last) :]
    return last + digits[: _DIGITS_AFTER.get(last[-1], 0)].rstrip("_")


@lru_cache(maxsize=MOST_KERNELS)
def _token_inputs(kind: str) -> tuple[int, int | None] | None:
    for rule in RULES["tokens"]:
        if re.search(rule["kernels"], kind):
            return rule["tokens"], rule.get("requests")
    return None


def _add_batch(
    batches: Counter[tuple[int, int | None]],
    shapes: str,
    inputs: tuple[int, int | None],
    calls: int,
) -> None:
    tensors = dict(enumerate(shapes.strip('"\t ').split(";")))
    tokens, requests = (
        re.findall(r"\d{1,9}", "" if index is None else tensors.get(index, "")) for index in inputs
    )
    # A block table has a row for each request. In BSND layout, tokens are not the first size.
    if 2 <= len(tokens) <= 3 and int(tokens[0]) and len(batches) < _MOST_SHAPES:
        batches[int(tokens[0]), int(requests[0]) or None if len(requests) == 2 else None] += calls
