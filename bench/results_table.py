"""The rows of docs/results.md that the experiments fill."""

from typing import NamedTuple

import flcnn_cli
from experiments import EXPERIMENTS

RESULTS_PAGE = flcnn_cli.ROOT / "docs" / "results.md"


class Row(NamedTuple):
    name: str
    epochs: str
    stages: str
    final: str
    seconds: str
    cores: str
    """The core count and instruction set, or the name of a GPU."""
    published: str

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


def read_rows() -> dict[str, Row]:
    lines = (line[2:-2].split(" | ") for line in RESULTS_PAGE.read_text("utf-8").splitlines())
    # A narrower table has rows of the same names.
    rows = (Row(*cells) for cells in lines if len(cells) == len(Row._fields))
    return {row.name: row for row in rows if row.name in EXPERIMENTS}
