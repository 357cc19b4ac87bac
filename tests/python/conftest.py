import os
from pathlib import Path

import hypothesis
import pytest
import torch

import halfweight
from checkpoints import write_byte_tokenizer, write_model
from command import Command
from halfweight import hub
from pruning import TEXT

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not halfweight.cuda_available():
        pytest.skip("needs a GPU and a build with CUDA")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def real_model():
    """The folder of a real chat model: HALFWEIGHT_TEST_MODEL, or the Hub's copy."""
    if folder := os.environ.get("HALFWEIGHT_TEST_MODEL"):
        return Path(folder)
    try:
        return hub.model_folder(REAL_MODEL)
    except halfweight.Error as error:
        pytest.skip(f"{error}; set HALFWEIGHT_TEST_MODEL to a copy")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A small Llama with a byte-level tokenizer and a chat template. Tests do not change it."""
    folder = write_model(tmp_path_factory.mktemp("tiny"))
    write_byte_tokenizer(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps the fixtures that outlive a test, and so `cache`, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Gives each test its own cache for converted checkpoints and tuning tables. The Hub's cache is not affected."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "calibration.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture
def inference():
    """PyTorch, seeded and without gradients."""
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def command(capfd, monkeypatch):
    return Command(capfd, monkeypatch)
