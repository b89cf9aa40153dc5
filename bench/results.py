"""Reruns the paper's tables and our own recipes, and writes each result into docs/results.md.

Interrupted runs are resumed, and finished runs are only read.
"""

import argparse
import math
import re
import tomllib
from pathlib import Path
from statistics import mean
from typing import Any

import flcnn_cli
import matplotlib.pyplot as plt
from experiments import EXPERIMENTS, Directories
from matplotlib.ticker import LogLocator, NullLocator
from results_table import RESULTS_PAGE, Row, read_rows

PLOTTED_NAME_PATTERN = re.compile(r"fast|accurate|flcnn-|paper-\d")
PUBLISHED_ACCURACIES = {"The paper, unit by unit": 87.35}
# Labels go on opposite sides, since the two markers of a recipe are close together.
UNIT_BY_UNIT_STYLE = ("unit by unit", "C0o", -5, "right")
END_TO_END_STYLE = ("end to end", "C1s", 5, "left")


def run_experiment(
    name: str, seed: int, directories: Directories, thread_count: int, device: str
) -> Any:
    run = directories.runs / f"{name.replace(' ', '-')}-{seed}"
    if run.exists():
        return flcnn_cli.run_json("train", "--resume", run, "--device", device)
    options = ("--seed", seed, "--threads", thread_count, "--device", device, "-o", run)
    return flcnn_cli.run_json("train", *EXPERIMENTS[name].build_arguments(directories), *options)


def get_accuracy(stage: Any) -> float:
    """Returns the test accuracy in percent, or else the validation accuracy."""
    return 100 * (stage["test_accuracy"] or stage["val_accuracy"])


def format_epochs(result: Any) -> str:
    recipe = tomllib.loads((Path(result["run"]) / "recipe.toml").read_text())
    solvers = [unit.get("solver", recipe["solver"]) for unit in recipe["units"]]
    end_to_end = len(result["units"]) < len(solvers)
    counts = (solver.get("epochs") for solver in ([recipe["solver"]] if end_to_end else solvers))
    return ", ".join(f"{count:g}" for count in counts if count is not None)


def record_result(name: str, results: list[Any], hardware: str) -> None:
    by_stage = zip(*(result["units"] for result in results), strict=True)
    *earlier_accuracies, final = (f"{mean(map(get_accuracy, stage)):.2f}" for stage in by_stage)
    seconds = sum(stage["seconds"] for stage in results[0]["units"])
    old = read_rows()[name]
    time = f"{seconds:.0f}"
    new = Row(
        name,
        format_epochs(results[0]),
        ", ".join(earlier_accuracies),
        final,
        time,
        hardware,
        old.published,
    )
    RESULTS_PAGE.write_text(RESULTS_PAGE.read_text("utf-8").replace(str(old), str(new)), "utf-8")
    print(new, flush=True)


def get_position(row: Row) -> tuple[float, float]:
    """Returns the core-minutes and the accuracy of `row`."""
    return int(row.cores.split()[0]) * float(row.seconds) / 60, float(row.final)


def choose_label_alignment(row: Row, points: list[Row]) -> str:
    """Returns the vertical alignment that keeps the label of `row` clear of nearby markers."""
    minutes, final = get_position(row)
    for other_minutes, other_accuracy in map(get_position, points):
        if 0 < abs(final - other_accuracy) < 0.25 and math.isclose(
            minutes, other_minutes, rel_tol=0.1
        ):
            return "bottom" if final > other_accuracy else "top"
    return "center"


def plot_results(points: list[Row]) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 5.5), layout="constrained")
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axis_transform = axes.get_yaxis_transform()
    for label, accuracy in PUBLISHED_ACCURACIES.items():
        axes.axhline(accuracy, color="grey", linestyle=":")
        axes.text(
            0.99, accuracy, label, color="grey", ha="right", va="bottom", transform=axis_transform
        )
    for row in points:
        name = row.name.removesuffix(" end to end")
        point = get_position(row)
        label, style, offset, side = UNIT_BY_UNIT_STYLE if name == row.name else END_TO_END_STYLE
        axes.plot(*point, style, label=label)
        vertical_alignment = choose_label_alignment(row, points)
        axes.annotate(
            name, point, (offset, 0), textcoords="offset points", ha=side, va=vertical_alignment
        )
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="lower left")
    axes.margins(0.14, 0.04)
    axes.set(xlabel="Minutes × cores", ylabel="CIFAR-10 test accuracy, %")
    figure.savefig(RESULTS_PAGE.with_suffix(".svg"), metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with cifar10, gtsrb and imagenette")
    parser.add_argument("runs", type=Path, help="the directory for the runs")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, metavar="ROW")
    parser.add_argument("--threads", dest="thread_count", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    flcnn_cli.build_binaries()
    directories = Directories(arguments.data, arguments.runs)
    directories.runs.mkdir(parents=True, exist_ok=True)
    thread_count, device = arguments.thread_count, arguments.device
    devices = flcnn_cli.run_json("devices", "--device", device)
    hardware = (
        devices["gpus"][0]["name"]
        if device == "cuda"
        else f"{thread_count} {devices['cpu']['isa']}"
    )
    for name in arguments.only or EXPERIMENTS:
        seeds = range(EXPERIMENTS[name].seed_count)
        record_result(
            name,
            [run_experiment(name, seed, directories, thread_count, device) for seed in seeds],
            hardware,
        )
        timed_rows = (row for row in read_rows().values() if row.cores[:1].isdigit())
        plot_results([row for row in timed_rows if PLOTTED_NAME_PATTERN.match(row.name)])


if __name__ == "__main__":
    main()
