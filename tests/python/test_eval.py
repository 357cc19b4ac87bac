"""`eval` against transformers."""

import itertools

import pytest
import transformers

from checkpoints import CONTEXT
from halfweight import _native
from halfweight.base.native_options import fill
from halfweight.base.progress import no_progress
from halfweight.tokenizer import Tokenizer
from pruning import TEXT, reference_perplexity

PROSE = (
    "The lighthouse stands on a low ridge at the mouth of the river. It was built in 1871, after two ships had run "
    "aground in a single winter, and its lamp burned oil until the town was given electricity. The last keeper left "
    "in 1964. Today the tower is a museum, and visitors who climb its stairs can see the whole of the bay."
)


def cut(folder, text, window):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    return [tokens[i * window : (i + 1) * window] for i in range(len(tokens) // window)]


@pytest.mark.parametrize(
    ("options", "window", "count"),
    [
        ([], CONTEXT, None),
        (["--window", 100, "--max-windows", 7], 100, 7),
        (["--window", 64, "--kv-cache-tokens", 64], 64, None),
        (["--window", 2, "--max-model-len", 2, "--max-windows", 200], 2, 200),
    ],
    ids=["whole context", "first windows", "whole cache", "only last tokens"],
)
def test_it_agrees_with_transformers(tiny_model, text_file, command, device, options, window, count):
    windows = cut(tiny_model, TEXT, window)[:count]
    report = command.json("eval", tiny_model, "--text", text_file, "--device", device, *options)
    assert (report["windows"], report["window"], report["device"]) == (len(windows), window, device)
    assert report["tokens"] == len(windows) * (window - 1)
    assert report["perplexity"] == pytest.approx(reference_perplexity(tiny_model, windows), rel=0.005)


def test_it_agrees_with_transformers_on_a_real_model(real_model, text_file, command, device):
    text = " ".join([PROSE, TEXT[:600], PROSE.upper()])
    text_file.write_text(text, encoding="utf-8")
    report = command.json("eval", real_model, "--text", text_file, "--window", 128, "--device", device)
    assert report["perplexity"] == pytest.approx(
        reference_perplexity(real_model, cut(real_model, text, 128)), rel=0.005
    )


def test_a_short_text_is_one_window_unless_a_longer_one_is_asked_for(tiny_model, text_file, command):
    text_file.write_text("Just a line.")
    length = len(Tokenizer(tiny_model).encode("Just a line."))
    assert f"in 1 window of {length}" in command.output("eval", tiny_model, "--text", text_file)
    assert "lower --window" in command.error("eval", tiny_model, "--text", text_file, "--window", 64)
    text_file.write_text("")
    assert "too short" in command.error("eval", tiny_model, "--text", text_file)


def test_a_text_is_read_only_as_far_as_it_is_scored(tiny_model):
    def endless():
        for number in itertools.count():
            assert number < 40
            yield _native.Passage([5, 6, 7] * 3)

    options, engine = fill(_native.EvalOptions(), window=100, max_windows=3), _native.EngineOptions()
    report = _native.evaluate(tiny_model, endless(), options, engine, no_progress)
    windows = [([5, 6, 7] * 100)[start : start + 100] for start in (0, 100, 200)]
    assert report.perplexity == pytest.approx(reference_perplexity(tiny_model, windows), rel=0.01)


def test_something_to_score_is_asked_for(tiny_model, text_file, command):
    assert "--text FILE, --against SOURCE" in command.error("eval", tiny_model)
    assert "go with --against" in command.error("eval", tiny_model, "--text", text_file, "--source-dtype", "float16")


def test_a_window_past_the_context_is_refused(tiny_model, text_file, command):
    message = command.error("eval", tiny_model, "--text", text_file, "--window", CONTEXT + 1)
    assert f"context of {CONTEXT}" in message
