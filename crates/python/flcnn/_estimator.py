"""Implements the estimator protocols of scikit-learn, without depending on scikit-learn."""

import importlib
import inspect
import sys
from abc import ABC, abstractmethod
from typing import Any, Literal, Self

from numpy.typing import NDArray

Container = Literal["default", "pandas", "polars"]
MetadataAlias = bool | str | None
UNCHANGED = "$UNCHANGED$"
"""The value of `sklearn.utils.metadata_routing.UNCHANGED`."""
ROUTED_PARAMETERS = {"score": "sample_weight", "partial_fit": "classes"}
"""For each method that takes metadata, its parameter besides `X` and `y`."""


def get_sklearn_exception(name: str, fallback: type[Exception]) -> Any:
    """Returns `sklearn.exceptions.<name>`, or `fallback` if scikit-learn is not installed."""
    try:
        return getattr(importlib.import_module("sklearn.exceptions"), name)
    except ImportError:
        return fallback


class Estimator(ABC):
    """The base of an estimator whose parameters are the arguments of `__init__`.

    `BaseEstimator` is not used, because importing it takes longer than loading a model.
    """

    # `sklearn.base.clone` copies the attributes of these two names.
    _sklearn_output_config: dict[str, Container]
    _metadata_request: Any

    @classmethod
    def _get_defaults(cls) -> dict[str, Any]:
        return {
            name: parameter.default for name, parameter in inspect.signature(cls).parameters.items()
        }

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._get_defaults()}

    def set_params(self, **params: Any) -> Self:
        defaults = self._get_defaults()
        for name, value in params.items():
            if name not in defaults:
                raise ValueError(f"Invalid parameter {name!r}; use one of {', '.join(defaults)}")
            setattr(self, name, value)
        return self

    @abstractmethod
    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        """Returns the column names of `transform`."""

    def set_output(self, *, transform: Container | None = None) -> Self:
        """Selects the container that `transform` returns. None leaves it unchanged."""
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}
        return self

    def _wrap_output(self, features: NDArray[Any], X: Any) -> Any:
        """Wraps the `features` of `X` as `set_output`, or else `set_config`, requests."""
        sklearn = sys.modules.get("sklearn")
        default = sklearn.get_config()["transform_output"] if sklearn else "default"
        match getattr(self, "_sklearn_output_config", {}).get("transform", default):
            case "default":
                return features
            case "pandas":
                import pandas

                index = X.index if isinstance(X, pandas.Series | pandas.DataFrame) else None
                return pandas.DataFrame(features, index, self.get_feature_names_out(), copy=False)
            case "polars":
                import polars

                return polars.DataFrame(features, list(self.get_feature_names_out()), orient="row")
            case container:
                raise ValueError(
                    f"transform output must be 'default', 'pandas' or 'polars', found {container!r}"
                )

    def get_metadata_routing(self) -> Any:
        """Returns a copy of the `MetadataRequest` by which scikit-learn routes metadata."""
        from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

        if hasattr(self, "_metadata_request"):
            return get_routing_for_object(self._metadata_request)
        request = MetadataRequest(owner=type(self).__name__)
        for method, parameter in ROUTED_PARAMETERS.items():
            getattr(request, method).add_request(param=parameter, alias=None)
        return request

    def set_score_request(self, *, sample_weight: MetadataAlias = UNCHANGED) -> Self:
        """Sets whether, or under which alias, `sample_weight` is routed to `score`."""
        return self._set_request("score", sample_weight)

    def set_partial_fit_request(self, *, classes: MetadataAlias = UNCHANGED) -> Self:
        """Sets whether, or under which alias, `classes` is routed to `partial_fit`."""
        return self._set_request("partial_fit", classes)

    def _set_request(self, method: str, alias: MetadataAlias) -> Self:
        from sklearn import get_config

        if not get_config()["enable_metadata_routing"]:
            raise RuntimeError(
                f"set_{method}_request needs sklearn.set_config(enable_metadata_routing=True)"
            )
        if alias != UNCHANGED:
            request = self.get_metadata_routing()
            getattr(request, method).add_request(param=ROUTED_PARAMETERS[method], alias=alias)
            self._metadata_request = request
        return self

    def __repr__(self) -> str:
        defaults = self._get_defaults()
        representations = {name: repr(value) for name, value in self.get_params().items()}
        arguments = (
            f"{name}={text}"
            for name, text in representations.items()
            if text != repr(defaults[name])
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn import utils

        return utils.Tags(
            estimator_type="classifier",
            target_tags=utils.TargetTags(required=True),
            transformer_tags=utils.TransformerTags(preserves_dtype=["float32"]),
            classifier_tags=utils.ClassifierTags(),
            input_tags=utils.InputTags(two_d_array=False, three_d_array=True, allow_nan=True),
        )
