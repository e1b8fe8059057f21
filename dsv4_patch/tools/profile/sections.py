"""The parts of a profile's report, each as text and as data."""

from collections.abc import Iterator
from typing import Any

from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.tools.profile.capture import Capture, Op
from dsv4_patch.tools.profile.comparison import Comparison
from dsv4_patch.tools.profile.expectation import CONTRADICTED, NOT_VISIBLE, judge
from dsv4_patch.tools.profile.inference import counted, implied_configuration, paired_by_count
from dsv4_patch.tools.profile.rules import origin_of
from dsv4_patch.tools.profile.table import KERNEL_DETAILS
from dsv4_patch.tools.report import Report, printable, table

_BAR = 20
_MOST_PAIRS = 8
# One call that takes this share of a kernel's time distorts its mean.
_OUTLIER = 0.5


def _described(op: Op) -> dict[str, Any]:
    return {
        "name": op.name,
        "count": op.count,
        "total_us": round(op.total_us, 3),
        "mean_us": round(op.mean_us, 3),
        "longest_us": op.longest_us,
        "behind": origin_of(op.name),
    }


def kernels(capture: Capture, top: int) -> Report:
    ops, total = capture.by_time(), capture.total_us

    def row(op: Op) -> tuple[str, ...]:
        is_distorted = op.count > 4 and (op.longest_us or 0) > op.total_us * _OUTLIER
        bar = "#" * round(_BAR * op.total_us / (ops[0].total_us or 1))
        return (
            op.name,
            f"{op.total_us / 1e3:10,.1f}",
            f"{op.total_us / (total or 1):6.1%}",
            bar,
            f"{op.count:9,}",
            f"{op.mean_us:10,.1f}{'*' if is_distorted else ''}",
            origin_of(op.name) or "",
        )

    rows = list(map(row, ops[:top]))
    heads = (
        "KERNEL",
        f"{'ms':>10}",
        " SHARE",
        "",
        f"{'CALLS':>9}",
        f"{'MEAN us':>10}",
        "BEHIND IT",
    )
    scope = "communication included" if capture.kind == KERNEL_DETAILS else "without hcom_* rows"
    lines = [
        f"{printable(str(capture.path))}: {total / 1e3:,.1f} ms in {len(ops)} kernels, {scope}. "
        "Streams overlap, so this is not wall time.\n",
        table([heads, *rows]),
    ]
    if any(cells[5].endswith("*") for cells in rows):
        lines.append("* One call took over half of this kernel's time.")
    data = {"file": str(capture.path), "kind": capture.kind, "total_us": round(total, 3)}
    return Report({**data, "ops": list(map(_described, ops))}, "\n".join(lines), False)


def configuration(capture: Capture) -> Report:
    implied = list(implied_configuration(capture))
    text = table([("IMPLIED", "VALUE", "EVIDENCE"), *implied]) if implied else ""
    return Report({"configuration": [each._asdict() for each in implied]}, text, False)


def pairs(capture: Capture) -> Report:
    groups = paired_by_count(capture)
    lines = [f"  {printable(counted(group))}" for group in groups[:_MOST_PAIRS]]
    text = "\n".join(["Nearly equal counts, so probably on one path:", *lines]) if lines else ""
    return Report({"pairs": [[op.name for op in group] for group in groups]}, text, False)


def expected(launch: Launch, capture: Capture) -> Report:
    verdicts = list(judge(launch, capture))
    judged = [each for each in verdicts if each.verdict != NOT_VISIBLE or each.evidence]
    lines = [table([("SETTING", "VERDICT", "EVIDENCE"), *judged])] if judged else []
    if others := [each.setting for each in verdicts if each not in judged]:
        lines.append(f"These are not visible in these files: {printable(', '.join(others))}")
    lines += (f"{printable(gap)} cannot be resolved, and is not judged." for gap in launch.gaps)
    return Report(
        {"expect": [each._asdict() for each in verdicts]},
        "\n".join(lines),
        any(each.verdict == CONTRADICTED for each in verdicts),
    )


def differences(before: Capture, after: Capture, top: int) -> Report:
    found = Comparison(before, after)

    def rows() -> Iterator[tuple[str, str, str]]:
        for label, ops in (("appeared", found.appeared), ("vanished", found.vanished)):
            for op in ops[:top]:
                yield label, op.name, f"{op.count:,} calls, {op.total_us / 1e3:,.1f} ms"
        for kind, parts, new, evidence in found.replacements[:top]:
            yield f"probably {kind}", new.name, f"from {counted(parts)}: {evidence}"
        for old, new in found.changed[:top]:
            mean = f"{old.mean_us:,.1f} to {new.mean_us:,.1f} us per call"
            yield "changed", new.name, f"{mean}; {old.count:,} to {new.count:,} calls"

    lines = [f"Against {printable(str(before.path))}, this has {found.scale:.2f} times the calls."]
    if found.omits_collectives:
        lines.append("Only one capture has hcom_* rows, so they are left out.")
    lines.append(table([("CHANGE", "KERNEL", "DETAIL"), *rows()]) if any(rows()) else "No change.")
    data = {
        "file": str(before.path),
        "scale": found.scale,
        "appeared": list(map(_described, found.appeared)),
        "vanished": list(map(_described, found.vanished)),
        "replaced": [
            {"kind": kind, "before": [op.name for op in parts], "after": new.name, "evidence": why}
            for kind, parts, new, why in found.replacements
        ],
        "changed": [{"before": _described(a), "after": _described(b)} for a, b in found.changed],
    }
    return Report({"against": data}, "\n".join(lines), False)
