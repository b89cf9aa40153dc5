"""`classes_` is always sorted as by `numpy.unique`, and matches the probability columns."""

import pickle
from pathlib import Path

import flcnn
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import get_scorer

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}
# In the library's natural order. The permutation to code point order is not its own inverse.
CLASS_NAMES = np.array(["2", "10", "a", "b", "C"])


def write_class_directories(root, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"{root}/{label}/{index}.png")


def assert_sorted_with_matching_columns(model, images, labels):
    model.save("m.safetensors")
    for restored in (model, flcnn.load("m.safetensors"), pickle.loads(pickle.dumps(model))):
        assert restored.classes_.tolist() == np.unique(labels).tolist()
        assert get_scorer("roc_auc_ovr")(restored, images, labels) > 0.99
        assert restored.score(images, labels) > 0.9


def test_fit_on_a_directory_sorts_classes(digits, run_command):
    images, digit_labels = (array[digits[1] < 5] for array in digits)
    labels = CLASS_NAMES[digit_labels]
    write_class_directories("data", images, labels)
    model = flcnn.Classifier(**SMALL_PARAMETERS).fit("data")
    assert_sorted_with_matching_columns(model, images, labels)
    assert run_command("show", "m.safetensors")[0]["classes"] == CLASS_NAMES.tolist()


@pytest.mark.parametrize("label_type", [int, float, str])
def test_partial_fit_sorts_new_classes(label_type, digits):
    images = digits[0]
    labels = (3 * digits[1]).astype(label_type)
    is_first = digits[1] > 2
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[is_first], labels[is_first])
    model.partial_fit(images[~is_first], labels[~is_first])
    assert_sorted_with_matching_columns(model, images, labels)


def test_partial_fit_on_a_directory_keeps_integer_labels(digits):
    images, labels = digits
    is_first = labels > 2
    write_class_directories("data", images[~is_first], labels[~is_first])
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[is_first], labels[is_first])
    assert_sorted_with_matching_columns(model.partial_fit("data"), images, labels)


def test_partial_fit_matches_equal_labels_of_another_type(digits):
    images, labels = digits
    is_first = (labels > 2) & (np.arange(len(labels)) < 150)
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[is_first], labels[is_first])
    model.partial_fit(images[~is_first], labels[~is_first].astype(float))
    assert_sorted_with_matching_columns(model, images, labels)


def test_pickle_with_classes_in_model_order_is_sorted(digits):
    images, labels = digits
    is_first = labels > 2
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[is_first], labels[is_first])
    model.partial_fit(images[~is_first], labels[~is_first])
    del model._class_indices
    model.classes_ = np.array([3, 4, 5, 6, 7, 8, 9, 0, 1, 2])
    assert_sorted_with_matching_columns(pickle.loads(pickle.dumps(model)), images, labels)


def test_integer_labels_of_an_npz_file_stay_integers(digits, run_command):
    images = digits[0]
    labels = 3 * digits[1]
    np.savez("data.npz", images=images, labels=labels)
    run_command("train", "data.npz", "--recipe", "least-squares", "--widths", "32,32", "-o", "run")
    for model in (flcnn.load("run"), flcnn.Classifier(**SMALL_PARAMETERS).fit("data.npz")):
        assert np.mean(model.predict(images) == labels) > 0.9
        assert_sorted_with_matching_columns(model, images, labels)
