"""Images and labels in the formats that users pass."""

import enum
from pathlib import Path

import flcnn
import numpy as np
import pytest
from PIL import Image

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}
Digit = enum.Enum("Digit", "a b c d e f g h i j")

IMAGE_CONVERSIONS = {
    "0 to 1": lambda x: x / np.float32(255),
    "float 0 to 255": lambda x: x.astype(float),
    "half": lambda x: x.astype(np.float16),
    "int64": lambda x: x.astype(np.int64),
    "16 bits": lambda x: x.astype(np.uint16) * 257,
    "big-endian": lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    "column-major": np.asfortranarray,
    "backwards": lambda x: x[:, ::-1].copy()[:, ::-1],
    "one channel": lambda x: x[..., None],
    "channels first": lambda x: x[:, None].repeat(3, 1),
    "opaque": lambda x: np.stack([x, x, x, np.full_like(x, 255)], -1),
    "lists": lambda x: x.tolist(),
    "PIL": lambda x: [Image.fromarray(image) for image in x],
    "palette": lambda x: [Image.fromarray(image).convert("P") for image in x],
}


@pytest.fixture(scope="module")
def fitted_model(digits):
    return flcnn.Classifier(**SMALL_PARAMETERS, device="cpu").fit(*digits)


@pytest.mark.parametrize("convert", IMAGE_CONVERSIONS.values(), ids=IMAGE_CONVERSIONS)
def test_image_representation_does_not_change_the_model(convert, digits, fitted_model):
    images, labels = digits
    expected = fitted_model.predict_proba(images)
    assert np.array_equal(fitted_model.predict_proba(convert(images)), expected)
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit(convert(images), labels)
    assert np.array_equal(model.predict_proba(convert(images)), expected)


@pytest.mark.parametrize(
    "scale, shift", [(1 / 60, -2), (1 / 40, 0), (4000.5, 0), (16, 0), (0.05, 290)]
)
def test_non_standard_value_range_is_stored_in_the_model(scale, shift, digits):
    images = digits[0].astype(int) * scale + shift
    labels = digits[1]
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit(images[:150], labels[:150])
    model.save("m.safetensors")
    model = flcnn.load("m.safetensors")
    assert model.score(images[150:], labels[150:]) > 0.8
    dark_image = images[:1].clip(max=15 * scale + shift)
    assert np.array_equal(
        model.predict_proba(dark_image)[0], model.predict_proba([*dark_image, *images])[0]
    )
    with pytest.raises(ValueError, match="but those of the training images from"):
        model.predict(images * 255)


@pytest.mark.parametrize("label", [int, float, lambda y: y > 4, lambda y: f"é{y}", str])
def test_label_type_survives_save_and_load(label, digits):
    images = digits[0]
    labels = [label(y) for y in digits[1].tolist()]
    flcnn.Classifier(**SMALL_PARAMETERS).fit(images, labels).save("m.safetensors")
    predictions = flcnn.load("m.safetensors").predict(images).tolist()
    assert type(predictions[0]) is type(labels[0])
    assert np.mean([a == b for a, b in zip(predictions, labels, strict=True)]) > 0.9


@pytest.mark.parametrize("white, outlier", [(1.0, 1.1), (1.0, -0.1), (255.0, 270.0), (255, 256)])
def test_outlier_does_not_affect_other_images(white, outlier, digits, fitted_model):
    images = digits[0] / 255 if white == 1 else digits[0].astype(type(white))
    images[0, 0, 0] = outlier
    assert np.array_equal(
        fitted_model.predict_proba(images)[1:], fitted_model.predict_proba(digits[0])[1:]
    )


def test_bytes_are_refused_by_a_model_of_standardised_values(digits):
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit(digits[0] / 60 - 2, digits[1])
    for images in (digits[0], Image.fromarray(digits[0][0])):
        with pytest.raises(ValueError, match="training images range from -2 to 2"):
            model.predict(images)


@pytest.mark.parametrize("missing", [None, float("nan")])
@pytest.mark.parametrize("label", ["cat", 1])
def test_missing_label_is_an_error(label, missing, digits):
    with pytest.raises(ValueError, match="None or NaN"):
        flcnn.Classifier(**SMALL_PARAMETERS).fit(digits[0][:2], [label, missing])


@pytest.mark.parametrize("size", [(1, 1000), (24, 2400), (700, 5), (1, 2)])
def test_default_accepts_images_of_any_shape(size):
    images = np.random.default_rng(0).random((12, *size)) / 2
    images[::2] += 0.5
    assert len(flcnn.Classifier().fit(list(images), [0, 1] * 6).predict(list(images))) == 12


def test_paths_can_be_grouped_and_an_ambiguous_shape_is_an_error(class_directories):
    paths = sorted(class_directories.glob("*/*"))
    labels = [path.parent.name for path in paths]
    model = flcnn.Classifier(**SMALL_PARAMETERS, group_by=r"(\d)\.png").fit(paths, labels)
    assert not any("grouping pattern" in note for note in model.notes_)
    with pytest.raises(ValueError, match="one image or a batch of greyscale images"):
        model.predict(np.zeros((3, 8, 8)))


def test_labels_need_not_be_orderable(digits):
    labels = [Digit(y + 1) for y in digits[1].tolist()]
    assert (
        flcnn.Classifier(**SMALL_PARAMETERS).fit(digits[0], labels).score(digits[0], labels) > 0.9
    )


def test_directory_gives_the_same_model_as_the_command(class_directories, run_command):
    model = flcnn.Classifier(seed=3, img_size=8).fit(class_directories)
    model.save("m.safetensors")
    run_command("train", class_directories, "--seed", 3, "--img-size", 8, "-o", "run")
    assert Path("m.safetensors").read_bytes() == Path("run/model.safetensors").read_bytes()

    paths = sorted(class_directories.glob("*/*"))
    labels = [path.parent.name for path in paths]
    assert model.score(paths, labels) > 0.9
    opened = [Image.open(path) for path in paths]
    assert np.array_equal(model.predict_proba(opened), model.predict_proba(paths))
    assert (
        flcnn.Classifier(**SMALL_PARAMETERS).fit(np.array(paths, str), labels).score(opened, labels)
        > 0.9
    )


def test_exif_orientation_is_applied(class_directories, fitted_model):
    image = Image.open(next(class_directories.glob("two/*")))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save("rotated.png", exif=exif)
    by_path, by_pil = fitted_model.predict_proba(["rotated.png", Image.open("rotated.png")])
    assert np.allclose(by_path, by_pil, atol=0.02)
    assert not np.allclose(by_path, fitted_model.predict_proba(image)[0], atol=0.02)


@pytest.mark.parametrize(
    "images, expected_message",
    [
        (np.zeros((5, 64)), "Reshape your data"),
        (np.zeros((8, 8, 3)), "one image or a batch of greyscale images"),
        (np.zeros((8, 8, 1)), "one image or a batch of greyscale images"),
        (np.full((5, 8, 8), 4000), "from 0 to 1 or from 0 to 255"),
        (np.linspace(-2, 2, 320).reshape(5, 8, 8), "from 0 to 1 or from 0 to 255"),
        (np.zeros((5, 3, 8, 3)), "could be first or last"),
        (np.zeros((5, 8, 8, 7)), "has 7 bands, but the training images have 1"),
        (np.zeros((0, 8, 8)), "no images"),
        ([], "no images"),
        (np.full((5, 8, 8), np.nan), "NaN"),
        (np.full((5, 8, 8), -3.0), "from 0 to 1 or from 0 to 255"),
        (["nowhere.png"], "nowhere.png"),
        (".", "is a directory"),
    ],
)
def test_invalid_images_raise_a_descriptive_error(images, expected_message, fitted_model):
    with pytest.raises((ValueError, OSError), match=expected_message):
        fitted_model.predict(images)


def test_invalid_parameter_is_named(digits):
    with pytest.raises(ValueError, match="'sometimes' for mirror"):
        flcnn.Classifier(mirror="sometimes").fit(*digits)
    with pytest.raises(MemoryError, match="needs"):
        flcnn.Classifier(memory=1_000_000, time=60).fit(*digits)
