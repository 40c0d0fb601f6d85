import pytest
import torch


@pytest.fixture(autouse=True)
def _small_models_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
