import itertools
import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from halfweight import AsyncLLM
from halfweight.bench.load_generator import Latency
from halfweight.bench.traffic import chat_lengths, poisson_arrivals
from scripted import FAULT, ScriptedLLM
from serving import server_thread

WORKLOAD = ["--prompt-tokens", 20, "--new-tokens", 6]


def test_it_starts_a_server_of_its_own(command, tiny_model, device):
    options = ["--device", device, "--kv-cache-tokens", 1024, "--no-enable-prefix-caching"]
    report = command.json("bench", "serve", tiny_model, "--concurrency", "1,4", *WORKLOAD, *options)
    counts = [(run["concurrency"], run["requests"], run["failed"], run["output_tokens"]) for run in report["runs"]]
    assert counts == [(1, 4, 0, 24), (4, 16, 0, 96)]
    for run in report["runs"]:
        assert run["tokens_per_second"] == pytest.approx(run["output_tokens"] / run["seconds"])
        assert 0 < run["first_token_ms"]["p50"] <= run["request_ms"]["p99"] <= 1e3 * run["seconds"]


def test_it_loads_a_url_within_its_bounds(command, tiny_model):
    with server_thread(AsyncLLM(tiny_model, device="cpu"), api_key="sesame") as server:
        assert "401" in command.error("bench", "serve", "--url", server.url)
        bench = ["bench", "serve", "--url", f"{server.url}/v1/", "--api-key", "sesame", "--concurrency", 2]
        assert command.output(*bench, *WORKLOAD, "--requests", 5).splitlines()[-1].split()[:3] == ["2", "5", "0"]
        (run,) = command.json(*bench, *WORKLOAD, "--requests", 1_000_000, "--max-seconds", 0.05)["runs"]
        assert 0 < run["requests"] < 1000
        assert "context length" in command.error(*bench, "--prompt-tokens", 1000)


def test_requests_arrive_at_a_rate_and_runs_are_drawn_together(command, tiny_model, tmp_path):
    with server_thread(AsyncLLM(tiny_model, device="cpu")) as server:
        bench = ["bench", "serve", "--url", server.url, *WORKLOAD]
        report = command.json(*bench, "--rate", "50,400", "--requests", 12)
        for run in report["runs"]:
            assert (run["concurrency"], run["requests"], run["failed"], run["output_tokens"]) == (None, 12, 0, 72)
            assert run["seconds"] > next(itertools.islice(poisson_arrivals(run["rate"]), 11, None))
        (saved := tmp_path / "$other$.json").write_text(json.dumps(report), encoding="utf-16")
        chart = tmp_path / "chart.svg"
        table = command.output(*bench, "--rate", 0.001, "--max-seconds", 1, "--plot", chart, "--against", saved)
        assert table.splitlines()[-1].split()[:3] == ["0.001", "1", "0"]
        assert "other" in chart.read_text()


def test_traffic_is_the_same_every_time_and_as_described():
    lengths = list(itertools.islice(chat_lengths(), 4000))
    assert lengths[:10] == list(itertools.islice(chat_lengths(), 10))
    assert [statistics.fmean(each) for each in zip(*lengths, strict=True)] == pytest.approx([300, 230], rel=0.05)
    gaps = [later - earlier for earlier, later in itertools.pairwise(itertools.islice(poisson_arrivals(20), 4000))]
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((0.05, 0.05), rel=0.05)


def test_failed_requests_are_counted_and_not_timed(command, tiny_model):
    llm = ScriptedLLM(tiny_model)
    turns = iter([False, False, True])
    llm.engine.script = [66, lambda: next(turns) and llm.engine.fail()]
    with server_thread(llm) as server:
        (run,) = command.json("bench", "serve", "--url", server.url, "--concurrency", 1, *WORKLOAD)["runs"]
    assert (run["requests"], run["failed"], run["output_tokens"]) == (4, 3, 2)
    assert FAULT in run["first_error"]


def test_bad_options_are_named(command, tmp_path):
    assert "--url" in command.error("bench", "serve")
    assert "--concurrency" in command.error("bench", "serve", tmp_path, "--concurrency", 0)
    for options, message in [
        (["--rate", "nan"], "--rate is 'nan'"),
        (["--rate", 1, "--concurrency", 1], "one of --concurrency and --rate"),
        (["--lengths", "chat", "--new-tokens", 5], "leave out"),
        (["--against", tmp_path], "give --plot"),
        (["--against", tmp_path / "none.json", "--plot", tmp_path / "chart.png"], "none.json, which cannot be read"),
    ]:
        assert message in command.error("bench", "serve", tmp_path, *options)
    assert "config.json" in command.error("bench", "serve", tmp_path)


def test_percentiles_are_by_nearest_rank():
    assert Latency.of([number / 1000 for number in range(200, 0, -1)]) == Latency(100.5, 100, 180, 198, 200)
    assert Latency.of([]) is None


def test_the_serving_benchmark_runs(tiny_model):
    sizes = "--streams 3 --prompt-tokens 8 --new-tokens 8 --long-tokens 200 --prefix-tokens 128 --repeats 1"
    script = Path(__file__).parents[2] / "benchmarks" / "serving.py"
    arguments = [sys.executable, script, "--model", tiny_model, "--device", "cpu", *sizes.split()]
    report = json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)
    assert [row["streams"] for row in report["throughput"]] == [1, 3]
    assert report["prefix"]["cached_tokens"] == 128
    assert report["long_prompts"][0]["longest_wait_ms"] > 0
    assert report["structured"]["structured"]["output_tokens"] == 3 * 8
