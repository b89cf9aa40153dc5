"""Measures the duplicate detector on class directories of photos: its recall for each
transformation, the train/validation leakage rate, and how its runtime scales."""

import argparse
import csv
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import flcnn_cli
from PIL import Image, ImageEnhance, ImageOps

Transformation = Callable[[Image.Image, random.Random], Image.Image]
# The index of the photo that a file shows, and the name of its transformation.
Origins = dict[str, tuple[int, str]]


def crop_randomly(photo: Image.Image, rng: random.Random) -> Image.Image:
    width, height = (round(side * rng.uniform(0.8, 0.95)) for side in photo.size)
    left = rng.randint(0, photo.width - width)
    top = rng.randint(0, photo.height - height)
    return photo.crop((left, top, left + width, top + height))


def rotate_randomly(photo: Image.Image, rng: random.Random) -> Image.Image:
    return photo.rotate(rng.choice([90, 180, 270]), expand=True)


def brighten_randomly(photo: Image.Image, rng: random.Random) -> Image.Image:
    return ImageEnhance.Brightness(photo).enhance(rng.uniform(1.1, 1.4))


def apply_all(photo: Image.Image, rng: random.Random) -> Image.Image:
    return brighten_randomly(crop_randomly(rotate_randomly(ImageOps.mirror(photo), rng), rng), rng)


TRANSFORMATIONS: dict[str, Transformation] = {
    "recompressed": lambda photo, _: photo,
    "flipped": lambda photo, _: ImageOps.mirror(photo),
    "rotated": rotate_randomly,
    "cropped": crop_randomly,
    "brightened": brighten_randomly,
    "all four": apply_all,
}


def write_copies(photos: list[Path], directory: Path, is_one_copy_each: bool) -> Origins:
    """Links each photo and writes its copies, or just one of them, under random names."""
    rng = random.Random(1)
    origins = {}
    for index, path in enumerate(photos):
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        names = list(TRANSFORMATIONS)
        photo = Image.open(path).convert("RGB")
        for name in ["original", *([names[index % len(names)]] if is_one_copy_each else names)]:
            file = f"{path.parent.name}/{rng.getrandbits(64):016x}.jpg"
            origins[file] = (index, name)
            if name == "original":
                (directory / file).symlink_to(path.resolve())
            else:
                TRANSFORMATIONS[name](photo, rng).save(
                    directory / file, quality=rng.randint(60, 95)
                )
    return origins


def split_data(directory: Path, run_directory: Path) -> tuple[dict[str, str], float]:
    """Returns the split of each path, and the seconds of a run with negligible training."""
    start_time = time.perf_counter()
    flcnn_cli.run_json(
        "train",
        directory,
        "--epochs",
        0,
        "--widths",
        "1,1,1",
        "--mirror",
        "off",
        "-o",
        run_directory,
    )
    seconds = time.perf_counter() - start_time
    with (run_directory / "split.csv").open() as file:
        return {row["path"]: row["split"] for row in csv.DictReader(file)}, seconds


def find_groups(directory: Path) -> list[list[str]]:
    check_result = flcnn_cli.run_json("check", directory)
    near_paths = {path for group in check_result["near_duplicates"] for path in group}
    identical = [group for group in check_result["duplicates"] if group[0] not in near_paths]
    return [*check_result["near_duplicates"], *identical]


def report_copies(photos: list[Path], scratch_directory: Path, is_one_copy_each: bool) -> None:
    origins = write_copies(photos, scratch_directory / "copies", is_one_copy_each)
    splits, seconds = split_data(scratch_directory / "copies", scratch_directory / "run")
    training_photos = {origins[path][0] for path, split in splits.items() if split == "train"}
    held_out = [origins[path][0] for path, split in splits.items() if split == "val"]
    leak_fraction = sum(photo in training_photos for photo in held_out) / len(held_out)
    print(f"{len(origins)} files, split in {seconds:.1f} s: {len(held_out)} held out,", end=" ")
    print(f"{leak_fraction:.1%} of them with a copy in train")
    found_counts: Counter[str] = Counter()
    for group in find_groups(scratch_directory / "copies"):
        members = {origins[path] for path in group}
        found_counts.update(name for photo, name in members if (photo, "original") in members)
    counts = Counter(name for _, name in origins.values())
    recalls = (f"{name} {found_counts[name] / counts[name]:.1%}" for name in TRANSFORMATIONS)
    print(f"  recall: {', '.join(recalls)}", flush=True)


def report_unmodified_dataset(directory: Path, scratch_directory: Path) -> None:
    splits, _ = split_data(directory, scratch_directory / "run")
    counts = Counter(splits.values())
    fraction = counts["val"] / (counts["train"] + counts["val"])
    groups = find_groups(directory)
    merged_count = sum(len(group) - 1 for group in groups)
    max_group_size = max(map(len, groups), default=0)
    print(f"{len(splits)} images: {merged_count} merged, largest group {max_group_size},", end=" ")
    print(f"{fraction:.1%} held out", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--clean", action="store_true", help="add no copies; DATA may be any layout"
    )
    arguments = parser.parse_args()
    flcnn_cli.build_binaries()
    if arguments.clean:
        with tempfile.TemporaryDirectory() as scratch_directory:
            return report_unmodified_dataset(arguments.data, Path(scratch_directory))
    photos = sorted(arguments.data.glob("*/*.jpg"))
    for subset, is_one_copy_each in [(photos[::10], False), (photos, False), (photos[::3], True)]:
        with tempfile.TemporaryDirectory() as scratch_directory:
            report_copies(subset, Path(scratch_directory), is_one_copy_each)


if __name__ == "__main__":
    main()
