# %% [markdown]
# # A messy table: imputation and anomalies
#
# One density over all the columns of a table answers two questions: what belongs in an empty cell, and which rows are
# odd. We generate a table of flats, so that we know the truth behind each hole.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import RocCurveDisplay, roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ppdeep

random = np.random.default_rng(0)


def flats(count):
    district = random.choice(3, count, p=[0.3, 0.45, 0.25])
    area = random.lognormal(np.array([3.9, 4.2, 4.6])[district], 0.35)
    state = random.normal(size=count)
    price = np.array([24, 14, 8])[district] * np.exp(0.15 * state + 0.05 * random.normal(size=count))
    has_garden = random.random(count) < np.array([0.05, 0.3, 0.9])[district]
    return pd.DataFrame(
        {
            "district": np.array(["centre", "suburb", "village"])[district],
            "area": area,
            "rooms": pd.array(np.maximum(1, area / 25 + 0.3 * random.normal(size=count)).round(), "Int64"),
            "rent": area * price,
            "condition": pd.cut(state, [-np.inf, -0.7, 0.7, np.inf], labels=["poor", "fair", "good"]),
            "garden": has_garden * area * random.lognormal(0, 0.5, count),
            "lift": pd.array(random.random(count) < np.array([0.8, 0.4, 0.05])[district], "boolean"),
        }
    )


complete = flats(2000)
holes = pd.DataFrame(random.random(complete.shape) < 0.1, columns=complete.columns)
holes["rent"] = random.random(2000) < np.where(complete["district"] == "centre", 0.6, 0.1)
table = complete.mask(holes)
print(table.head(8).round(1))

# %% [markdown]
# There is text, an ordered category, a count, a boolean, two skewed amounts and one that is often 0. Every column has
# holes, and the dear flats in the centre are the likeliest to lack their rent. `from_data` picks a likelihood for each
# column, and the fit integrates the holes out.

# %%
model = ppdeep.DLGM.from_data(table, latent_dims=6).fit(table, epochs=120, seed=0)
print(model.likelihoods)

# %% [markdown]
# ## Filling the holes
#
# `impute` gives each hole its posterior mean, or its likeliest label. We compare it with the column's median, and with
# scikit-learn's `IterativeImputer` on one-hot codes.

# %%
filled = model.impute(table, seed=0)
print(filled.head(8).round(1))


def as_numbers(frame):
    codes = pd.get_dummies(frame[["district", "condition"]], dtype=float)
    for column in ("district", "condition"):
        codes.loc[frame[column].isna(), codes.columns.str.startswith(column)] = np.nan
    return frame.drop(columns=["district", "condition"]).astype(float).join(codes)


iterative = IterativeImputer(max_iter=30, random_state=0).set_output(transform="pandas")
rents = {
    "the median": table["rent"].fillna(table["rent"].median()),
    "IterativeImputer": iterative.fit_transform(as_numbers(table))["rent"],
    "DLGM": filled["rent"],
}
lost, errors = holes["rent"], {}
figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), sharex=True, sharey=True, layout="constrained")
for axis, (name, rent) in zip(axes, rents.items(), strict=True):
    errors[name] = (rent - complete["rent"])[lost].abs().mean()
    axis.scatter(complete["rent"][lost], rent[lost], s=5)
    axis.axline((1000, 1000), slope=1, color="k", linewidth=0.8)
    axis.set(title=f"{name}: off by {errors[name]:.0f}", xlabel="true rent")
axes[0].set_ylabel("imputed rent")
figure.savefig("messy_table_imputed.png")

# %% [markdown]
# Rent is area times a price that depends on the district, a product that the iterative imputer's linear regressions
# miss. The DLGM comes closest, though it too guesses low for the dearest flats.
#
# One filled table hides how unsure it is. With `num_samples`, we get several, each a joint draw from the posterior. Run
# an analysis on each, and their spread shows what the holes leave open, for the fitted weights.

# %%
tables = model.impute(table, num_samples=40, seed=0)
draws = np.stack([drawn["rent"] for drawn in tables])
low, high = np.quantile(draws[:, lost], [0.05, 0.95], axis=0, method="weibull")
coverage = complete["rent"][lost].between(low, high).mean()
print(f"90% intervals hold {coverage:.0%} of the missing rents")
print(
    f"Mean rent: {complete['rent'].mean():.0f} in truth, {table['rent'].mean():.0f} over the known cells,",
    end=" ",
)
print(f"{draws.mean():.0f} ± {draws.mean(1).std():.0f} over the imputed tables")

# %% [markdown]
# The mean of the known rents is too low, since dear ones are missing. Imputing removes about half of that bias, and
# the ± does not cover the rest: it counts the holes, and not the model's own error.
#
# ## Odd rows
#
# In 40 of 1000 new flats, we replace the rent by that of another flat, at least twice or at most half as dear. Each
# cell is possible by itself, and only the combination is wrong. A low log-density should find those rows. We compare
# it with two of scikit-learn's detectors, trained on the filled table.

# %%
new = flats(1000)
odd = np.arange(1000) < 40
for row in np.flatnonzero(odd):
    unlike = np.abs(np.log2(complete["rent"] / new.loc[row, "rent"])) > 1
    new.loc[row, "rent"] = random.choice(complete["rent"][unlike])

oddness = {"DLGM": -model.log_density(new, seed=0).values}
for detector in (LocalOutlierFactor(novelty=True), IsolationForest(random_state=0)):
    pipeline = make_pipeline(StandardScaler(), detector).fit(as_numbers(filled))
    oddness[type(detector).__name__] = -pipeline.score_samples(as_numbers(new))
areas = {name: roc_auc_score(odd, score) for name, score in oddness.items()}

# %% [markdown]
# `surprise` then says why a row is odd: it splits the row's shortfall in log-density among its cells.

# %%
worst = np.argsort(-np.asarray(oddness["DLGM"]))[:10]
blame = model.surprise(new.iloc[worst])

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.4), width_ratios=[1, 1.7], layout="constrained")
for name, score in oddness.items():
    RocCurveDisplay.from_predictions(odd, score, name=name, ax=left)
left.set(xlabel="share of the ordinary rows flagged", ylabel="share of the altered rows flagged")
shown = right.imshow(blame, cmap="Oranges", vmin=0, vmax=1.3 * blame.max(axis=None), aspect="auto")
for (row, column), value in np.ndenumerate(new.iloc[worst].round().astype(str)):
    right.text(column, row, value.removesuffix(".0"), ha="center", va="center")
right.set_xticks(range(new.shape[1]), new.columns)
right.set_yticks(range(10), np.where(odd[worst], "altered", "ordinary"))
right.set_title("The ten least likely rows")
figure.colorbar(shown, label="surprise, in nats")
figure.savefig("messy_table_anomalies.png")

# %% [markdown]
# The log-density and the local outlier factor both find most of the altered rows. The isolation forest, which splits
# on one column at a time, finds few. In the least likely rows the rent takes most of the blame, and shares it with
# the cells that it contradicts, such as the area.
