import importlib
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="module")
def llama(root):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root / "examples")
        yield importlib.import_module("llama")


@pytest.fixture(scope="module")
def checkpoint(llama):
    try:
        return llama.download()
    except OSError as error:
        pytest.skip(str(error))
