"""Sensor data and the formats that Pillow writes keep their information, in every interface."""

import flcnn
import numpy as np
import onnxruntime
import pytest
from PIL import Image

IDENTITY_RECIPE = """
standardize = false
solver = { type = "gradient", epochs = 0 }
[[units]]
layers = [{ type = "max-pool", size = 1 }]
"""
IMAGE_COUNT = 90
LABELS = np.arange(IMAGE_COUNT) % 2


def generate_stripes():
    """Returns noisy 16×16 stripes from 0 to 255, whose direction is the label."""
    rng = np.random.default_rng(0)
    coordinates = np.mgrid[:16, :16][LABELS]
    stripes = np.sin(1.5 * coordinates + rng.uniform(0, 7, (IMAGE_COUNT, 1, 1)))
    return (128 + 70 * stripes + rng.normal(0, 15, stripes.shape)).clip(0, 255).astype(np.uint8)


def add_noise_bands(images, band_count):
    noise = np.random.default_rng(1).integers(0, 256, (*images.shape, band_count), np.uint8)
    return np.concatenate([noise, images[..., None]], 3)


def mark_missing(images, marker):
    values = images.astype(np.float32)[..., None] / 255
    values[::7, 0, :3] = marker
    return values


def add_strong_structure(images):
    """The stripes have an amplitude of a quarter of one 8-bit level."""
    slopes = np.random.default_rng(2).uniform(-1500, 1500, (2, IMAGE_COUNT, 1, 1))
    ramps = (slopes * (np.mgrid[:16, :16][:, None] - 8)).sum(0)
    return (30_000 + ramps + 0.5 * images).astype(np.uint16)[..., None]


ENCODINGS = {
    "zero fourth band": lambda images: np.stack([images] * 3 + [0 * images], 3),
    "signal in the fourth band": lambda images: add_noise_bands(images, 3),
    "seven bands first": lambda images: np.moveaxis(add_noise_bands(images, 6), 3, 1).copy(),
    "narrow range": lambda images: images[..., None].astype(np.uint16) // 2 + 29_000,
    "signed": lambda images: images[..., None].astype(np.int16) * 4 - 1000,
    "no-data value": lambda images: mark_missing(images, -9999),
    "NaN": lambda images: mark_missing(images, np.nan),
    "weak signal": add_strong_structure,
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_sensor_data_is_learned_in_python_and_by_the_command(name, run_command):
    images = ENCODINGS[name](generate_stripes())
    classifier = flcnn.Classifier("least-squares", widths=[16, 32], img_size=16, val_fraction=0)
    assert classifier.fit(images[:60], LABELS[:60]).score(images[60:], LABELS[60:]) > 0.95

    np.savez(
        "a.npz", x_train=images[:60], y_train=LABELS[:60], x_test=images[60:], y_test=LABELS[60:]
    )
    options = ["--recipe", "least-squares", "--widths", "16,32", "--img-size", 16]
    assert run_command("train", "a.npz", *options, "-o", "run")[0]["test_accuracy"] > 0.95
    assert run_command("eval", "run", "a.npz")[0]["accuracy"] > 0.95


@pytest.mark.parametrize("name", ["narrow range", "signed", "no-data value", "weak signal"])
def test_export_scales_the_bands(name):
    images = ENCODINGS[name](generate_stripes())
    if name == "no-data value":
        images[1, 5, 5] = np.nan
    classifier = flcnn.Classifier("flcnn-9", epochs=1, widths=[8, 8, 8], precision="f32")
    classifier.fit(images, LABELS).export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (actual,) = session.run(None, {"image": np.moveaxis(images, 3, 1).astype(np.float32)})
    # A value at a rounding boundary may get the neighbouring level.
    assert np.median(np.abs(actual - classifier.predict_proba(images))) < 1e-5
    np.testing.assert_allclose(actual, classifier.predict_proba(images), atol=5e-3)


@pytest.mark.parametrize(
    ("file_name", "mode", "options", "tolerance"),
    [
        ("a.tif", "RGB", {"big_tiff": True}, 0),
        ("a.tif", "RGB", {"compression": "zstd"}, 0),
        ("a.tif", "RGB", {"compression": "jpeg"}, 2),
        ("a.tif", "YCbCr", {}, 2),
        ("a.tif", "YCbCr", {"compression": "jpeg"}, 3),
        ("a.tif", "LA", {}, 0),
        ("a.tif", "P", {"big_tiff": True}, 0),
        ("a.jp2", "RGB", {}, 0),
        ("a.j2k", "L", {}, 0),
        ("a.jp2", "RGBA", {}, 0),
        ("a.avif", "RGB", {}, 6),
        ("a.avif", "RGBA", {"subsampling": "4:4:4"}, 2),
    ],
)
def test_file_is_decoded_as_by_pillow(file_name, mode, options, tolerance, tmp_path):
    rows, columns = np.mgrid[:24, :40]
    pixels = np.dstack([5 * rows + 20, 4 * columns + 30, 220 - 3 * rows - 2 * columns])
    image = Image.fromarray(pixels.astype(np.uint8))
    image.convert(mode).save(file_name, **options)
    (tmp_path / "identity.toml").write_text(IDENTITY_RECIPE)
    classifier = flcnn.Classifier("identity.toml", val_fraction=0, precision="f32")
    actual = 255 * classifier.fit([image, image], [0, 1]).transform([file_name])
    expected = np.asarray(Image.open(file_name).convert("RGB"))
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=tolerance + 0.01)


def test_label_options_are_parameters(class_directories, tmp_path):
    files = sorted(class_directories.glob("*/*"))
    rows = [f"{file.name},{file.parent.name},{index % 2}\n" for index, file in enumerate(files)]
    (tmp_path / "table.csv").write_text("file,digit,parity\n" + "".join(rows), encoding="utf-8")
    classifier = flcnn.Classifier("least-squares", widths=[8, 16], labels="table.csv")
    classifier.set_params(label_column="parity", exclude=["two"]).fit(class_directories)
    assert list(classifier.classes_) == ["0", "1"]
    with pytest.raises(ValueError, match="apply only if X is the path"):
        classifier.fit(files, [file.parent.name for file in files])

    for variant in ["color", "gray"]:
        (tmp_path / "variants").mkdir(exist_ok=True)
        (tmp_path / "variants" / variant).symlink_to(class_directories)
    with pytest.raises(OSError, match=r'exclude=\["gray"\]'):
        flcnn.Classifier().fit("variants")
