"""Handwritten digits for the examples, as 28 x 28 images of bytes."""

import gzip
from functools import cache
from pathlib import Path

import numpy as np


@cache
def load(folder=None):
    """Gives (train images, train labels), (test images, test labels).

    With a folder, that is MNIST from its four IDX files, gzipped or not. Without, it is the 1,797 digits
    that scikit-learn ships, enlarged.
    """
    if folder is not None:
        folder = Path(folder).expanduser()
        return tuple(
            (_read_idx(folder, f"{part}-images-idx3-ubyte"), _read_idx(folder, f"{part}-labels-idx1-ubyte"))
            for part in ("train", "t10k")
        )

    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = np.kron(digits.images[order] * 255 / 16, np.ones((3, 3)))
    images = np.pad(images, ((0, 0), (2, 2), (2, 2))).astype(np.uint8)
    labels = digits.target[order].astype(np.uint8)
    return (images[:1500], labels[:1500]), (images[1500:], labels[1500:])


def _read_idx(folder, name):
    if (folder / name).exists():
        data = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").exists():
        data = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise FileNotFoundError(f"{folder} has no {name} or {name}.gz. It must hold MNIST's four IDX files.")
    dimensions = data[3]
    shape = np.frombuffer(data, ">u4", dimensions, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * dimensions).reshape(shape).copy()
