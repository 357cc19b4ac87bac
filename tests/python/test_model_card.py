"""The model card that `prune` leaves in its output."""

import shutil

import pytest
from huggingface_hub import ModelCard

from halfweight import quality
from halfweight.quality.model_card import Card
from pruning import MAGNITUDE, SMALL

COMMIT = "0123456789abcdef" * 2 + "01234567"
SOURCE_CARD = "---\nlicense: other\nlicense_name: tiny-1.0\nlanguage: [en]\nbase_model: secret/path\n---\nTop scores!\n"


@pytest.fixture
def downloaded(tiny_model, tmp_path):
    """A model as it lies in the Hub's cache."""
    folder = shutil.copytree(tiny_model, tmp_path / "secret" / "models--acme--tiny" / "snapshots" / COMMIT)
    (folder / "README.md").write_text(SOURCE_CARD)
    return folder


def test_the_card_has_the_source_the_settings_and_the_cost(downloaded, tmp_path, text_file, command):
    output = tmp_path / "secret" / "output"
    calibration = text_file.rename(tmp_path / "secret.txt")
    report = command.json("prune", downloaded, output, "--sparsity", "2:4", "--calibration", calibration, *SMALL)
    card = ModelCard.load(output / "README.md")
    data = card.data
    assert (data.base_model, data.license, data.license_name, data.language) == (
        "acme/tiny",
        "other",
        "tiny-1.0",
        ["en"],
    )
    for fact in (COMMIT, "| Sparsity | 2:4 |", f"| Method | {report['method']} |", "512 tokens in 8 windows"):
        assert fact in card.text
    for kind, figures in report["kinds"].items():
        assert f"| {kind} | {figures['tokens']:,} | {figures['kl']:.4f} |" in card.text
    for leak in ("secret", tmp_path.name, "Top scores"):
        assert leak not in card.content


def test_a_local_source_stays_unnamed_unless_halfweight_made_it(downloaded, tmp_path, command):
    local, first, second = (
        shutil.copytree(downloaded, tmp_path / "secret-copy"),
        tmp_path / "first",
        tmp_path / "second",
    )
    command.output("prune", local, tmp_path / "output", *MAGNITUDE)
    card = ModelCard.load(tmp_path / "output" / "README.md")
    assert (card.data.base_model, card.data.license) == (None, "other")
    assert "secret" not in card.content

    command.output("prune", downloaded, first, *MAGNITUDE)
    command.output("quantize", first, second, "--values", "fp8", *SMALL)
    card = ModelCard.load(second / "README.md")
    assert card.data.base_model == "acme/tiny"
    assert card.data.tags == ["halfweight", "pruned", "quantized"]
    for fact in ("a local checkpoint that was made from [acme/tiny]", COMMIT, "the cost of the last step alone"):
        assert fact in card.text


def test_an_interrupted_measurement_leaves_a_card_that_says_so(tiny_model, tmp_path, command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(quality, "measure", interrupt)
    assert command.run("prune", tiny_model, tmp_path / "output", "--method", "magnitude").status != 0
    assert "The cost was not measured" in ModelCard.load(tmp_path / "output" / "README.md").text


def test_a_licence_that_was_not_carried_along_is_mentioned(downloaded, tmp_path, command):
    assert "no licence was carried along" in command.run("prune", downloaded, tmp_path / "output", *MAGNITUDE).err


def test_text_stays_text_and_paths_stay_out(tmp_path):
    licence = "<b>mine</b>\n---\n# [a](b)"
    (tmp_path / "README.md").write_text('---\nlicense: "<b>mine</b>\\n---\\n# [a](b)"\n---\n')
    output = tmp_path / "output"
    output.mkdir()
    Card(tmp_path, "distill", "Trained.", {"A|B": "`x`\n<y>", "Text": tmp_path / "secret.txt", "Unset": None}).write(
        output
    )
    card = ModelCard.load(output / "README.md")
    assert card.data.license == licence
    assert r"\<b\>mine\</b\> --- \# \[a\](b)" in card.text
    assert "| A\\|B | \\`x\\` \\<y\\> |\n| Text | a local file |\n\n" in card.text
    assert [path.name for path in output.iterdir()] == ["README.md"]
