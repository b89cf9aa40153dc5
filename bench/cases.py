"""The networks and shapes that are timed."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flcnn_cli


@dataclass(frozen=True)
class Case:
    recipe: str
    widths: tuple[int, ...]
    shape: tuple[int, int, int]
    batch_size: int
    step_count: int
    """Steps per timed epoch of flcnn, which takes about half a second on two cores."""
    class_count: int = 10
    is_excluded_from_tuning: bool = False

    def __str__(self) -> str:
        widths = "/".join(map(str, self.widths))
        shape = "x".join(map(str, self.shape))
        return f"{self.recipe.replace('paper', 'FLCNN')} {widths} {shape}"

    def write_data(self, directory: Path) -> None:
        flcnn_cli.write_random_images(
            directory / "data", self.batch_size * self.step_count, self.shape, self.class_count
        )

    def train(self, directory: Path, run_name: str, epochs: int, *options: object) -> Any:
        """Trains with Adam on the data in `directory`, replacing any run named `run_name`."""
        recipe_path = flcnn_cli.RECIPES / f"{self.recipe}.toml"
        shutil.rmtree(directory / run_name, ignore_errors=True)
        return flcnn_cli.run_json(
            *(
                "train",
                directory / "data",
                "--recipe",
                recipe_path if recipe_path.exists() else self.recipe,
            ),
            *("--widths", ",".join(map(str, self.widths)), "--optimizer", "adam"),
            *("--img-size", f"{self.shape[0]}x{self.shape[1]}", "--batch-size", self.batch_size),
            *("--val-fraction", 0, "--epochs", epochs, "--output", directory / run_name, *options),
        )


FLCNN_9 = Case("paper-9", (32, 64, 128), (32, 32, 3), batch_size=128, step_count=8)
LARGE = Case("paper-21", (32, 64, 128), (64, 64, 3), batch_size=256, step_count=4)
CASES = [
    FLCNN_9,
    Case("paper-15", (32, 64, 128), (32, 32, 3), batch_size=64, step_count=8),
    Case("paper-21", (32, 64, 128), (32, 32, 3), batch_size=32, step_count=10),
    Case("paper-9", (16, 32, 64), (28, 28, 1), batch_size=256, step_count=12),
    Case("paper-9", (64, 128, 256), (32, 32, 3), batch_size=128, step_count=2),
    Case("paper-9", (24, 40, 72), (64, 64, 3), batch_size=64, step_count=6),
    Case("paper-9", (32, 64, 128), (91, 91, 3), batch_size=32, step_count=3),
    Case("paper-9", (16, 32, 64), (128, 128, 3), batch_size=32, step_count=4),
    Case("table-3", (96, 256, 384), (91, 91, 3), batch_size=32, step_count=1, class_count=29),
    Case(
        "paper-15",
        (20, 50, 100),
        (45, 67, 3),
        batch_size=48,
        step_count=4,
        is_excluded_from_tuning=True,
    ),
    Case("paper-21", (48, 96, 192), (28, 28, 3), batch_size=96, step_count=2),
    Case(
        "paper-9",
        (100, 100, 100),
        (32, 32, 3),
        batch_size=200,
        step_count=1,
        is_excluded_from_tuning=True,
    ),
    Case(
        "paper-15",
        (56, 112, 224),
        (36, 36, 3),
        batch_size=80,
        step_count=2,
        is_excluded_from_tuning=True,
    ),
]
BLOCKS = [
    Case("residual", (32, 64, 128), (32, 32, 3), batch_size=64, step_count=6),
    Case("resnext", (64, 128, 256), (32, 32, 3), batch_size=64, step_count=6),
    Case("inception", (64, 128, 256), (32, 32, 3), batch_size=64, step_count=6),
    Case(
        "residual",
        (24, 48, 80),
        (40, 56, 3),
        batch_size=48,
        step_count=5,
        is_excluded_from_tuning=True,
    ),
    Case(
        "resnext",
        (96, 160, 320),
        (28, 28, 1),
        batch_size=96,
        step_count=3,
        is_excluded_from_tuning=True,
    ),
    Case(
        "inception",
        (40, 96, 160),
        (48, 48, 3),
        batch_size=40,
        step_count=6,
        is_excluded_from_tuning=True,
    ),
]
