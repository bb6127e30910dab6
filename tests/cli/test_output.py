"""Column alignment of printed tables."""

import pytest

from jobwatch_exporter.cli.output import print_table


@pytest.mark.parametrize(
    ("cell", "display_width"),
    [("sync", 4), ("对账", 4), ("cafe\u0301", 4), ("👩\u200d💻", 2), ("", 0)],
    ids=["ascii", "cjk", "combining-mark", "emoji-sequence", "empty"],
)
def test_columns_are_aligned_by_display_width(capsys, cell, display_width):
    print_table(["JOB", "STATE"], [[cell, "ok"], ["backup", ""]])
    assert capsys.readouterr().out == f"JOB     STATE\n{cell}{' ' * (8 - display_width)}ok\nbackup\n"


def test_table_without_rows_prints_header(capsys):
    print_table(["JOB", "STATE"], [])
    assert capsys.readouterr().out == "JOB  STATE\n"
