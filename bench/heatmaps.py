"""Measures how often a heatmap peaks on the patch that decides the class of an image.

Each photo gets one of four colors or patterns at a random position. The model is trained on three
quarters of the photos, and explains the rest. The script needs the installed Python package.
"""

import argparse
import time
from pathlib import Path

import flcnn
import numpy as np
from numpy.typing import NDArray
from PIL import Image

CLASS_COUNT = 4
IMAGE_COUNT = 400
COLORS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (0, 255, 255)]


def create_patch(label: int, side: int, is_patterned: bool) -> NDArray[np.uint8]:
    """Returns a color, or else horizontal stripes, vertical stripes, a checkerboard or a ring."""
    if not is_patterned:
        return np.full((side, side, 3), COLORS[label], np.uint8)
    rows, columns = np.indices((side, side)) * 6 // side
    ring = np.maximum(abs(rows - 2.5), abs(columns - 2.5)) == 1.5
    mask = [rows % 2, columns % 2, (rows + columns) % 2, ring][label]
    return np.where(mask[..., None], (240, 240, 40), (20, 20, 160)).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a directory tree of JPEG files")
    parser.add_argument("--side", type=int, default=160, help="the side of an image")
    parser.add_argument("--patch-side", type=int, default=24)
    parser.add_argument("--patterns", action="store_true", help="use patterns instead of colors")
    parser.add_argument("--recipe", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    side, patch_side = options.side, options.patch_side
    rng = np.random.default_rng(options.seed)
    files = sorted(options.photos.rglob("*.jpg"))
    files = [files[index] for index in rng.choice(len(files), IMAGE_COUNT, replace=False)]
    images = np.stack([Image.open(file).convert("RGB").resize((side, side)) for file in files])
    labels = rng.integers(CLASS_COUNT, size=IMAGE_COUNT)
    corners = rng.integers(side - patch_side + 1, size=(IMAGE_COUNT, 2))
    for image, label, (top, left) in zip(images, labels, corners, strict=True):
        patch = create_patch(label, patch_side, options.patterns)
        image[top : top + patch_side, left : left + patch_side] = patch

    train_count = 3 * IMAGE_COUNT // 4
    model = flcnn.Classifier(options.recipe, mirror=False, val_fraction=0)
    model.fit(images[:train_count], labels[:train_count])
    start_time = time.perf_counter()
    heatmaps = model.compute_heatmaps(images[train_count:])
    seconds = (time.perf_counter() - start_time) / len(heatmaps)
    size = np.array(heatmaps.shape[1:])
    peak_indices = np.unravel_index(heatmaps.reshape(len(heatmaps), -1).argmax(1), tuple(size))
    offsets = (np.stack(peak_indices, 1) + 0.5) * side / size - corners[train_count:]
    print(*(note for note in model.notes_ if note.startswith("chose")), sep="\n")
    is_on_patch = ((offsets >= 0) & (offsets <= patch_side)).all(1)
    is_correct = model.predict(images[train_count:]) == labels[train_count:]
    print(
        f"accuracy {is_correct.mean():.0%}; peak on the patch {is_on_patch.mean():.0%},",
        f"and {is_on_patch[is_correct].mean():.0%} of the correct predictions;",
        f"{1000 * seconds:.0f} ms per heatmap",
    )


if __name__ == "__main__":
    main()
