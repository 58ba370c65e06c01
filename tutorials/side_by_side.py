# %% [markdown]
# # The families side by side
#
# Every density model here answers one question, log p(x) of an unseen row, so they can be ranked. We give each the
# same rows and the same few seconds of training, first on binary data and then on continuous data.

# %%
import time

import images
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal
from sklearn.decomposition import PCA

import ppdeep

SOURCE = "digits"  # or "mnist", "usps", "cifar10", or the path of an .npz file
SECONDS = 6  # for each fit; larger images need far more


def timed(function, *args, **options):
    start = time.perf_counter()
    return function(*args, **options), time.perf_counter() - start


def contest(entries, train, test):
    """Fit each entry; returns a table of results, best first, and each model's samples."""
    facts, samples = {}, {}
    for name, (model, inference) in entries.items():
        _, training = timed(model.fit, train, max_time=SECONDS, seed=0)
        samples[name], sampling = timed(model.sample, 1000, seed=0)
        top = model.transform(test[:1]).shape[1]
        facts[name] = {
            "fit, s": training,
            "1000 samples, s": sampling,
            "top layer": top,
            "inference": inference,
        }
    table = ppdeep.compare({name: model for name, (model, _) in entries.items()}, test)
    return table.join(pd.DataFrame.from_dict(facts, orient="index")), samples


# %% [markdown]
# ## Binary data

# %%
train, test = images.load_bits(SOURCE)
dim = train[0].size
entries = {
    "DLGM": (ppdeep.DLGM(dim, (16, 8), likelihood="bernoulli"), "encoder"),
    "GPLVM": (ppdeep.GPLVM(dim, 8, likelihood="bernoulli"), "encoder"),
    "DeepGPLVM": (ppdeep.DeepGPLVM(dim, (12, 6), likelihood="bernoulli"), "encoder"),
    "SigmoidBeliefNet": (ppdeep.SigmoidBeliefNet(dim, (32, 16)), "recognition net"),
    "RBM": (ppdeep.RBM(dim, 64), "exact"),
    "DBN": (ppdeep.DBN(dim, (64, 64)), "recognition net"),
    "DBM": (ppdeep.DBM(dim, (64, 32)), "mean field, Gibbs"),
}
binary, samples = contest(entries, train, test)
rates = (train.sum(0) + 0.5) / (len(train) + 1)
binary_baseline = np.log(np.where(test, rates, 1 - rates)).sum() / len(test)
print(binary.round(3).to_string())
print(f"Independent pixels: {binary_baseline:.2f}")

sheets = {"held out": test[:14]} | {name: samples[name][:14] for name in binary.index}
images.draw(sheets).savefig("side_by_side_binary.png")

# %% [markdown]
# `mean` is in nats a row, and `stderr` is mostly the variation among rows. All models score the same rows, so judge a
# gap by `difference_stderr`, which pairs them row by row. A `lower_bound` errs low on average. An `ais` score rests
# on an estimate of log Z, and can err either way.
#
# Every family beats independent pixels by several nats. The order is that of a short race: the RBM has few weights
# and a cheap step, while the DBN and the DBM divide their seconds among several stages. Sampling is another matter. A
# model with a directed top layer draws rows in one pass, and one with an undirected top needs a long chain for each,
# which takes some two orders of magnitude longer.
#
# ## Continuous data
#
# A density and a probability mass cannot be ranked together, so this is a contest of its own. The rows are the first
# 16 principal components of the grey images, and we draw samples by projecting them back.

# %%
train_images, test_images, levels = images.load(SOURCE)
pca = PCA(16, random_state=0).fit(train_images.reshape(len(train_images), -1))
train, test = (pca.transform(part.reshape(len(part), -1)) for part in (train_images, test_images))
entries = {
    "DLGM": (ppdeep.DLGM(16, (12, 6)), "encoder"),
    "GPLVM": (ppdeep.GPLVM(16, 8, guide="amortized"), "encoder"),
    "DeepGPLVM": (ppdeep.DeepGPLVM(16, (12, 6)), "encoder"),
    "RBM": (ppdeep.RBM(16, 64, likelihood="gaussian"), "exact"),
    "DDM": (ppdeep.DDM(16), "none: invertible"),
}
continuous, samples = contest(entries, train, test)
continuous_baseline = multivariate_normal(train.mean(0), np.cov(train.T)).logpdf(test).mean()
print(continuous.round(3).to_string())
print(f"One Gaussian: {continuous_baseline:.2f}")

sheets = {"held out": test} | {name: samples[name] for name in continuous.index}
sheets = {
    name: pca.inverse_transform(rows[:14]).reshape(test_images[:14].shape) for name, rows in sheets.items()
}
images.draw(sheets, levels).savefig("side_by_side_continuous.png")

figure, axes = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
for axis, (title, table) in zip(axes, {"binary": binary, "continuous": continuous}.items(), strict=True):
    ppdeep.diagnostics.plot_comparison(table, ax=axis).set_title(title)
figure.savefig("side_by_side_scores.png")

# %% [markdown]
# Every family beats one Gaussian, the GP-LVMs by the least. The DDM's score is the best, and the only exact one.
#
# ## Which to choose
#
# Raise `SECONDS` before you trust this order: with 30, the DLGM draws level with the DBN on the bits, at the top.
# `docs/choosing.md` has both runs. And the score is seldom the only need.
#
# | you have, or need | choose |
# |---|---|
# | no special need; missing cells; a table of mixed types | `DLGM` |
# | real numbers, few or many, and an exact density that is cheap to evaluate | `DDM` |
# | a hundred or so rows with holes or labels, or the number of latent dimensions | `GPLVM` |
# | bits, a good density after little training, and an exact posterior | `RBM` |
# | bits, and time to train for a better density than the RBM's | `DBN` or `DBM` |
# | binary codes with fast samples and no log Z | `SigmoidBeliefNet` |
# | predictions from inputs, with their uncertainty | `DeepGP` |
# | codes or restored rows, and no density | `DenoisingAutoencoder` |
#
# `DeepGPLVM` has to earn its second layer on your data: `compare` it with a `GPLVM` on held-out rows.
