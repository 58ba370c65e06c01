# %% [markdown]
# # Quickstart
#
# We fit a deep latent Gaussian model to scikit-learn's 8 x 8 digits, score images that it has not seen,
# draw new ones, and restore ones that have lost their lower half.

# %%
import images
import numpy as np

import ppdeep

SOURCE = "digits"  # or "mnist", "usps", "cifar10", or the path of an .npz file

train, test, levels = images.load(SOURCE)  # each pixel of a digit counts ink from 0 to 16

# %% [markdown]
# `fit` holds out a tenth of the rows, stops when they no longer improve, and keeps its best state.

# %%
likelihood = ppdeep.nn.GreyLevels(levels)
model = ppdeep.DLGM(train[0].size, latent_dims=(12, 4), likelihood=likelihood, hidden_dims=(128, 128))
model.fit(train, max_time=45, seed=0)
print(model.history)

# %% [markdown]
# The log-density is normalised, so any other model of the same rows compares with it. Our baseline keeps a
# histogram for each pixel.

# %%
density = model.log_density(test, seed=0)
counts = np.apply_along_axis(np.bincount, 0, train, minlength=levels) + 0.5  # [levels, *image]
log_shares = np.log(counts / counts.sum(0))
baseline = np.take_along_axis(log_shares, test, 0).reshape(len(test), -1).sum(1)

print("Held-out log-density, nats an image (higher is better)")
print(f"  DLGM                {density.mean():.1f} ± {density.mean_stderr():.1f}", end="  ")
print(f"(Monte Carlo error of one image: {np.median(density.stderr):.2f})")
print(f"  independent pixels  {baseline.mean():.1f} ± {baseline.std(ddof=1) / len(test) ** 0.5:.1f}")

# %% [markdown]
# NaN means missing. `impute` fills in the posterior mean, or draws from the posterior.

# %%
damaged = test[:12].astype(float)
damaged[:, test.shape[1] // 2 :] = np.nan
sheets = {
    "samples": model.sample(12, seed=0),
    "held out": test[:12],
    "half missing": damaged,
    "imputed: mean": model.impute(damaged, seed=0),
    "imputed: a draw": model.impute(damaged, num_samples=1, seed=0)[0],
}
images.draw(sheets, levels).savefig("quickstart.png", dpi=110)
print("Wrote quickstart.png")
