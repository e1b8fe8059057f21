import csv
import io
import json
from collections import Counter

import pytest

from dsv4_patch.tools.cli import main
from dsv4_patch.tools.profile.reading import read_capture

DETAILS = [
    ["Step Id", "Name", "Type", "Start Time(us)", "Duration(us)", "Input Shapes", "Block Num"],
    ["1", "aclnnMm_MatMulCommon_MatMulV2", "MatMulV2", "17.5\t", "1234.5", '"4,8;;8,8"', "20"],
    ["1", "MatMulV215", "MatMulV2", "18.5\t", "0.125", '"4,8;8,8"', "20"],
    ["1", "hcom_allReduce__868_3_1", "hcom_allReduce_", "19.5\t", "20", "N/A", "0"],
    ["1", "q_norm_rope_0", "q_norm_rope", "20.5\t", "3.25", '"4"', "40"],
]
STATISTICS = [
    ["Device_id", "OP Type", "Core Type", "Count", "Total Time(us)", "Ratio(%)"],
    ["0", "MatMulV2", "AI_CORE", "1", "1234.5", "99.7"],
    ["0", "MatMulV2", "MIX_AIC", "1", "0.125", "0.01"],
    ["0", "q_norm_rope", "AI_VECTOR_CORE", "1", "3.25", "0.26"],
]
TOTALS = {"MatMulV2": (2, 1234.625), "hcom_allReduce_": (1, 20), "q_norm_rope": (1, 3.25)}


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def totals(path):
    return {name: (op.count, op.total_us) for name, op in read_capture(path).ops.items()}


def saved_again(rows, rng):
    """With several of the changes that spreadsheets and people make."""
    order = rng.sample(range(len(rows[0])), len(rows[0]))
    head, *body = ([row[index] for index in order] for row in rows)
    thousands, mark = rng.choice([("", "."), (",", "."), ("", ","), (".", ","), ("\u00a0", ",")])
    for row in body:
        for index in (
            n
            for n, name in enumerate(head)
            if name.endswith(("(us)", "(%)")) and "Start" not in name
        ):
            spelt = f"{float(row[index]):_}"
            row[index] = spelt.replace(".", mark).replace("_", thousands)
    spell = rng.choice((str, str.upper, " {} ".format, lambda text: text.replace("(us)", "（µs）")))
    above = rng.choice(([], [["sep=;"]], [["性能 report"], []]))
    below = rng.choice(([], [[""] * len(head)], [["Total", *["9"] * (len(head) - 1)]]))
    rows = [row + [""] * (order[0] % 2) for row in (*above, list(map(spell, head)), *body, *below)]
    dialect = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(("\n", "\r\n", "\r"))}
    text = written(rows, quoting=rng.choice((csv.QUOTE_ALL, csv.QUOTE_MINIMAL)), **dialect)
    return (text.rstrip("\r\n") if rng.random() < 0.5 else text).encode(
        rng.choice(("utf-8", "utf-8-sig"))
    )


def test_a_file_that_was_saved_again_gives_the_same_result(tmp_path, rng):
    for rows in [DETAILS, STATISTICS] * 100:
        (tmp_path / "a.csv").write_bytes(content := saved_again(rows, rng))
        expected = {k: v for k, v in TOTALS.items() if rows is DETAILS or "hcom" not in k}
        assert totals(tmp_path / "a.csv") == expected, content


def test_level_0_goes_by_names(tmp_path):
    rows = [DETAILS[0][:5], *([*row[:2], "N/A", *row[3:5]] for row in DETAILS[1:])]
    (tmp_path / "a.csv").write_text(written(rows))
    assert totals(tmp_path / "a.csv") == TOTALS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (written(DETAILS[:1]).encode(), "no rows"),
        (written(DETAILS).encode()[:-12], "line 5: it is cut off"),
        (written(STATISTICS).encode()[:-8], "line 4: it is cut off"),
        (written(DETAILS).replace("3.25", "nan").encode(), "line 5: the time 'nan'"),
        (written(DETAILS).replace("3.25", "-1").encode(), "the time '-1'"),
        (written(DETAILS).replace("3.25", "3,25").encode(), "it has 8 cells"),
        (written(STATISTICS).replace("OP Type", "Op").encode(), "no column 'OP Type'"),
        (written(DETAILS).encode("utf-16"), "save it as CSV UTF-8"),
        (b"PK\x03\x04\0\0", "save it as CSV UTF-8"),
        (b'[{"ph": "X"}]', "is neither"),
        (b"OP Type;Count;Total Time(us)\nAdd;1;1.234", "a fraction or a thousand"),
    ],
    ids=range(12),
)
def test_a_wrong_file_is_named(tmp_path, capsys, content, cause):
    (tmp_path / "a.csv").write_bytes(content)
    assert main(["profile", str(tmp_path / "a.csv")]) == 2
    message = capsys.readouterr().err
    assert "a.csv" in message
    assert cause in message


def test_a_folder_is_read_by_its_details_and_several_ranks_are_not_mixed(tmp_path, capsys):
    output = tmp_path / "rank0_ascend_pt/ASCEND_PROFILER_OUTPUT"
    output.mkdir(parents=True)
    assert main(["profile", str(tmp_path)]) == 2
    (output / "op_statistic.csv").write_text(written(STATISTICS[:1] + STATISTICS[2:]))
    assert "looks cut off" in read_capture(tmp_path).warnings[0]
    (output / "op_statistic.csv").write_text(written(STATISTICS))
    (output / "kernel_details.csv").write_text(written(DETAILS))
    assert (totals(tmp_path), read_capture(tmp_path).warnings) == (TOTALS, [])
    (output / "kernel_details.csv").write_text(written(DETAILS[:2]))
    assert "looks cut off" in read_capture(tmp_path).warnings[0]
    (tmp_path / "kernel_details.csv").write_text(written(DETAILS))
    assert main(["profile", str(tmp_path)]) == 2
    assert "2 captures or ranks" in capsys.readouterr().err


def test_a_long_file_shows_progress_and_loses_no_row(tmp_path):
    rows = ([f"hcom_send__{n}_1", "1.5"] for n in range(50_000))
    (tmp_path / "a.csv").write_text(written([["Name", "Duration(us)"], *rows]))
    shares = []
    capture = read_capture(tmp_path / "a.csv", lambda _, share: shares.append(share))
    assert (list(capture.ops), capture.total_us) == (["hcom_send_"], 75_000)
    assert shares[0] < shares[-1] == 1


def test_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("OP Type,Count,Total Time(us)\n\x1b[2JAdd,1,0")
    assert main(["profile", str(tmp_path / "a.csv")]) == 0
    assert r"\x1b[2JAdd" in capsys.readouterr().out


def test_published_captures(outside_data, capsys):
    counts = {}
    for path in (outside_data / "profiles").glob("*.csv"):
        assert main(["profile", "--json", str(path)]) == 0
        report = json.loads(capsys.readouterr().out)
        rows = list(csv.DictReader(path.read_text().splitlines()))
        total = sum(float(row.get("Duration(us)") or row["Total Time(us)"]) for row in rows)
        assert (report["total_us"], report["warnings"]) == (pytest.approx(total), [])
        counts[path.stem] = Counter({op["name"]: op["count"] for op in report["ops"]})
    level_1 = counts["y2025_level1.kernel_details"]
    assert counts["y2025_level0.kernel_details"] == level_1
    assert level_1 - counts["y2025_level1.op_statistic"] == {"hcom_allReduce_": 4}
