import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import ppdeep
from ppdeep import DenoisingAutoencoder
from ppdeep.infer import Denoising


def test_a_linear_autoencoder_learns_the_wiener_filter():
    x = 3 * np.random.default_rng(0).normal(size=(2000, 1)) + 10
    model = DenoisingAutoencoder(1, 1, "gaussian", level=1.0, hidden_dims=())
    model.fit(x, epochs=60, optimizer=ppdeep.infer.adam(0.03), seed=0)
    np.testing.assert_allclose(model.reconstruct([[4.0], [16.0]]), [[7], [13]], atol=0.25)


def test_the_loss_scores_clean_rows_from_the_codes_of_masked_ones():
    model, x = DenoisingAutoencoder(6, (3, 2), likelihood="bernoulli"), (torch.rand(500, 6) < 0.5).float()
    loss = Denoising("masking", 0.25)
    torch.manual_seed(1)
    masked = loss.corrupt(x)
    assert masked.isnan().float().mean() == pytest.approx(0.25, abs=0.03)
    expected = torch.nn.functional.binary_cross_entropy(model.reconstruct(masked), x, reduction="sum")
    torch.manual_seed(1)
    torch.testing.assert_close(loss(model.model, model.guide, x, num_data=1000), 2 * expected)


def test_it_restores_digits_is_saved_and_starts_a_dlgm(tmp_path):
    x = load_digits().data > 7
    DenoisingAutoencoder.from_data(x, latent_dims=(8, 4)).fit(x[:1500], epochs=15, seed=0).save(
        tmp_path / "model"
    )
    model, hidden = ppdeep.load(tmp_path / "model"), np.random.default_rng(0).random((297, 64)) < 0.3
    restored = model.reconstruct(np.where(hidden, np.nan, x[1500:]))
    assert ((restored - x[1500:])[hidden] ** 2).mean() < 0.8 * x.var(0).mean()
    assert model.transform(x).shape == (1797, 4) and not hasattr(model, "log_density")
    started = model.to_dlgm(x)
    np.testing.assert_allclose(started.transform(x, layer=1), model.transform(x, layer=1), atol=1e-4)
    np.testing.assert_allclose((started.transform(x) ** 2).mean(0), 1, atol=1e-3)
    warm, cold = (
        dlgm.fit(x[:1500], epochs=1, seed=0).log_density(x[1500:], num_samples=100, seed=0).mean()
        for dlgm in (started, ppdeep.DLGM.from_data(x, latent_dims=(8, 4)))
    )
    assert warm > cold + 1
