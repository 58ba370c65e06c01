# %% [markdown]
# # The DLGM and the autoencoder
#
# A deep latent Gaussian model (DLGM) and a denoising autoencoder have the same two networks, an encoder and a decoder.
# They differ in where the noise goes, and in the loss.
#
# | | noise | loss |
# |---|---|---|
# | `DenoisingAutoencoder` | on the input: x̃ is x with some cells hidden | -log p(x \| code of x̃) |
# | `DLGM` | on the code: z is drawn from q(z \| x) | -log p(x \| z) + KL(q(z \| x) ‖ p(z)), or a tighter bound |
#
# The KL ties the codes to a prior, and that makes the second a density model. We look at what this changes.

# %%
import images
import matplotlib.pyplot as plt
import numpy as np

import ppdeep

SOURCE = "digits"  # or "mnist", "usps", "cifar10", or the path of an .npz file

train, test = images.load_bits(SOURCE)
dim = train[0].size
shape = {"latent_dims": 8, "likelihood": "bernoulli", "hidden_dims": (128, 128)}
autoencoder = ppdeep.DenoisingAutoencoder(dim, **shape).fit(train, epochs=200, seed=0)
dlgm = ppdeep.DLGM(dim, **shape).fit(train, epochs=200, seed=0)

# %% [markdown]
# ## Both restore
#
# We hide three pixels in ten, as the autoencoder's training did. It restores them in one pass. The DLGM has never
# seen a hole, and fills them by inference: it weighs draws of z by how well they explain the pixels that are left.

# %%
hidden = np.random.default_rng(0).random(test.shape) < 0.3
damaged = np.where(hidden, np.nan, test)
restored = {
    "each pixel's mode": np.where(hidden, train.mean(0) > 0.5, test),
    "autoencoder": np.where(hidden, autoencoder.reconstruct(damaged) > 0.5, test),
    "DLGM": dlgm.impute(damaged, seed=0),
}
wrong = {name: (filled != test)[hidden].mean() for name, filled in restored.items()}
sheets = {"held out": test[:12], "damaged": damaged[:12]}
sheets |= {f"{name}\n{wrong[name]:.1%} wrong": filled[:12] for name, filled in restored.items()}
images.draw(sheets).savefig("dlgm_and_autoencoder_restored.png")

# %% [markdown]
# Each makes about half the errors of the baseline. For restoring alone, the autoencoder is nearly as good, and needs
# no sampling.
#
# ## Only one has a prior
#
# Nothing in the autoencoder's loss says where its codes should lie. `to_dlgm` makes a DLGM of its weights, with the
# codes shifted and scaled to suit N(0, I). That gives its decoder a density, which we can score and sample. Then we
# train a second copy on, with the DLGM's loss.

# %%
models = {
    "autoencoder, given a prior": autoencoder.to_dlgm(train),
    "the same, trained on": autoencoder.to_dlgm(train).fit(train, epochs=60, seed=0),
    "DLGM": dlgm,
}
table = ppdeep.compare(models, test)
print(table.round(2).to_string())

figure, axes = plt.subplots(1, 3, figsize=(11, 3.8), layout="constrained")
for axis, (name, model) in zip(axes, models.items(), strict=True):
    ppdeep.diagnostics.plot_latents(model, test, ax=axis).set(title=name, xlim=(-4, 4), ylim=(-4, 4))
figure.savefig("dlgm_and_autoencoder_codes.png")

samples = {name: model.sample(12, seed=0) for name, model in models.items()}
images.draw(samples).savefig("dlgm_and_autoencoder_samples.png")

# %% [markdown]
# The autoencoder's codes are nearly points, and its decoder was trained only at them, while a draw from the prior can
# land anywhere between. The DLGM's posteriors are wide and overlap, so its decoder has been trained wherever the
# prior has mass. The samples of so small images hardly show the difference, but the held-out density does, and a
# short training with the DLGM's loss closes most of the gap.
#
# ## A density tells what is foreign
#
# We shuffle the pixels of each held-out image, which keeps its amount of ink, and score both sets.

# %%
shuffled = np.random.default_rng(0).permuted(test.reshape(len(test), -1), axis=1).reshape(test.shape)
scores = {
    name: dlgm.log_density(x, seed=0).values for name, x in {"held out": test, "shuffled": shuffled}.items()
}

figure, axis = plt.subplots(figsize=(6, 3.2), layout="constrained")
axis.hist(list(scores.values()), 50, histtype="stepfilled", alpha=0.6, label=list(scores))
axis.set(xlabel="log p(x) under the DLGM, in nats", ylabel="images")
axis.legend()
figure.savefig("dlgm_and_autoencoder_foreign.png")

# %% [markdown]
# The two sets lie far apart. That is a use of log p(x) for which the autoencoder has no method: it has no
# `log_density`, and no `sample`.
