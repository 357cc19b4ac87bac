import json

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from halfweight import Error, hub

SHARDS = ["part-1.safetensors", "part-2.safetensors"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
MODEL = ["config.json", "model.safetensors.index.json", "LICENSE.txt", *SHARDS]
UNNEEDED = ["consolidated.safetensors", "pytorch_model.bin", "original/model.safetensors", "modeling.py"]


@pytest.fixture
def _repository(tmp_path, monkeypatch):
    def download(_name, allow_patterns):
        for name in filter_repo_objects(TOKENIZER + MODEL + UNNEEDED, allow_patterns=allow_patterns):
            (tmp_path / name).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


@pytest.mark.usefixtures("_repository")
@pytest.mark.parametrize(("fetch", "names"), [(hub.model_folder, TOKENIZER + MODEL), (hub.tokenizer_folder, TOKENIZER)])
def test_only_the_needed_files_are_downloaded(fetch, names):
    assert {path.name for path in fetch("org/model").iterdir()} == set(names)


def test_a_failed_download_is_one_line(monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no route\nand a long story")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(Error, match=r"^org/model is not a folder.*no route$"):
        hub.model_folder("org/model")
