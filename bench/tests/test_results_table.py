"""bench/results.py can rewrite every experiment row of docs/results.md."""

from experiments import EXPERIMENTS
from results_table import RESULTS_PAGE, read_rows


def test_each_experiment_has_one_row():
    lines = RESULTS_PAGE.read_text("utf-8").splitlines()
    rows = read_rows()
    assert rows.keys() == EXPERIMENTS.keys()
    for row in rows.values():
        assert lines.count(str(row)) == 1, row.name
