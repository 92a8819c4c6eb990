"""Checks the table that `make bench` writes, and that the `replay` case runs."""

from benchmarks import replay, table
from benchmarks.__main__ import CASES
from benchmarks.figure import Figure


def test_the_page_has_rows_for_every_case():
    page = table.PAGE.read_text()
    assert [name for name in CASES if f"| `{name}` |" not in page] == []


def test_running_a_case_replaces_only_its_own_rows():
    page = f"Before\n{table.START}{table.END}After\n"
    page = table.with_case(page, "a", [Figure("Old", "1"), Figure("Peer", "2", "Over 1")], "X")
    page = table.with_case(page, "b", [Figure("Other", "3")], "X")
    figures = [Figure("New", "4", "Under 4", is_met=False), Figure("Peer", None, "Over 1")]
    page = table.with_case(table.with_case(page, "a", figures, "Y"), "a", figures, "Y")
    assert page.startswith("Before\n") and page.endswith("After\n")
    assert [line for line in page.splitlines() if line.startswith(("| ", "- "))][1:] == [
        "| `a` | New | 4 | Under 4. **Missed** |",
        "|  | Peer | 2 (from an earlier run) | Over 1 |",
        "| `b` | Other | 3 |  |",
        "- Measured on Y: `a`.",
        "- Measured on X: `b`.",
    ]


def test_the_replay_case_and_its_plain_script_write_the_same_points():
    # The case itself asserts that the two outputs are equal.
    _, ratio = replay.measure(gpus=8, polls=3)
    assert ratio.value.endswith(" times")
