"""Converts the `X` of an estimator method to file paths and N×H×W×C arrays."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

ValueRange = tuple[float, float]
"""The pixel values of black and of white."""
ImageInput = NDArray[Any] | str | os.PathLike[str]
"""An N×H×W×C array, or the path of one image file."""
NativeInput = ImageInput | tuple[NDArray[Any], bool | float | None]
"""An input of the native module. 8-bit arrays carry their alpha flag, and floats their white."""

CHANNEL_COUNTS = (1, 3, 4)
PIXEL_DTYPES = (np.bool_, np.uint8, np.uint16)
# Resizing and noise push values outside the range, by up to this fraction of its width.
MAX_OVERSHOOT = 0.25
REDUCTIONS = (np.fmin.reduce, np.fmax.reduce)
VALUES_PER_CHUNK = 1 << 22
INPUTS_PER_BATCH = 256


class AlphaArray(np.ndarray[Any, Any]):
    """The pixels of a PIL image whose last channel is alpha."""


class Images:
    """An array of images, or a sequence of paths, PIL images and arrays."""

    def __init__(self, X: Any, is_colour_model: bool = False) -> None:
        if hasattr(X, "toarray"):
            raise TypeError("sparse data is not supported; pass dense images")
        if is_path(X) and os.path.isdir(X):
            raise ValueError(f"{os.fspath(X)!r} is a directory; pass a list of its image files")
        if is_path(X) or _is_pil_image(X):
            X = [X]
        if hasattr(X, "__array__"):
            X = np.asarray(X)
        if isinstance(X, np.ndarray) and (X.ndim != 1 or X.dtype.kind not in "OU"):
            self._inputs: list[ImageInput] = [_convert_to_nhwc(X, is_colour_model=is_colour_model)]
        else:
            self._inputs = [_convert_image(image) for image in X]
        self._arrays = [item for item in self._inputs if isinstance(item, np.ndarray)]
        # The dtype of these arrays does not determine their value range.
        self._unscaled_arrays = [array for array in self._arrays if array.dtype not in PIXEL_DTYPES]
        self._has_floats = any(array.dtype.kind == "f" for array in self._unscaled_arrays)
        self._image_count = len(self._inputs) + sum(len(array) - 1 for array in self._arrays)
        if not self._image_count:
            raise ValueError("X contains no images")

    def __len__(self) -> int:
        return self._image_count

    def _infer_white_level(self) -> float | None:
        """Returns 1 or 255 if the unscaled arrays lie between 0 and that value."""
        minimum, maximum = _compute_min_max(self._unscaled_arrays)
        if minimum < -0.002 or maximum > 255.5:
            return None
        return 1.0 if self._has_floats and maximum <= 1.002 else 255.0

    def _resolve_range(self, custom_range: ValueRange | None) -> ValueRange:
        """Returns the range to quantize from. Raises ValueError if values are far outside it."""
        minimum, maximum = _compute_min_max(self._arrays if custom_range else self._unscaled_arrays)
        black, white = custom_range or (0, 255)
        if custom_range:
            is_valid = 2 * black - white <= minimum and maximum <= 2 * white - black
        else:
            if maximum <= 2 and self._has_floats:
                white = 1
            lower_bound = -MAX_OVERSHOOT * max(maximum, 1)
            is_valid = lower_bound <= minimum and maximum <= (1 + MAX_OVERSHOOT) * white
        if not is_valid:
            expected = f"{black:g} to {white:g}" if custom_range else "0 to 1 or from 0 to 255"
            raise ValueError(
                f"the model expects values from {expected}, found {minimum:g} to {maximum:g}"
            )
        return black, white

    def iter_batches(
        self, scale: ValueRange | Literal["infer", "bands"] | None
    ) -> Iterator[list[NativeInput]]:
        """Yields batches for a model with this `scale`.

        It is "infer" for a new model, and "bands" if the model scales each band. Otherwise values
        are quantized here, from the range that a model of format 5 stores, or from a standard one.
        """
        convert: Callable[[NDArray[Any]], NativeInput]
        if isinstance(scale, str):
            white_level = self._infer_white_level() if scale == "infer" else None
            convert = partial(_convert_unscaled, white_level=white_level)
        else:
            value_range = self._resolve_range(scale)
            convert = partial(_quantize, value_range=value_range, is_standard_range=scale is None)
        batch: list[NativeInput] = []
        value_count = 0
        for chunk in self._iter_chunks():
            if isinstance(chunk, np.ndarray):
                batch.append(convert(chunk))
                value_count += chunk.size
            else:
                batch.append(chunk)
            if value_count >= VALUES_PER_CHUNK // 2 or len(batch) == INPUTS_PER_BATCH:
                yield batch
                batch = []
                value_count = 0
        if batch:
            yield batch

    def _iter_chunks(self) -> Iterator[ImageInput]:
        for item in self._inputs:
            if isinstance(item, np.ndarray):
                step = max(1, VALUES_PER_CHUNK // item[0].size)
                yield from (item[start : start + step] for start in range(0, len(item), step))
            else:
                yield item


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_pil_image(value: object) -> bool:
    return hasattr(value, "getexif")


def _compute_min_max(arrays: list[NDArray[Any]]) -> ValueRange:
    """Returns the extremes of `arrays`. NaN marks missing data, and is ignored."""
    extremes = [reduce(array, axis=None) for array in arrays for reduce in REDUCTIONS]
    minimum, maximum = (float(reduce(np.array(extremes or [0], float))) for reduce in REDUCTIONS)
    if not np.isfinite([minimum, maximum]).all():
        raise ValueError("the images contain inf, or only NaN")
    return minimum, maximum


def _convert_unscaled(array: NDArray[Any], white_level: float | None) -> NativeInput:
    """Keeps the precision of `array`. Integers whose `white_level` is 255 are 8-bit values."""
    if array.dtype == np.uint16:
        return np.ascontiguousarray(array)
    if array.dtype == np.bool_:
        return array.astype(np.uint8, order="C") * np.uint8(255), False
    if array.dtype == np.uint8 or (array.dtype.kind != "f" and white_level):
        return np.ascontiguousarray(array, np.uint8), isinstance(array, AlphaArray)
    return np.ascontiguousarray(array, np.float32), white_level


def _quantize(array: NDArray[Any], value_range: ValueRange, is_standard_range: bool) -> NativeInput:
    black, white = value_range
    if array.dtype == np.bool_ or (is_standard_range and array.dtype in PIXEL_DTYPES):
        return _convert_unscaled(array, None)
    normalized = (array.astype(np.result_type(array, np.float32)) - black) / (white - black)
    levels = np.rint(255 * np.nan_to_num(normalized).clip(0, 1))
    return np.ascontiguousarray(levels, np.uint8), isinstance(array, AlphaArray)


def _convert_image(image: Any) -> ImageInput:
    if is_path(image):
        return image
    if _is_pil_image(image):
        from PIL import ImageOps

        image = ImageOps.exif_transpose(image)
        if not image.mode.startswith(("I", "F")):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        array = _validate_array(np.asarray(image).reshape(1, image.height, image.width, -1))
        return array.view(AlphaArray) if image.mode == "RGBA" else array
    return _convert_to_nhwc(np.asarray(image)[np.newaxis], is_single_image=True)


def _convert_to_nhwc(
    array: NDArray[Any], is_single_image: bool = False, is_colour_model: bool = False
) -> NDArray[Any]:
    """Returns `array` as N×H×W×C. With `is_single_image`, the caller added its first axis."""
    shape = array.shape[1:] if is_single_image else array.shape
    description = f"an {'image' if is_single_image else 'array'} of shape {shape}"
    if array.ndim == 3:
        is_ambiguous = array.shape[2] in CHANNEL_COUNTS or (is_colour_model and len(array) == 3)
        if is_ambiguous and not is_single_image:
            raise ValueError(
                f"{description} may be one image or a batch of greyscale images; "
                "pass [image] or X[..., None]"
            )
        return _validate_array(array[..., np.newaxis])
    if array.ndim != 4:
        raise ValueError(
            f"{description} has no height and width. Reshape your data to N×H×W or N×H×W×C"
        )
    _, first, middle, last = array.shape
    is_channels_last = _is_channel_axis(last, middle, first)
    if not is_channels_last and not _is_channel_axis(first, middle, last):
        raise ValueError(f"the channels of {description} could be first or last; pass N×H×W×C")
    return _validate_array(array if is_channels_last else np.moveaxis(array, 1, 3))


def _is_channel_axis(size: int, middle_size: int, opposite_size: int) -> bool:
    """The channel axis has a usual size, or is beside a square, or is the shortest."""
    if opposite_size in CHANNEL_COUNTS or size in CHANNEL_COUNTS:
        return opposite_size not in CHANNEL_COUNTS
    is_shortest = size < min(middle_size, opposite_size)
    return size != middle_size and (opposite_size == middle_size or is_shortest)


def _validate_array(array: NDArray[Any]) -> NDArray[Any]:
    """Returns `array` with a real dtype in native byte order."""
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if not array.size:
        raise ValueError(f"an array of shape {array.shape} contains no images with pixels")
    if array.dtype.kind not in "biuf":
        return array.astype(np.float64)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
