"""Converts between labels of any type and the class names of a model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flcnn._estimator import get_sklearn_exception

LABEL_TYPES = {"i": "int", "u": "int", "f": "float", "b": "bool"}
BOOLEANS = {"False": False, "True": True}
PARSERS: dict[str | None, Any] = {
    None: str,
    # An update with float labels adds names such as "2.0".
    "int": lambda name: int(name.removesuffix(".0")),
    "float": float,
    "bool": BOOLEANS.__getitem__,
}


def validate_labels(y: Any, image_count: int) -> NDArray[Any]:
    """Returns `y` as a 1-D array of `image_count` labels."""
    if y is None:
        raise ValueError("Classifier requires y to be passed, but the target y is None")
    labels = np.asarray(y)
    if labels.ndim == 2 and labels.shape[1] == 1:
        message = "A column-vector y was passed when a 1d array was expected"
        warnings.warn(message, get_sklearn_exception("DataConversionWarning", UserWarning), 3)
        labels = labels[:, 0]
    if labels.shape != (image_count,):
        hint = "; for one-hot rows, pass y.argmax(1)" if labels.ndim == 2 else ""
        raise ValueError(f"expected y of shape ({image_count},), found {labels.shape}{hint}")
    if any(map(_is_missing, np.asarray(y, object).flat)):
        raise ValueError("some labels are None or NaN")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("Unknown label type: continuous. Labels must name classes")
    return labels


def _is_missing(label: Any) -> bool:
    equals_itself = label == label
    # Comparing `pandas.NA` returns `NA`, not a boolean.
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def sort_unique(labels: NDArray[Any]) -> NDArray[Any]:
    """Returns the sorted unique `labels`. Labels that cannot be compared are sorted by `str`."""
    try:
        return np.unique(labels)
    except TypeError:
        return np.fromiter(sorted(set(labels), key=str), object)


def encode_labels(labels: NDArray[Any], classes: NDArray[Any]) -> list[int]:
    """Returns the index in `classes` of each of `labels`."""
    indices = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return [indices[label] for label in labels.tolist()]
    except KeyError as error:
        raise ValueError(f"the label {error} is not among the classes") from None


def name_classes(classes: NDArray[Any], known_labels: Mapping[str, Any]) -> list[str]:
    """Returns the name of each of `classes` in a model whose `known_labels` map names to labels.

    A label that equals a known one, as 1.0 equals 1, gets the known name.
    """
    known_names = {label: name for name, label in known_labels.items()}
    return [known_names.get(label, str(label)) for label in classes.tolist()]


def detect_label_type(classes: NDArray[Any]) -> str | None:
    """Returns the `label_type` with which `parse_labels` restores `classes`, or None for text."""
    return LABEL_TYPES.get(np.asarray(classes.tolist()).dtype.kind)


def parse_labels(names: Sequence[str], label_type: str | None) -> NDArray[Any]:
    """Parses `names` as `label_type`. On a failure or a duplicate, returns all names as text."""
    try:
        labels = [PARSERS[label_type](name) for name in names]
    except (KeyError, ValueError):
        return np.array(names)
    return np.array(labels if len(set(labels)) == len(names) else names)
