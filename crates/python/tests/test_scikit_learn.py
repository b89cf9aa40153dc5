"""`Classifier` as an estimator."""

import pickle
from pathlib import Path

import flcnn
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import validate_data

SMALL_PARAMETERS = {"recipe": "least-squares", "widths": (32, 32), "img_size": 8, "mirror": False}
EXPECTED_FAILURES = {"check_estimators_empty_data_messages": "it expects a message about features"}


class FlatRowClassifier(flcnn.Classifier):
    """scikit-learn generates only flat rows, and skips estimators that do not accept them.

    So each row becomes an image with one row of pixels. Images may have any size, so this class
    validates the feature count.
    """

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags

    def _as_images(self, rows, reset):
        if hasattr(rows, "toarray") or np.asarray(rows).ndim != 2:
            return rows
        validate_data(self, np.asarray(rows), reset=reset, skip_check_array=True)
        return list(np.asarray(rows)[:, np.newaxis, :])

    def _convert_data(self, X, y, classes, is_new_model=False):
        return super()._convert_data(self._as_images(X, is_new_model), y, classes, is_new_model)

    def _compute_outputs(self, X, returns_features):
        return super()._compute_outputs(self._as_images(X, False), returns_features)


@parametrize_with_checks(
    [
        FlatRowClassifier(
            Path(__file__).with_name("rows.toml"), keep_sums=True, val_fraction=0, threads=1
        )
    ],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_default_reaches_97_percent_on_digits():
    data = load_digits()
    folds = StratifiedKFold(2, shuffle=True, random_state=0)
    model = flcnn.Classifier(val_fraction=0.1)
    assert cross_val_score(model, data.images, data.target, cv=folds).mean() >= 0.97


def test_classifier_works_in_pipelines_searches_and_pickles(digits):
    images, labels = digits
    rows = images.reshape(200, 64)
    reshape = FunctionTransformer(np.reshape, kw_args={"shape": (-1, 8, 8)})
    pipeline = make_pipeline(reshape, flcnn.Classifier(**SMALL_PARAMETERS), RidgeClassifier())
    assert clone(pipeline).fit(rows[:150], labels[:150]).score(rows[150:], labels[150:]) > 0.8
    search = GridSearchCV(
        flcnn.Classifier(**SMALL_PARAMETERS), {"seed": [0, 1]}, cv=2, scoring="neg_log_loss"
    )
    best = search.fit(images, labels).best_estimator_
    copy = pickle.loads(pickle.dumps(best))
    assert np.array_equal(copy.predict_proba(images), best.predict_proba(images))


def test_partial_fit_adds_images_and_classes(digits):
    images, labels = digits
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[labels > 1], labels[labels > 1])
    model.partial_fit(images[:150], labels[:150])
    assert model.classes_.tolist() == list(range(10))
    assert model.score(images[150:], labels[150:]) > 0.9
    low, high = labels < 5, labels >= 5
    model = flcnn.Classifier(**SMALL_PARAMETERS).partial_fit(images[high], labels[high])
    assert model.partial_fit(images[low], labels[low]).score(images, labels) > 0.9
    with pytest.raises(ValueError, match="no sufficient statistics"):
        flcnn.Classifier(**SMALL_PARAMETERS).fit(images, labels).partial_fit(
            images[::-1, ::-1], labels
        )
