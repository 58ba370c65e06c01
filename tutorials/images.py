"""The tutorials' images: loading them from one of several sources, and drawing them."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn import datasets
from sklearn.model_selection import train_test_split

OPENML_IDS = {"mnist": 554, "usps": 41082, "cifar10": 40927}
FLAT_SHAPES = {64: (8, 8), 256: (16, 16), 784: (28, 28), 3072: (3, 32, 32)}


def load(source="digits", max_images=5000):
    """Training and test images as whole grey levels from 0, [N, H, W] or [N, H, W, 3], and the number of levels.

    Args:
        source: ``"digits"``, which comes with scikit-learn; ``"mnist"``, ``"usps"`` or ``"cifar10"``, which are
            downloaded from OpenML; or the path of an ``.npz`` file with an array ``x`` or ``x_train``.
        max_images: a larger set is cut to a random sample of this size. A fifth of it is held out.
    """
    if source == "digits":
        pixels = datasets.load_digits().images
    elif source in OPENML_IDS:
        pixels = datasets.fetch_openml(data_id=OPENML_IDS[source], as_frame=False).data
    elif Path(source).suffix == ".npz":
        pixels = _read(source)
    else:
        raise ValueError(f"source must be digits, {', '.join(OPENML_IDS)} or an .npz file, not {source!r}.")
    if len(pixels) > max_images:
        pixels = pixels[np.random.default_rng(0).choice(len(pixels), max_images, replace=False)]
    pixels = _as_levels(_as_images(pixels))
    return *train_test_split(pixels, test_size=0.2, random_state=0), int(pixels.max()) + 1


def load_bits(source="digits"):
    """Training and test images in which the upper half of the levels is ink. Colours are averaged first."""
    *parts, levels = load(source)
    return [(part.mean(-1) if part.ndim == 4 else part) >= levels // 2 for part in parts]


def draw(sheets, levels=2):
    """A figure with a labelled line of images for each entry of ``sheets``. Missing cells are blue."""
    width = max(map(len, sheets.values()))
    size = (1.8 + 0.6 * width, 0.7 * len(sheets))
    figure, axes = plt.subplots(len(sheets), width, figsize=size, layout="constrained", squeeze=False)
    greys = plt.get_cmap("gray_r").with_extremes(bad="lightsteelblue")
    for line, (title, sheet) in zip(axes, sheets.items(), strict=True):
        line[0].set_ylabel(title, rotation=0, ha="right", va="center")
        for axis, image in zip(line, sheet, strict=True):
            image = np.clip(np.asarray(image, float) / (levels - 1), 0, 1)
            if image.ndim == 3:
                image = np.where(np.isnan(image), greys.get_bad()[:3], image)
            axis.imshow(image, cmap=greys, vmin=0, vmax=1)
            axis.set(xticks=[], yticks=[])
    return figure


def _read(path):
    with np.load(path) as arrays:
        for name in ("x", "x_train"):
            if name in arrays:
                return arrays[name]
        raise ValueError(f"{path} needs an array named x or x_train, and has {', '.join(arrays)}.")


def _as_images(pixels):
    if pixels.ndim == 2 and pixels.shape[1] in FLAT_SHAPES:
        pixels = pixels.reshape(-1, *FLAT_SHAPES[pixels.shape[1]])
    if pixels.ndim == 4 and pixels.shape[1] == 3:
        pixels = np.moveaxis(pixels, 1, -1)
    if pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,)):
        raise ValueError(f"Give the images the shape [N, H, W] or [N, H, W, 3], not {list(pixels.shape)}.")
    return pixels


def _as_levels(pixels):
    """Whole numbers from 0 to 255 stay as they are. Any other range, such as USPS's -1 to 1, is spread over those."""
    pixels = pixels.astype(float)
    if not np.isfinite(pixels).all() or not np.ptp(pixels):
        raise ValueError("The pixels must be finite, and not all the same.")
    if (pixels != pixels.round().clip(0, 255)).any():
        pixels = 255 * (pixels - pixels.min()) / np.ptp(pixels)
    return pixels.round().astype(int)
