"""`distill --values int4`: its rounding, its optimizer, and whole runs on models small enough to train in seconds."""

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

from checkpoints import read_tensors
from distilling import distill_in_two_processes, small_model
from halfweight.distill import quantization, quantized_checkpoint, ranks, teacher_student, trainer
from halfweight.distill.anatomy import Matrix
from halfweight.distill.optimizer import LatentOptimizer
from halfweight.distill.settings import Recipe
from quantized_outputs import dequantized

QUICK = ("--values", "int4", "--tokens", 3072, "--window", 64, "--device", "cpu")


def fitted(weights):
    scales = torch.empty(*weights.shape[:-1], weights.shape[-1] // 32, 1)
    grids = quantization.Grids(scales, 32)
    quantization.fit(weights, torch.ones(weights.shape[-1]), grids, Recipe().clipping, quantization.squared_errors)
    return grids


def test_the_search_beats_the_grid_that_spans_the_weights(inference):
    weights = torch.randn(64, 128)
    groups = weights.view(64, 4, 32)
    spanning = quantization.Grids(groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8, 32)
    searched, plain = (
        quantization.squared_errors(weights, torch.ones(128), grids) for grids in (fitted(weights), spanning)
    )
    assert searched.sum() < 0.93 * plain.sum()


@given(st.integers(0, 1000), st.sampled_from([0, 1e-7, 1e-4, 0.02, 500]), st.sampled_from([0, 3]))
def test_a_checkpoints_latent_weights_round_to_the_model_in_any_type(seed, size, offset):
    latent = size * (torch.randn(8, 64, generator=torch.Generator().manual_seed(seed)) + offset)
    latent[:, ::5] = 0
    grids = fitted(latent)
    weights = quantization.rounded(latent, grids, torch.bfloat16)
    assert torch.equal(weights, quantization.rounded(latent, grids, torch.float32).bfloat16().float())
    stored = quantization.storable_latent(weights, (latent - weights).half(), grids)
    for dtype in (torch.bfloat16, torch.float16):
        assert torch.equal(grids.scales.to(dtype).float(), grids.scales)
        assert torch.equal(quantization.levels(stored.to(dtype), grids), quantization.levels(latent, grids))
    assert not stored[:, ::5].any()


@torch._dynamo.config.patch(specialize_int=True)
def test_steps_far_smaller_than_a_level_add_up_and_only_pruned_weights_stay_zero(device):
    """On a GPU, the optimizer is compiled, as it is in a long run."""
    holder = torch.nn.Module()
    values = torch.tensor([[-8, 7, 0, 0.25, 0.49, *[1] * 27]], dtype=torch.bfloat16, device=device)
    holder.weight = torch.nn.Parameter(values.clone())
    matrices, alone = [Matrix(holder, "weight", transposed=False)], ranks.Ranks(torch.device(device))
    compiled = torch.compile if device == "cuda" else lambda function, **_: function
    optimizer = LatentOptimizer(matrices, Recipe(momentum=0, clipping=0), None, alone, compiled, group_size=32)
    optimizer.fit_grids()
    optimizer.step(0)
    assert holder.weight[0, :5].tolist() == [-8, 7, 0, 0, 0]
    for _ in range(400):
        (-holder.weight.sum()).backward()
        optimizer.step(rate=5e-5 / values.float().square().mean().sqrt().item())  # A fifth of float16's gap at 0.3.
    assert holder.weight[0, :5].tolist() == [-8, 7, 0, 0, 1]
    assert optimizer.storable_latent(holder.weight)[0, 2:4].tolist() == pytest.approx([0, 0.27], abs=0.002)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("source"))


@pytest.fixture
def students(monkeypatch):
    """The student's matrices each time that its held-out KL was measured."""
    seen, measure = [], teacher_student.TeacherStudent.held_out_kl

    def recording(self, *arguments):
        seen.append(matrices({name: weight.to("cpu", copy=True) for name, weight in self.student.state_dict().items()}))
        return measure(self, *arguments)

    monkeypatch.setattr(teacher_student.TeacherStudent, "held_out_kl", recording)
    return seen


def matrices(tensors):
    return {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}


def assert_is_written(student, out):
    written = matrices(dequantized(out))
    torch.testing.assert_close({n: w.to(student[n].dtype) for n, w in written.items()}, student, rtol=0, atol=0)


def test_it_beats_rounding_and_writes_what_it_trained(source, tmp_path, command, device, students):
    out = tmp_path / "out"
    report = command.json("distill", source, out, *QUICK, "--tokens", 20000, "--device", device)
    rounded = command.json("eval", source, "--values", "int4", "--against", source, "--device", device)
    assert report["kl"] < 0.8 * rounded["kl"]
    assert report["group_size"] == 32
    assert report["zeros"] / report["weights"] < 0.2
    assert_is_written(students[-1], out)
    assert sorted(path.name for path in out.iterdir()) == sorted(["README.md", *(p.name for p in source.iterdir())])
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    card = ModelCard.load(out / "README.md")
    assert card.data.tags == ["halfweight", "quantized", "distilled"]
    assert "| Values | int4 in groups of 32 |" in card.text


def test_a_float16_model_that_is_trained_in_bfloat16_and_pruned_too(tmp_path, command, monkeypatch, students):
    monkeypatch.setattr(ranks.Ranks, "dtype", torch.bfloat16)
    source, out = small_model(tmp_path / "half", dtype=torch.float16, tie_word_embeddings=True), tmp_path / "out"
    printed = command.output("distill", source, out, *QUICK, "--sparsity", "3:4", "--no-measure")
    assert "zeros and int4 in groups of 32" in printed
    assert_is_written(students[-1], out)
    assert all(((matrix.view(-1, 4) != 0).sum(-1) <= 3).all() for matrix in students[-1].values())
    ours, theirs = read_tensors(out), read_tensors(source)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if "_proj" not in name)


@pytest.mark.parametrize("as_start", [False, True])
def test_a_pruned_model_keeps_its_zeros(source, tmp_path, command, as_start):
    pruned, out = tmp_path / "pruned", tmp_path / "out"
    command.output("prune", source, pruned, "--method", "magnitude", "--sparsity", 0.3, "--no-measure")
    command.output(
        "distill", *((source, out, "--start", pruned) if as_start else (pruned, out)), *QUICK, "--no-measure"
    )
    ours = dequantized(out)
    for name, matrix in matrices(read_tensors(pruned)).items():
        assert not ours[name][matrix == 0].any()
        assert (ours[name] == 0).float().mean() < 0.32


def test_a_run_resumes_with_the_model_that_it_had(source, tmp_path, command, monkeypatch, students):
    """It is stopped once in training, and once while it writes its output."""
    arguments = ("distill", source, tmp_path / "out", *QUICK, "--no-measure")
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", (0, 0))
    step, stepped_from = trainer.Trainer.step, []

    def step_until_half(self):
        stepped_from.append({n: w.clone() for n, w in matrices(self._trainee._models.student.state_dict()).items()})
        if len(stepped_from) == 6:
            monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", (1e9, 1e9))
            raise KeyboardInterrupt
        return step(self)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "step", step_until_half)
    assert command.run(*arguments).status != 0
    assert "whose --group-size was None, not 32" in command.error(*arguments, "--group-size", 32)
    with monkeypatch.context() as patch:
        patch.setattr(quantized_checkpoint, "Grids", interrupt)
        assert "Resuming at 10%" in command.run(*arguments).err
    torch.testing.assert_close(stepped_from[6], stepped_from[5], rtol=0, atol=0)
    assert not (tmp_path / "out").exists()
    trained = students[-1]
    assert "Resuming at 100%" in command.run(*arguments).err
    assert_is_written(trained, tmp_path / "out")


def test_a_run_that_diverges_goes_back(source, tmp_path, command, monkeypatch):
    learn, passes = teacher_student.TeacherStudent.learn, iter(range(10**9))

    def wrecking(self, *arguments):
        if next(passes) == 10:
            self.student.model.layers[-1].mlp.down_proj.weight.data.fill_(torch.nan)
        return learn(self, *arguments)

    monkeypatch.setattr(teacher_student.TeacherStudent, "learn", wrecking)
    report = command.json("distill", source, tmp_path / "out", *QUICK, "--no-measure")
    assert report["back_offs"] == 1
    assert max(report["held_out_kl"].values()) < 0.15


def test_two_processes_share_a_run(source, tmp_path):
    report = distill_in_two_processes(source, tmp_path / "out", *QUICK)
    ours = dequantized(tmp_path / "out")
    assert report["zeros"] == sum(int((matrix == 0).sum()) for matrix in matrices(ours).values())
    for name, matrix in matrices(read_tensors(source)).items():
        assert (ours[name] - matrix).norm() < 0.1 * matrix.float().norm()


def test_what_cannot_be_written_is_refused_first(source, tmp_path, command):
    def error(model, *options):
        message = command.error("distill", model, tmp_path / "out", *options)
        assert not list(tmp_path.glob("out*"))
        return message

    assert "give --values int4" in error(source, "--group-size", 32)
    assert "give 32" in error(source, *QUICK, "--group-size", 64)
    assert "100 columns" in error(small_model(tmp_path / "odd", intermediate_size=100), *QUICK)
    unknown = small_model(tmp_path / "experts", "phimoe", num_local_experts=2)
    assert "mixtures of experts that the engine runs" in error(unknown, *QUICK)
    transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2).save_pretrained(tmp_path / "gpt2")
    (tmp_path / "gpt2" / "model.safetensors").write_bytes((source / "model.safetensors").read_bytes())
    assert "Conv1D" in error(tmp_path / "gpt2", *QUICK)
