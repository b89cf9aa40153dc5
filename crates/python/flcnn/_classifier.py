"""The scikit-learn estimator. It converts inputs and parameters for the native module."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from flcnn import _labels, _native
from flcnn._estimator import Estimator, get_sklearn_exception
from flcnn._images import Images, ValueRange, is_path
from flcnn._progress import ProgressListener, StageReport

Path = str | os.PathLike[str]
OutputKind = Literal["probabilities", "features", "embedding", "novelty", "heatmap"]


class Classifier(Estimator):
    """A convolutional image classifier that trains unit by unit, as a scikit-learn estimator.

    The parameters are the options of `flcnn train`, and None selects the recipe's value.
    `from_model` is `--from`. `time` is seconds or a string such as "5m", and `memory` is bytes or a
    string such as "2G". `verbose` shows progress, by default in terminals and notebooks. `callback`
    is called with the metrics of each finished stage; if it raises an exception, training stops.

    Images are an N×H×W or N×H×W×C array, or a sequence of paths, PIL images and arrays.

    After fitting, `classes_` has the sorted labels, one for each probability column, `stages_` the
    metrics of each stage, `notes_` the choices with reasons, and `recipe_` the recipe as TOML.
    After cross-validation, the last of `stages_` has the out-of-fold score as `val_accuracy`.
    `label_issues_` lists the images whose labels are probably wrong, the most suspect first.
    """

    classes_: NDArray[Any]
    stages_: list[StageReport]
    notes_: list[str]
    recipe_: str | None
    label_issues_: list[dict[str, Any]]
    _model: _native.Model
    _class_indices: NDArray[np.intp]
    """For each of `classes_`, its index in `_model.classes`."""

    def __init__(
        self,
        recipe: Path = "auto",
        *,
        epochs: float | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        optimizer: Literal["adam", "adamw", "sgd", "muon"] | None = None,
        widths: Sequence[int] | None = None,
        img_size: int | tuple[int, int] | None = None,
        mirror: bool | Literal["auto", "on", "off"] | None = None,
        val_fraction: float | None = None,
        folds: int | None = None,
        group_by: str | None = None,
        labels: Path | Sequence[Path] | None = None,
        label_column: str | int | None = None,
        group_column: str | int | None = None,
        label_regex: str | None = None,
        exclude: str | Sequence[str] | None = None,
        corrections: Path | None = None,
        from_model: Path | None = None,
        end_to_end: bool = False,
        grow: bool = False,
        fine_tune: int | None = None,
        keep_sums: bool = False,
        time: float | str | None = None,
        memory: int | str | None = None,
        seed: int = 0,
        threads: int | None = None,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        precision: Literal["auto", "f32"] = "auto",
        verbose: bool | None = None,
        callback: Callable[[StageReport], object] | None = None,
    ) -> None:
        self.recipe = recipe
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.optimizer = optimizer
        self.widths = widths
        self.img_size = img_size
        self.mirror = mirror
        self.val_fraction = val_fraction
        self.folds = folds
        self.group_by = group_by
        self.labels = labels
        self.label_column = label_column
        self.group_column = group_column
        self.label_regex = label_regex
        self.exclude = exclude
        self.corrections = corrections
        self.from_model = from_model
        self.end_to_end = end_to_end
        self.grow = grow
        self.fine_tune = fine_tune
        self.keep_sums = keep_sums
        self.time = time
        self.memory = memory
        self.seed = seed
        self.threads = threads
        self.device = device
        self.precision = precision
        self.verbose = verbose
        self.callback = callback

    def fit(self, X: Any, y: Any = None) -> Self:
        """Trains on images `X` with labels `y`, or on the path of any DATA of `flcnn train`."""
        return self._train_model(X, y, None, {})

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None) -> Self:
        """Adds images to a least-squares head. New classes are merged into `classes_`.

        The first call also fits the units, with `keep_sums`, and by default holds no images out.
        A new class whose name resembles a known one is rejected, unless `classes` lists it.
        """
        if not self.__sklearn_is_fitted__():
            return self._train_model(
                X, y, classes, {"keep_sums": True, "val_fraction": self.val_fraction or 0}
            )
        data, batch_classes = self._convert_data(X, y, None)
        labels = self._get_labels_by_name()
        confirmed = [] if classes is None else _labels.name_classes(np.asarray(classes), labels)
        with ProgressListener(self.verbose, None) as listener:
            model = self._model.update(data, confirmed, self._collect_parameters(), listener)
        if batch_classes is None:
            new_names = [name for name in model.classes if name not in labels]
            new_labels = _labels.parse_labels(new_names, model.label_type)
        else:
            new_names = _labels.name_classes(batch_classes, labels)
            new_labels = batch_classes
        labels = dict(zip(new_names, new_labels, strict=True)) | labels
        self._set_model(model, np.array([labels[name] for name in model.classes]))
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Returns the most probable label of each image in `X`."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Returns probabilities: one row per image in `X`, one column per element of `classes_`."""
        outputs = self._compute_outputs(X, "probabilities")
        probabilities = outputs.take(self._class_indices, axis=1).astype(np.float64)
        return probabilities / probabilities.sum(1, keepdims=True)

    def transform(self, X: Any) -> Any:
        """Computes the last unit's output for each image, flattened in H×W×C order.

        Returns a float32 array, or the data frame that `set_output` selects.
        """
        return self._wrap_output(self._compute_outputs(X, "features"), X)

    def embed(self, X: Any) -> NDArray[np.float32]:
        """Returns the pooled vector that the head reads, one row per image in `X`."""
        return self._compute_outputs(X, "embedding")

    def predict_novelty(self, X: Any) -> NDArray[np.float32]:
        """Returns how unlike the training images each image in `X` is. Above 1, it is unknown."""
        if not self._get_fitted_model().has_novelty_detector:
            raise ValueError("the model has no novelty detector; fit it on 8 images or more")
        return self._compute_outputs(X, "novelty")[:, 0]

    def predict_unknown(self, X: Any) -> NDArray[np.bool_]:
        """Returns whether each image in `X` is unlike the training images."""
        return self.predict_novelty(X) > 1

    def compute_heatmaps(self, X: Any) -> NDArray[np.float32]:
        """Returns the evidence for the predicted class of each image in `X`, from 0 to 1.

        The result is N×H×W, at the network's input size, and covers each whole image.
        """
        return self._compute_outputs(X, "heatmap").reshape(-1, *self._model.input_size)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Returns the column names of `transform`: `classifier0`, `classifier1` and so on."""
        prefix = type(self).__name__.lower()
        indices = range(self._get_fitted_model().feature_count)
        return np.array([f"{prefix}{index}" for index in indices], object)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Trains on images `X` with labels `y`, and returns `transform(X)`."""
        if is_path(X):
            raise ValueError("fit_transform requires images and labels; only fit accepts a path")
        return self.fit(X, y).transform(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Returns the accuracy on images `X` with labels `y`."""
        predictions = self.predict(X)
        labels = _labels.validate_labels(y, len(predictions))
        # Classes that were read from a directory are strings, even if they are numeric.
        expected = labels.astype(str) if predictions.dtype.kind == "U" else labels
        return float(np.average(predictions == expected, weights=sample_weight))

    def save(self, path: Path) -> None:
        """Writes a model file for `flcnn.load` and the command. Overwrites only a model file."""
        self._get_fitted_model().save(path)

    def export(self, path: Path, *, novelty: bool = False) -> None:
        """Writes an ONNX file, as `flcnn export` does. Overwrites only an ONNX file.

        With `novelty`, the graph has the novelty score as its second output.
        """
        self._get_fitted_model().export(path, novelty)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of an earlier release lacks the newer parameters.
        self.__dict__.update(Classifier._get_defaults() | state)
        # Without `_class_indices`, a pickle has `classes_` in the order of `_model.classes`.
        if "_model" in state and "_class_indices" not in state:
            self._set_model(self._model, self.classes_)

    def _set_model(self, model: _native.Model, labels: NDArray[Any]) -> None:
        """Stores `model`, and sorts `labels`, one per class of `model`, into `classes_`."""
        self._model = model
        self.classes_ = _labels.sort_unique(labels)
        self._class_indices = np.argsort(_labels.encode_labels(labels, self.classes_))

    def _get_labels_by_name(self) -> dict[str, Any]:
        names = self._model.classes
        return dict(
            zip((names[index] for index in self._class_indices), self.classes_, strict=True)
        )

    def _get_fitted_model(self) -> _native.Model:
        if not self.__sklearn_is_fitted__():
            error_type = get_sklearn_exception("NotFittedError", ValueError)
            raise error_type("not fitted yet; call fit first")
        return self._model

    def _train_model(self, X: Any, y: Any, classes: Any, overrides: dict[str, Any]) -> Self:
        data, classes = self._convert_data(X, y, classes, is_new_model=True)
        label_type = None if classes is None else _labels.detect_label_type(classes)
        parameters = self._collect_parameters() | overrides
        for name in ("widths", "img_size"):
            if parameters[name] is not None and not isinstance(parameters[name], str):
                parameters[name] = np.ravel(parameters[name]).tolist()
        with ProgressListener(self.verbose, self.callback) as listener:
            model = _native.train(data, parameters, label_type, listener)
        if classes is None:
            classes = _labels.parse_labels(model.classes, model.label_type)
        self._set_model(model, classes)
        self.stages_ = listener.stages
        self.notes_ = listener.notes
        self.recipe_ = listener.recipe
        self.label_issues_ = listener.label_issues
        return self

    def _collect_parameters(self) -> dict[str, Any]:
        """Returns the parameters of `Classifier`, even if a subclass has another signature."""
        return {name: getattr(self, name) for name in PARAMETER_NAMES}

    def _convert_data(
        self, X: Any, y: Any, classes: Any, is_new_model: bool = False
    ) -> tuple[Any, NDArray[Any] | None]:
        """Returns the `data` argument of the native module, and its classes."""
        if is_path(X) and y is None:
            return X, None
        images = Images(X)
        labels = _labels.validate_labels(y, len(images))
        classes = _labels.sort_unique(labels if classes is None else np.asarray(classes))
        batches = images.iter_batches("infer" if is_new_model else _get_scale(self._model))
        inputs = [item for batch in batches for item in batch]
        names = _labels.name_classes(classes, {} if is_new_model else self._get_labels_by_name())
        return (inputs, _labels.encode_labels(labels, classes), names), classes

    def _compute_outputs(self, X: Any, output: OutputKind) -> NDArray[np.float32]:
        """Returns one row of `output` per image. Probabilities have the model's order."""
        model = self._get_fitted_model()
        parameters = self._collect_parameters()
        images = Images(X, model.is_colour)
        outputs = bytearray()
        for batch in images.iter_batches(_get_scale(model)):
            outputs += model.predict(batch, len(images), output, parameters)
        return np.frombuffer(outputs, np.float32).reshape(len(images), -1)


PARAMETER_NAMES = tuple(Classifier._get_defaults())


def _get_scale(model: _native.Model) -> ValueRange | Literal["bands"] | None:
    return "bands" if model.scales_bands else model.value_range


def load(path: Path) -> Classifier:
    """Reads a model file, or the model of a run directory."""
    model = _native.Model.load(path)
    classifier = Classifier()
    classifier._set_model(model, _labels.parse_labels(model.classes, model.label_type))
    return classifier
