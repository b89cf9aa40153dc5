"""Measures how well wrong labels are found, and how well a split keeps sequences together."""

import argparse
import csv
import itertools
import random
import re
import tempfile
from pathlib import Path

import flcnn_cli

CORRUPTED_FRACTION = 0.05


def measure_label_issue_recall(directory: Path, scratch_directory: Path) -> None:
    """Links the images into class directories, some with a wrong label, and runs `check`."""
    rng = random.Random(0)
    paths = sorted(path for path in directory.glob("*/*") if path.is_file())
    classes = sorted({path.parent.name for path in paths})
    corrupted_paths = set(rng.sample(paths, round(CORRUPTED_FRACTION * len(paths))))
    corrupted_names = set()
    for path in paths:
        label = path.parent.name
        if path in corrupted_paths:
            label = rng.choice([other for other in classes if other != label])
            corrupted_names.add(f"{label}/{path.parent.name}-{path.name}")
        (scratch_directory / label).mkdir(exist_ok=True)
        (scratch_directory / label / f"{path.parent.name}-{path.name}").symlink_to(path.resolve())
    check_result = flcnn_cli.run_json("check", scratch_directory)
    print(
        f"{len(corrupted_names)} of {len(paths)} corrupted;",
        f"out-of-fold accuracy {check_result['quick_fit']['accuracy']:.1%};",
        f"{len(check_result['suspects'])} suspects",
    )
    for top_count in [10, len(corrupted_names), len(check_result["suspects"])]:
        hit_count = sum(
            issue["path"] in corrupted_names for issue in check_result["suspects"][:top_count]
        )
        print(f"{hit_count} of the top {top_count} suspects are corrupted")


def measure_sequence_splits(directory: Path, pattern: str, scratch_directory: Path) -> None:
    for name, options in [("by similarity", []), ("with --group-by", ["--group-by", pattern])]:
        run = scratch_directory / name
        flcnn_cli.run_json(
            "train", directory, "--epochs", 0, "--widths", "1,1,1", "-o", run, *options
        )
        with (run / "split.csv").open() as file:
            rows = sorted(
                (row["path"], row["split"])
                for row in csv.DictReader(file)
                if row["split"] != "test"
            )
        sequences = [
            [split for _, split in frames]
            for _, frames in itertools.groupby(rows, lambda row: re.findall(pattern, row[0])[0])
        ]
        pairs = [pair for frames in sequences for pair in itertools.pairwise(frames)]
        same_split_fraction = sum(a == b for a, b in pairs) / len(pairs)
        neighbours = [b for pair in pairs for a, b in (pair, pair[::-1]) if a == "val"]
        split_sequence_count = sum(len(set(frames)) > 1 for frames in sequences)
        held_out_fraction = neighbours.count("val") / len(neighbours)
        print(
            f"{name}: {sum(split == 'val' for _, split in rows)} of {len(rows)} held out;",
            f"{split_sequence_count} of {len(sequences)} sequences split;",
            f"{same_split_fraction:.1%} of neighbouring frames together;",
            f"{held_out_fraction:.1%} of a held-out frame's neighbours held out",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="class directories")
    parser.add_argument("--sequences", metavar="REGEX", help="captures the sequence of a path")
    arguments = parser.parse_args()
    flcnn_cli.build_binaries()
    with tempfile.TemporaryDirectory() as scratch_directory:
        if arguments.sequences:
            measure_sequence_splits(
                arguments.directory, arguments.sequences, Path(scratch_directory)
            )
        else:
            measure_label_issue_recall(arguments.directory, Path(scratch_directory))


if __name__ == "__main__":
    main()
