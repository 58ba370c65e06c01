# %% [markdown]
# # From belief nets to DBNs and DBMs
#
# Four models of binary data differ in the direction of their connections. That decides whether the hidden units are
# independent given the data, and so how hard inference is.

# %%
import itertools

import images
import matplotlib.pyplot as plt
import numpy as np
import pyro.distributions as dist
import torch

import ppdeep
from ppdeep.distributions import BeliefNet, RestrictedBoltzmann

SOURCE = "digits"  # or "mnist", "usps", "cifar10", or the path of an .npz file

# %% [markdown]
# ## Explaining away
#
# In a sigmoid belief net, independent causes switch on the units below them. Here a house shakes if there is an
# earthquake or a lorry hits it. Both are rare. We feel a shake, and apply Bayes' rule to the four states.

# %%
states = torch.tensor(list(itertools.product([0.0, 1.0], repeat=2)))  # (earthquake, lorry)
weight, cause_bias, shake_bias = (
    torch.tensor([[10.0], [10.0]]),
    torch.tensor([-3.0, -3.0]),
    torch.tensor([-7.0]),
)
shake = torch.ones(1)
log_likelihood = dist.Bernoulli(logits=states @ weight + shake_bias).log_prob(shake).sum(-1)


def posterior(log_prior):
    return (log_prior + log_likelihood).softmax(0).reshape(2, 2)


def factorised(table):
    return torch.outer(table.sum(1), table.sum(0))


directed = posterior(dist.Bernoulli(logits=cause_bias).log_prob(states).sum(-1))
print(f"p(earthquake | shake)        = {directed[1].sum():.2f}")
print(f"p(earthquake | shake, lorry) = {directed[1, 1] / directed[:, 1].sum():.2f}")

# %% [markdown]
# News of the lorry explains the shake away: the causes were independent, and the data has coupled them. The coupling
# comes from the likelihood's normaliser, 1 + exp(w·h + a). A *complementary prior* is proportional to that term, and
# so cancels it. It is the distribution of the hidden units of a restricted Boltzmann machine (RBM) with the same
# weights, which we get by turning that RBM upside down.

# %%
hidden_bias = torch.tensor([-8.0, -8.0])
complementary = RestrictedBoltzmann(weight, hidden_bias, shake_bias)
undirected = posterior(complementary.log_prob(states))

tables = {
    "belief net": directed,
    "product of its marginals": factorised(directed),
    "complementary prior": undirected,
    "product of its marginals ": factorised(undirected),
}
figure, axes = plt.subplots(1, 4, figsize=(11, 3.5), layout="constrained")
for axis, (title, table) in zip(axes, tables.items(), strict=True):
    axis.imshow(table, cmap="Blues", vmin=0, vmax=1.3)
    for (row, column), value in np.ndenumerate(table):
        axis.text(column, row, f"{value:.3f}", ha="center", va="center")
    axis.set(title=title, xlabel="lorry", ylabel="earthquake", xticks=[0, 1], yticks=[0, 1])
figure.suptitle("The posterior, given a shake")
figure.savefig("belief_nets_explaining_away.png")

# %% [markdown]
# The belief net says "one or the other", and the product of its marginals cannot. Under the complementary prior the
# posterior is that product exactly. It is another prior, under which the two causes tend to come together.
#
# A directed layer under an RBM is a deep belief net (DBN). With tied weights, as here, it is the same distribution as
# the RBM alone. So a DBN can start as a trained RBM and improve its prior from there, a layer at a time.

# %%
tied = BeliefNet(complementary, [weight], [shake_bias]).log_prob(shake)
alone = RestrictedBoltzmann(weight.T, shake_bias, hidden_bias).log_prob(shake)
print(f"log p(shake): the tied DBN {tied:.4f}, the RBM {alone:.4f}")

# %% [markdown]
# ## The four families on images
#
# | family | connections | posterior of the first hidden layer |
# |---|---|---|
# | `SigmoidBeliefNet` | all directed | coupled by explaining away |
# | `RBM` | one undirected layer | independent units |
# | `DBN` | an RBM over directed layers | independent at the start; coupled as the weights untie |
# | `DBM` | all undirected | coupled through the layer above |

# %%
train, test = images.load_bits(SOURCE)
dim = train[0].size
models = {
    "belief net": ppdeep.SigmoidBeliefNet(dim, latent_dims=(32, 16)).fit(train, epochs=150, seed=0),
    "RBM": ppdeep.RBM(dim, latent_dim=32).fit(train, epochs=150, seed=0),
    "DBN": ppdeep.DBN(dim, latent_dims=(32, 64)).fit(train, epochs=80, seed=0),
    "DBM": ppdeep.DBM(dim, latent_dims=(32, 32)).fit(train, epochs=80, seed=0),
}

# %% [markdown]
# To see the coupling, we draw from the posterior of some held-out images, and measure the covariance of each pair of
# units in the first hidden layer.

# %%
coupling = {}
figure, axes = plt.subplots(1, 4, figsize=(12, 3.3), layout="constrained")
for axis, (name, model) in zip(axes, models.items(), strict=True):
    draws = model.sample_posterior(test[:8], 5000, seed=0)[0].astype(float)  # [draws, N, K]
    covariances = np.stack([np.cov(image.T) for image in draws.swapaxes(0, 1)]) * (1 - np.eye(32))
    strongest = np.take_along_axis(covariances, np.abs(covariances).argmax(0)[None], 0)[0]
    coupling[name] = np.abs(strongest).max()
    shown = axis.imshow(strongest, cmap="RdBu_r", vmin=-0.05, vmax=0.05)
    axis.set(title=f"{name}: up to {coupling[name]:.3f}", xlabel="unit", xticks=[], yticks=[])
figure.colorbar(shown, ax=axes, label="strongest covariance in 8 images", extend="both")
figure.savefig("belief_nets_coupling.png")

# %% [markdown]
# The RBM's units are independent, so its panel shows only the noise of sampling. The belief net's are strongly
# coupled, which a recognition net with independent outputs cannot follow. The DBN, which began with a complementary
# prior, and the DBM lie between.
#
# Undirected connections have their own price: a normaliser Z that has to be estimated, by annealed importance
# sampling. `compare` marks such scores `ais`, and counts the error of log Z in `mc_error`.

# %%
table = ppdeep.compare(models, test)
print(table.round(2).to_string())

sheets = {"held out": test[:12]} | {name: model.sample(12, seed=0) for name, model in models.items()}
images.draw(sheets).savefig("belief_nets_samples.png")

# %% [markdown]
# On so few and so small images, the second layer gains nothing over the RBM. All three models with undirected
# connections score above the belief net. On MNIST the DBN and the DBM do a little better than the RBM: see
# `docs/results.md`.
