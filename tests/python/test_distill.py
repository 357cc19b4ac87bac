"""`distill`, through the command, on models small enough to train in seconds."""

import functools
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers

from checkpoints import read_tensors, write_byte_tokenizer, write_hollow_model
from distilling import distill_in_two_processes, small_model
from halfweight import _native
from halfweight.distill import ranks, teacher_student, trainer

QUICK = ("--tokens", 6144, "--window", 64, "--device", "cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("source"))


def block_matrices(folder):
    return {name: tensor for name, tensor in read_tensors(folder).items() if "_proj" in name}


def share_of_zeros(matrices):
    return sum(int((m == 0).sum()) for m in matrices.values()) / sum(m.numel() for m in matrices.values())


def test_it_beats_one_shot_pruning_and_writes_an_ordinary_checkpoint(source, tmp_path, command, device):
    out, options = tmp_path / "out", ("--device", device)
    report = command.json("distill", source, out, "--tokens", 30000, "--window", 64, *options)
    pruned = command.json("prune", source, tmp_path / "pruned", "--method", "magnitude", *options)
    assert report["kl"] < 0.8 * pruned["kl"]
    assert report["kinds"].keys() == report["held_out_kl"].keys() == {"prose", "chat"}
    assert report["trained_tokens"] == pytest.approx(30000, abs=200)
    assert report["written_tokens"] == pytest.approx(10000, abs=200)

    matrices = block_matrices(out)
    assert share_of_zeros(matrices) == report["zeros"] / report["weights"] == pytest.approx(0.5, abs=0.002)
    shares = [float((matrix == 0).float().mean()) for matrix in matrices.values()]
    assert max(shares) - min(shares) > 0.1  # The zeros are shared by importance.
    ours, theirs = read_tensors(out), read_tensors(source)
    assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {n: (t.shape, t.dtype) for n, t in theirs.items()}
    assert sorted(path.name for path in out.iterdir()) == sorted(["README.md", *(p.name for p in source.iterdir())])
    assert (out / "config.json").read_bytes() == (source / "config.json").read_bytes()
    card = (out / "README.md").read_text()
    assert f"{report['kl']:.4f}" in card
    assert str(tmp_path) not in card
    assert not (tmp_path / "out.distilling").exists()


def test_a_pattern_is_exact(source, tmp_path, command, device):
    command.output("distill", source, tmp_path / "out", *QUICK, "--device", device, "--sparsity", "2:4", "--no-measure")
    for matrix in block_matrices(tmp_path / "out").values():
        assert ((matrix.view(-1, 4) != 0).sum(-1) == 2).all()


def test_a_pruned_model_is_improved_and_keeps_its_zeros(source, tmp_path, command):
    start, out = tmp_path / "pruned", tmp_path / "out"
    pruned = command.json("prune", source, start, "--method", "magnitude", "--device", "cpu")
    assert command.json("distill", source, out, *QUICK, "--tokens", 32000, "--start", start)["kl"] < 0.9 * pruned["kl"]
    after = block_matrices(out)
    assert all(torch.equal(matrix == 0, after[name] == 0) for name, matrix in block_matrices(start).items())

    assert "give the dense model as MODEL" in command.error("distill", start, tmp_path / "a", *QUICK)
    assert "already has 50%" in command.error("distill", source, tmp_path / "a", "--start", start, "--sparsity", 0.3)
    command.output("distill", source, tmp_path / "b", *QUICK, "--start", start, "--sparsity", 0.55, "--no-measure")
    assert share_of_zeros(block_matrices(tmp_path / "b")) == pytest.approx(0.55, abs=0.002)


def test_a_model_that_the_engine_cannot_run(tmp_path, command):
    """GPT-2 also stores its matrices transposed, so its groups of four run down the columns."""
    config = transformers.GPT2Config(
        vocab_size=300, n_embd=32, n_layer=2, n_head=2, n_positions=64, bos_token_id=0, eos_token_id=1
    )
    config.save_pretrained(source := tmp_path / "gpt2")
    torch.save(transformers.GPT2LMHeadModel(config).state_dict(), source / "pytorch_model.bin")
    write_byte_tokenizer(source)
    result = command.run("distill", source, tmp_path / "out", *QUICK, "--sparsity", "2:4")
    assert result.status == 0, result.err
    assert "transformers writes the training text" in result.err
    assert "halfweight serve" not in (tmp_path / "out" / "README.md").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for block in model.transformer.h:
        for layer in (block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj):
            assert ((layer.weight.T.reshape(-1, 4) != 0).sum(-1) == 2).all()


def test_a_weight_that_is_not_finite_is_named(source, tmp_path, command):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    model.model.layers[1].mlp.up_proj.weight.data[3, 5] = torch.nan
    model.save_pretrained(broken := tmp_path / "broken")
    result = command.run("distill", write_byte_tokenizer(broken), tmp_path / "out", *QUICK)
    assert result.status == 1
    assert "model.layers.1.mlp.up_proj.weight holds a NaN" in result.err.splitlines()[-1]


def test_experts_are_pruned_and_their_router_is_not(tmp_path, command):
    source = small_model(tmp_path / "mixtral", "mixtral", num_local_experts=4, num_experts_per_tok=2)
    command.output("distill", source, tmp_path / "out", *QUICK, "--sparsity", 0.2, "--no-measure")
    ours, theirs = read_tensors(tmp_path / "out"), read_tensors(source)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours if name.endswith(".gate.weight"))
    pruned = {name: tensor for name, tensor in ours.items() if "_proj" in name or "experts" in name}
    assert share_of_zeros(pruned) == pytest.approx(0.2, abs=0.002)


def test_untrained_tensors_keep_their_bits_when_training_has_another_type(tmp_path, command, monkeypatch):
    monkeypatch.setattr(ranks.Ranks, "dtype", torch.bfloat16)
    source = small_model(tmp_path / "half", dtype=torch.float16)
    command.output("distill", source, tmp_path / "out", *QUICK, "--tokens", 2048, "--sparsity", 0.1, "--no-measure")
    ours, theirs = read_tensors(tmp_path / "out"), read_tensors(source)
    assert {tensor.dtype for tensor in ours.values()} == {torch.float16}
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if "_proj" not in name)


def test_activations_that_do_not_fit_are_computed_twice(source, tmp_path, command, monkeypatch):
    learn = teacher_student.TeacherStudent.learn

    def cramped(self, *arguments):
        if not isinstance(self.student.model.layers[0].forward, functools.partial):
            raise torch.OutOfMemoryError
        return learn(self, *arguments)

    options = (*QUICK, "--tokens", 2048, "--sparsity", 0.2, "--no-measure")
    plain = command.json("distill", source, tmp_path / "plain", *options)
    monkeypatch.setattr(teacher_student.TeacherStudent, "learn", cramped)
    twice = command.json("distill", source, tmp_path / "twice", *options)
    assert twice["held_out_kl"] == pytest.approx(plain["held_out_kl"], rel=0.01)


def test_a_users_file_joins_the_text(source, tmp_path, command, text_file):
    report = command.json("distill", source, tmp_path / "out", *QUICK, "--calibration", text_file, "--no-measure")
    assert report["calibration_tokens"] == len(text_file.read_bytes().strip()) // 63 * 64  # Each row opens with <s>.


def test_a_budget_in_minutes_ends_at_the_full_sparsity(source, tmp_path, command):
    options = ("--window", 64, "--device", "cpu", "--sparsity", 0.3, "--no-measure")
    result = command.run("distill", source, tmp_path / "out", "--minutes", 0.02, *options)
    assert result.status == 0, result.err
    assert "100%: 30.0% zeros, held-out KL" in result.err
    assert share_of_zeros(block_matrices(tmp_path / "out")) == pytest.approx(0.3, abs=0.002)


def test_a_killed_run_resumes_from_its_checkpoint(source, tmp_path, command):
    arguments = ["distill", source, tmp_path / "out", *QUICK, "--no-measure"]
    program = (
        "import sys; from halfweight import cli; from halfweight.distill import trainer\n"
        "trainer.CHECKPOINT_SECONDS = (0, 0); cli.run(sys.argv[1:])"
    )
    record = tmp_path / "out.distilling" / "run.json"
    with subprocess.Popen([sys.executable, "-c", program, *map(str, arguments)], stderr=subprocess.DEVNULL) as process:
        while not record.exists() or json.loads(record.read_text())["state"]["progress"] < 0.3:
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(signal.SIGSTOP)
        assert "another run is writing" in command.error(*arguments)
        process.kill()
    saved = json.loads(record.read_text())["state"]

    assert "whose --sparsity was 0.5, not 0.6" in command.error(*arguments, "--sparsity", 0.6)
    result = command.run(*arguments, "--json")
    assert f"Resuming at {saved['progress']:.0%}" in result.err
    assert " 10%:" not in result.err
    assert json.loads(result.out)["trained_tokens"] == 6144
    assert share_of_zeros(block_matrices(tmp_path / "out")) == pytest.approx(0.5, abs=0.002)


def wreck_student(monkeypatch, passes, factor):
    """Multiplies the student's last matrix by `factor` before each of these passes."""
    learn, count = teacher_student.TeacherStudent.learn, iter(range(10**9))

    def wrecking(self, *arguments):
        if next(count) in passes:
            self.student.model.layers[-1].mlp.down_proj.weight.data.mul_(factor)
        return learn(self, *arguments)

    monkeypatch.setattr(teacher_student.TeacherStudent, "learn", wrecking)


@pytest.mark.parametrize(("factor", "interval"), [(torch.nan, 0.2), (torch.nan, 1e9), (-100, 0.2)])
def test_a_run_that_diverges_goes_back_with_a_lower_rate(source, tmp_path, command, monkeypatch, factor, interval):
    """It goes back to a checkpoint, or with the long interval to the start."""
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", (interval, interval))
    wreck_student(monkeypatch, {60}, factor)
    report = command.json("distill", source, tmp_path / "out", *QUICK, "--sparsity", 0.3)
    assert report["back_offs"] == 1
    assert report["zeros"] / report["weights"] == pytest.approx(0.3, abs=0.002)
    assert report["kl"] < 0.1


def test_a_run_that_keeps_diverging_writes_nothing(source, tmp_path, command, monkeypatch):
    wreck_student(monkeypatch, range(5, 10**9), torch.nan)
    result = command.run("distill", source, tmp_path / "out", *QUICK)
    assert result.status == 1
    assert "diverged 4 times" in result.err
    assert not (tmp_path / "out").exists()


def test_a_badly_hurt_model_is_no_success(tmp_path, command):
    source = small_model(tmp_path / "sharp", hidden_size=128)
    result = command.run("distill", source, tmp_path / "out", *QUICK, "--tokens", 2048, "--sparsity", 0.95)
    assert result.status == 1
    assert "badly hurt" in result.err
    assert not (tmp_path / "out").exists()
    (kept,) = (tmp_path / "out.distilling").glob("checkpoint-*")
    assert share_of_zeros(block_matrices(kept)) == pytest.approx(0.95, abs=0.002)


def test_too_little_memory_or_disk_is_said_first(source, tmp_path, command, monkeypatch):
    write_hollow_model(huge := tmp_path / "huge", hidden_size=8192, intermediate_size=16384, num_hidden_layers=4)
    write_byte_tokenizer(huge)
    with monkeypatch.context() as patch:
        patch.setattr(_native, "available_host_memory", lambda: 10**9)
        assert "of memory in each process, but 1.0 GB is free" in command.error("distill", huge, tmp_path / "a", *QUICK)
    full = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    assert "has 1.0 kB free" in command.error("distill", source, tmp_path / "a", *QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["huge"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--sparsity", 1), "between 0 and 1"),
        (("--sparsity", "4:2"), "0 < N < M"),
        (("--minutes", 1, "--tokens", 5), "two budgets"),
        (("--minutes", "nan"), "above 0"),
        (("--window", 100000), "context of 256"),
    ],
)
def test_bad_options(source, tmp_path, command, options, message):
    assert message in command.error("distill", source, tmp_path / "out", *options)
    assert not list(tmp_path.iterdir())


def test_folders_that_are_in_the_way_stay(source, tmp_path, command):
    assert "never overwritten" in command.error("distill", source, source, *QUICK)
    (tmp_path / "out.distilling").mkdir()
    (notes := tmp_path / "out.distilling" / "notes.txt").write_text("mine")
    assert "was not made by distill" in command.error("distill", source, tmp_path / "out", *QUICK)
    assert notes.read_text() == "mine"


def test_two_processes_share_a_run(tmp_path, command):
    """The 97 rows of the MLP do not divide evenly between them."""
    source, out = small_model(tmp_path / "source", intermediate_size=97, tie_word_embeddings=True), tmp_path / "out"
    report = distill_in_two_processes(source, out, *QUICK, "--tokens", 16000)
    assert report["processes"] == 2
    assert share_of_zeros(block_matrices(out)) == report["zeros"] / report["weights"] == pytest.approx(0.5, abs=0.01)
    alone = command.json("distill", source, tmp_path / "alone", *QUICK, "--tokens", 16000)
    assert report["kl"] == pytest.approx(alone["kl"], rel=0.3)
