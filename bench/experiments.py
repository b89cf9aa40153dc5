"""The experiments of docs/results.md, keyed by their row names."""

import random
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import flcnn_cli
import tomli_w

SIGN_SAMPLE_SIZE = 3000
"""The training image count of the paper's Table 5."""


@dataclass
class Directories:
    """`data` contains `cifar10`, `gtsrb` and `imagenette`; `runs` receives the run directories."""

    data: Path
    runs: Path


@dataclass
class Experiment:
    build_arguments: Callable[[Directories], list[object]]
    """Returns the arguments of `flcnn train`."""
    seed_count: int = 1


def create_cifar_experiment(recipe: str, *options: object, seed_count: int = 1) -> Experiment:
    return Experiment(
        lambda directories: [directories.data / "cifar10", "--recipe", recipe, *options], seed_count
    )


def build_table_2_arguments(
    data: str | None, epochs: tuple[float, ...], directories: Directories
) -> list[object]:
    """Trains the first two units on the auxiliary dataset `data`, or on CIFAR-10 if it is None."""
    recipe = tomllib.loads((flcnn_cli.RECIPES / "table-2.toml").read_text())
    for unit, epoch_count in zip(recipe["units"], epochs, strict=True):
        unit["solver"] = recipe["solver"] | unit.get("solver", {}) | {"epochs": epoch_count}
    for unit in recipe["units"][:2]:
        if data:
            unit["data"] = str((directories.data / data).resolve())
            unit["augment"] = recipe["augment"] | {"mirror": data != "gtsrb"}
            unit["solver"]["optimizer"] = unit["solver"]["optimizer"] | {"lr": 0.015}
        # The control needs random kernels, not identity kernels.
        if not unit["solver"]["epochs"]:
            unit["solver"]["init"] = "uniform"
    file = directories.runs / "table-2.toml"
    file.write_text(tomli_w.dumps(recipe))
    return [directories.data / "cifar10", "--recipe", file, "--val-fraction", 0.05]


def build_table_5_arguments(recipe: str, directories: Directories) -> list[object]:
    """Trains on links to a sample of GTSRB's training images and to all its test images."""
    full_dataset = (directories.data / "gtsrb").resolve()
    sample = directories.runs / "signs"
    sampled_files = random.Random(0).sample(
        sorted(full_dataset.glob("train/*/*")), SIGN_SAMPLE_SIZE
    )
    for file in [*sampled_files, *full_dataset.glob("test/*/*")]:
        link = sample / file.relative_to(full_dataset)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(file)
    return [sample, "--recipe", recipe, "--mirror", "off", "--val-fraction", 0]


ALL_IMAGES = ("--val-fraction", 0)
EXPERIMENTS = {
    "fast": create_cifar_experiment("fast", *ALL_IMAGES, seed_count=3),
    "accurate": create_cifar_experiment("accurate", *ALL_IMAGES),
    "sequential": create_cifar_experiment("sequential", *ALL_IMAGES),
    **{f"flcnn-{depth}": create_cifar_experiment(f"flcnn-{depth}") for depth in (9, 15, 21)},
    **{
        f"flcnn-{depth} end to end": create_cifar_experiment(f"flcnn-{depth}", "--end-to-end")
        for depth in (9, 15, 21)
    },
    "paper-9": create_cifar_experiment("paper-9", *ALL_IMAGES),
    "paper-9 end to end": create_cifar_experiment("paper-9", *ALL_IMAGES, "--end-to-end"),
    **{
        f"paper-{depth}{name}": create_cifar_experiment(
            f"paper-{depth}", *ALL_IMAGES, "--epochs", 5, *options
        )
        for depth in (15, 21)
        for name, options in (("", []), (" end to end", ["--end-to-end"]))
    },
    "GTSRB": Experiment(partial(build_table_2_arguments, "gtsrb", (0.3, 0.5, 1))),
    "Imagenette": Experiment(partial(build_table_2_arguments, "imagenette", (2, 3, 3))),
    "CIFAR-10": Experiment(partial(build_table_2_arguments, None, (1, 2.5, 5))),
    "Random": Experiment(partial(build_table_2_arguments, None, (0, 0, 1))),
    **{
        recipe: Experiment(partial(build_table_5_arguments, recipe))
        for recipe in ("paper-signs-cnn", "paper-signs-elm", "least-squares")
    },
}
