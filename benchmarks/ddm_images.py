"""Images: classifying by density, and sample sheets of deep density models."""

import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
import torch
from scipy.ndimage import gaussian_filter
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import ppdeep
from benchmarks.measure import load
from ppdeep.infer import DensityPenalties, adam
from ppdeep.nn import Gaussian
from ppdeep.sklearn import GenerativeClassifier


def ddm_digits(folder: Path | None) -> None:
    """MNIST's test error: a two-layer DDM for each class on 40 principal components, fine-tuned"""
    data, options = load(folder, "mnist"), {"epochs": 8, "batch_size": 256}
    classifier = GenerativeClassifier(ppdeep.DDM(40, 2), fit_options=options, fine_tune=6, random_state=0)
    pipeline = make_pipeline(PCA(40, random_state=0), classifier).fit(data["x_train"] / 255, data["y_train"])
    print(f"  {1 - pipeline.score(data['x_test'] / 255, data['y_test']):.2%}", flush=True)


def _blurred(x: np.ndarray) -> np.ndarray:
    images = x.reshape(-1, 16, 16).astype("float32")
    return gaussian_filter(images, (0, 0.75, 0.75), mode="constant").reshape(len(x), -1)


def _with_shifts(x: np.ndarray) -> np.ndarray:
    """The images, and then all of them moved by a pixel in each of four directions."""
    padded = np.pad(x.reshape(-1, 16, 16), [(0, 0), (1, 1), (1, 1)])
    corners = (1, 1), (0, 1), (2, 1), (1, 0), (1, 2)
    return np.concatenate([padded[:, i : i + 16, j : j + 16].reshape(len(x), -1) for i, j in corners])


def gplvm_digits(folder: Path | None) -> None:
    """USPS's test error: an amortised GP-LVM for each class, M=50, on the pixels and on blurred, shifted copies"""
    data = load(folder, "usps")
    x, y, test = data["x_train"], data["y_train"], data["x_test"]
    recipes = {  # the data, the latent dimension, and the epochs of fitting and of fine-tuning
        "blurred and shifted": (_blurred(_with_shifts(x)), np.tile(y, 5), _blurred(test), 12, 50, 2),
        "pixels": (x, y, test, 10, 100, 0),
        "pixels, fine-tuned": (x, y, test, 10, 100, 5),
    }
    for name, (rows, labels, unseen, size, epochs, tuning) in recipes.items():
        model = ppdeep.GPLVM(256, size, 50, likelihood=Gaussian(shared=True), guide="amortized")
        options = {"fit_options": {"epochs": epochs}, "density_options": {"num_samples": 256}}
        classifier = GenerativeClassifier(model, fine_tune=tuning, random_state=0, **options).fit(
            rows, labels
        )
        print(f"  {name}: {1 - classifier.score(unseen, data['y_test']):.2%}", flush=True)


def _gaussian_bits(train: np.ndarray, valid: np.ndarray, test: np.ndarray) -> float:
    """A full-covariance Gaussian on the dequantised levels, with its ridge chosen on validation rows."""
    torch.manual_seed(0)
    x, *others = (torch.tensor(part).float() + torch.rand(part.shape) for part in (train, valid, test))
    values, vectors = torch.linalg.eigh(x.T.cov().double())
    squares = [((part - x.mean(0)).double() @ vectors).square().mean(0) for part in others]

    def bits(ridge: float, which: int) -> float:
        variances = values.clamp(min=0) + ridge
        return (squares[which] / variances + (2 * math.pi * variances).log()).mean().item() / math.log(4)

    return bits(min((0.01, 0.1, 1, 3, 10, 30), key=lambda ridge: bits(ridge, 0)), 1)


def _sheet(model: Any, shape: tuple[int, ...], name: str) -> None:
    images = model.sample(48, seed=0).reshape(4, 12, *shape).swapaxes(1, 2)
    sheet = images.reshape(4 * shape[0], 12 * shape[1], *shape[2:])
    plt.imsave(f"{name}.png", sheet.repeat(2, 0).repeat(2, 1), cmap="gray")


def ddm_mnist(folder: Path | None) -> None:
    """three-layer DDMs with a Beta(0.015, 0.8) marginal on MNIST; writes ddm_mnist_*.png"""
    data, marginal = load(folder, "mnist"), dist.Beta(0.015, 0.8)
    train, valid, test = data["x_train"][:58_000], data["x_train"][58_000:], data["x_test"]
    print(f"  Gaussian: {_gaussian_bits(train, valid, test):.2f} bits a pixel", flush=True)
    penalties = DensityPenalties(100, anneal_from=(0.3, 0.8), anneal_steps=300)
    recipes = {
        "onto": {"epochs": 10, "batch_size": 256, "optimizer": adam(1.355e-3, 0.0345)},
        "sigmoid": {"epochs": 15, "batch_size": 256, "loss": penalties, "optimizer": adam(2e-3)},
    }
    for architecture, options in recipes.items():
        model = ppdeep.DDM(784, 3, marginal, architecture, levels=256).fit(
            train, seed=0, compile=False, **options
        )
        bits = model.log_density(test, num_samples=1, seed=0).bits_per_dim(784)
        print(f"  {architecture}: {bits:.2f} bits a pixel; {model.history.records[-1]}", flush=True)
        _sheet(model, (28, 28), f"ddm_mnist_{architecture}")


def ddm_cifar(folder: Path | None) -> None:
    """a three-layer DDM with a Beta(0.5, 3) marginal on 10,000 CIFAR-10 images; writes ddm_cifar.png"""
    data = load(folder, "cifar10_subset")
    train, valid, test = (data[f"x_{part}"].reshape(-1, 3072) for part in ("train", "valid", "test"))
    print(f"  Gaussian: {_gaussian_bits(train, valid, test):.2f} bits a dimension", flush=True)
    model = ppdeep.DDM(3072, 3, dist.Beta(0.5, 3.0), levels=256)
    model.fit(train, validation=valid, epochs=4, batch_size=200, optimizer=adam(5e-4), compile=False, seed=0)
    print(
        f"  DDM: {model.log_density(test, num_samples=1, seed=0).bits_per_dim(3072):.2f}; {model.history.records[-1]}",
        flush=True,
    )
    _sheet(model, (32, 32, 3), "ddm_cifar")


BENCHMARKS = {f.__name__: f for f in (ddm_digits, gplvm_digits, ddm_mnist, ddm_cifar)}
