"""Maintains docs/performance.csv, which has one row per task, network, batch size and stage."""

import csv

import flcnn_cli
from cases import Case

PATH = flcnn_cli.ROOT / "docs" / "performance.csv"
KEY_COLUMNS = ("task", "network", "batch_size", "stage")


def record_row(task: str, case: Case, **measurements: object) -> None:
    """Prints one row, and replaces the file's row with the same key or appends it."""
    with PATH.open(newline="") as file:
        reader = csv.DictReader(file)
        columns = list(reader.fieldnames or ())
        rows = {tuple(row[column] for column in KEY_COLUMNS): row for row in reader}
    used_in_tuning = str(not case.is_excluded_from_tuning).lower()
    values = {"task": task, "network": case, "used_in_tuning": used_in_tuning} | measurements
    row = {column: str(values.get(column, "")) for column in columns}
    print(*row.values(), sep=",", flush=True)
    rows[tuple(row[column] for column in KEY_COLUMNS)] = row
    with PATH.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())
