"""The rules inside `distill`: masks, the schedule, the optimizer and the guard."""

import functools
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from halfweight.distill.anatomy import Matrix, matrices_of
from halfweight.distill.guard import DivergenceGuard
from halfweight.distill.masking import kept_weights
from halfweight.distill.optimizer import LatentOptimizer
from halfweight.distill.ranks import Ranks
from halfweight.distill.schedule import LEAST_STEPS, Schedule, advanced, passes_in_a_step
from halfweight.distill.settings import Pattern, Recipe, Settings
from halfweight.distill.teacher_student import state_error


def visible(weights, threshold, *, pattern=None, transposed=False):
    weights = torch.as_tensor(weights, dtype=torch.float32)
    return weights * kept_weights(weights.square(), torch.tensor(threshold), pattern, transposed)


def test_a_pattern_protects_the_best_of_each_group_from_the_threshold():
    weights = [[1, 2, 3, 4, 5, 6, 7, 8]]
    assert visible(weights, 30.0).tolist() == [[0, 0, 0, 0, 0, 6, 7, 8]]
    assert visible(weights, 30.0, pattern=Pattern(2, 4)).tolist() == [[0, 0, 3, 4, 0, 6, 7, 8]]


@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=20),
    st.sampled_from([Pattern(2, 4), Pattern(1, 2), Pattern(3, 8)]),
    st.booleans(),
)
def test_a_whole_pattern_keeps_the_best_and_earliest_of_each_group(row, pattern, transposed):
    expected = []
    for first in range(0, len(row), pattern.group):
        group = row[first : first + pattern.group]
        best = sorted(range(len(group)), key=lambda i: -group[i])[: pattern.kept]
        expected += [value if i in best else 0 for i, value in enumerate(group)]
    weights = torch.tensor([row]).T if transposed else [row]
    assert visible(weights, torch.inf, pattern=pattern, transposed=transposed).flatten().tolist() == expected


@pytest.mark.parametrize(("sparsity", "last"), [(0.7, 0.7), (Pattern(2, 4), 1.0)])
def test_the_quantile_rises_from_the_first_sparsity_to_its_end(sparsity, last):
    schedule = Schedule(Settings(source=Path(), out=Path(), sparsity=sparsity), 576, first_sparsity=0.2)
    quantiles = [schedule.quantile(step / 100) for step in range(101)]
    assert quantiles == sorted(quantiles)
    assert 0.2 < quantiles[0] < 0.25
    assert quantiles[-1] == last


def peak_rate(width=576, step_tokens=16384, run_tokens=4e6):
    schedule = Schedule(Settings(source=Path(), out=Path()), width, 0)
    return schedule.rate(0.2, 100, step_tokens=step_tokens, run_tokens=run_tokens, back_offs=0)


def test_the_rate_falls_with_the_root_of_the_width_and_of_a_small_step():
    assert peak_rate() == peak_rate(step_tokens=65536) == Recipe().rate
    assert peak_rate(width=4 * 576) == peak_rate(step_tokens=4096) == Recipe().rate / 2


def test_the_rate_falls_with_the_length_of_a_run_unless_its_steps_grow_too():
    assert peak_rate(run_tokens=4e7) == pytest.approx(Recipe().rate / 2, rel=0.01)
    assert peak_rate(run_tokens=4e7, step_tokens=65536) == Recipe().rate
    assert peak_rate(run_tokens=100, step_tokens=1024) < Recipe().rate / 2


@pytest.mark.parametrize(
    ("pass_tokens", "run_passes", "passes"),
    [(4096, 300, 1), (4096, 1000, 2), (4096, 5000, 4), (4096, 30_000, 10), (32768, 1500, 1), (4096, 1e7, 32)],
)
def test_a_step_grows_to_the_tuned_size_and_further_in_a_long_run(pass_tokens, run_passes, passes):
    assert passes_in_a_step(1, pass_tokens, run_passes) == passes


def test_the_error_of_states_counts_a_huge_token_like_any_other():
    torch.manual_seed(0)
    theirs, noise = torch.randn(2, 50, 16), 0.1 * torch.randn(2, 50, 16)
    sizes = torch.ones(2, 50, 1)
    sizes[:, 0] = 1000
    assert state_error(theirs, theirs) == 0
    assert state_error(theirs + noise, theirs).item() == pytest.approx(0.01, rel=0.3)
    assert state_error((theirs + noise) * sizes, theirs * sizes).item() == pytest.approx(
        state_error(theirs + noise, theirs).item(), rel=1e-4
    )


def test_progress_follows_the_budget_but_never_leaps():
    assert advanced(0.5, used=1, left=99) == pytest.approx(0.505)
    assert advanced(0.0, used=1, left=-5) == 1 / LEAST_STEPS
    assert advanced(0.99, used=1, left=0) == 1


def with_optimizer(values, recipe, compiled=lambda function, **_: function):
    holder = torch.nn.Module()
    holder.weight = torch.nn.Parameter(values)
    matrices, ranks = [Matrix(holder, "weight", transposed=False)], Ranks(values.device)
    return holder.weight, LatentOptimizer(matrices, recipe, None, ranks, compiled)


@pytest.mark.parametrize("compiles", [False, True])
def test_steps_smaller_than_the_rounding_of_bfloat16_add_up(device, compiles):
    ones = torch.ones(4, 4, dtype=torch.bfloat16, device=device)
    weight, optimizer = with_optimizer(ones, Recipe(momentum=0), functools.partial(torch.compile, disable=not compiles))
    for _ in range(250):
        weight.sum().backward()
        optimizer.step(rate=2e-4)  # A twentieth of the gap between bfloat16's numbers below 1.
    assert weight.flatten().tolist() == pytest.approx([0.95] * 16, abs=0.004)


def noisy_steps(gradient_of, steps):
    """The typical distance that a matrix's weights move in each step, over the rate."""
    torch.manual_seed(0)
    weight, optimizer = with_optimizer(torch.randn(64, 96).sign(), Recipe())
    distances = []
    for step in range(steps):
        before = weight.detach().clone()
        (weight * gradient_of(step, 1e-4 * torch.randn(64, 96))).sum().backward()
        optimizer.step(rate=1e-3)
        distances.append(float((weight.detach() - before).abs().median()) / 1e-3)
    return distances


def test_one_huge_element_of_the_gradient_does_not_change_the_steps_of_the_others():
    outlier = torch.zeros(64, 96)
    outlier[3, 5] = 10.0
    plain, with_outlier = noisy_steps(lambda _, noise: noise, 60), noisy_steps(lambda _, noise: noise + outlier, 60)
    assert with_outlier[5:] == pytest.approx(plain[5:], rel=0.1)


def test_a_spike_neither_throws_the_weights_nor_stalls_them():
    distances = noisy_steps(lambda step, noise: noise * (1e6 if step == 100 else 1), 140)
    assert max(distances[100:]) < 2.5 * distances[99]
    assert min(distances[100:]) > 0.6 * distances[99]


def test_a_loss_that_rises_with_the_sparsity_is_no_divergence():
    guard = DivergenceGuard(None)
    for step in range(200):
        guard.note(min(step / 60, 1.5))
        assert not guard.has_diverged
    guard.note(9.0)
    assert not guard.is_calm
    assert not guard.has_diverged
    for _ in range(9):
        guard.note(9.0)
    assert guard.has_diverged


@pytest.mark.parametrize(("sparsity_a_step", "diverges"), [(0.05, False), (0.001, True)])
def test_a_loss_may_rise_quickly_only_while_the_sparsity_does(sparsity_a_step, diverges):
    guard = DivergenceGuard(usual_loss=0.1, sparsity=3 * sparsity_a_step)  # As when a run is resumed.
    for step in range(4, 16):
        guard.note(0.3 * step, sparsity_a_step * step)
    assert guard.has_diverged == diverges


@pytest.mark.parametrize("loss", [1.1, 8.0])
def test_a_lasting_jump_right_after_a_checkpoint_is_a_divergence(loss):
    guard = DivergenceGuard(usual_loss=0.15)
    for _ in range(10):
        guard.note(loss)
        assert not guard.is_calm
    assert guard.has_diverged


@pytest.mark.parametrize(("family", "transposed"), [("mixtral", False), ("llama4_text", True), ("gpt_oss", True)])
def test_the_inputs_of_experts_are_found(family, transposed):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    experts = [matrix for matrix in matrices_of(model) if matrix.weight.ndim == 3]
    assert {matrix.transposed for matrix in experts} == {transposed}
    assert {matrix.weight.shape[matrix.output_dimension] for matrix in experts} == {48, 32}
