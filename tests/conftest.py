import matplotlib
import pyro
import pytest
import torch

torch.set_num_threads(1)
matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def clean_slate():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


HAS_GPU = torch.cuda.is_available()


def pytest_runtest_setup(item):
    wanted = bool(item.get_closest_marker("cuda"))
    if wanted and not HAS_GPU:
        pytest.skip("needs a GPU")
    torch.cuda.is_available = lambda: wanted  # or device="auto" would move the other tests' models
