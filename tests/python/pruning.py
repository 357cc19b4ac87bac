"""The papers' rules and perplexity stated in PyTorch, and a text and options to try them on."""

import math
import random

import pytest
import torch
import transformers

from checkpoints import read_tensors
from halfweight.corpus.calibration import sample_windows

WORDS = ["the", "river", "rises", "in", "hills", "north", "of", "a", "quiet", "town,", "1850.", "Café", "\n"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=400))
SMALL = ["--samples", 8, "--window", 64]
QUICK = [*SMALL, "--no-measure"]
MAGNITUDE = ["--method", "magnitude", "--no-measure"]


def file_windows(*arguments):
    return list(map(list, sample_windows(*arguments)))


def keep_best(scores, sparsity):
    """The mask of a share of each row, or of N:M."""
    if isinstance(sparsity, float):
        return scores.argsort(dim=1, stable=True).argsort(dim=1) >= int(scores.shape[1] * sparsity)
    kept, group = map(int, sparsity.split(":"))
    ranks = [part.argsort(dim=1, stable=True).argsort(dim=1) - part.shape[1] for part in scores.split(group, dim=1)]
    return torch.cat(ranks, dim=1) >= -kept


def wanda(weight, norms, sparsity):
    """Sun et al., arXiv 2306.11695."""
    return keep_best(weight.abs() * norms, sparsity)


def ria(weight, norms, sparsity):
    """Zhang et al., ICLR 2024."""
    size = weight.abs()
    scores = (size / size.sum(dim=0) + size / size.sum(dim=1, keepdim=True)) * norms.sqrt()
    return keep_best(scores.view(1, -1) if isinstance(sparsity, float) else scores, sparsity).view_as(weight)


@torch.no_grad()
def calibrated_layers(folder, windows, pruned):
    """Each block matrix's name, weights and inputs. Each block sees the output of the pruned blocks before it.

    Those are taken from `pruned`, since a near tie that falls the other way would change all that follows.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = {}

    def record(layer, arguments):
        inputs[layer] = arguments[0].flatten(0, -2)

    names = {module: name for name, module in model.named_modules()}
    for block in model.get_decoder().layers:
        layers = [layer for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
        hooks = [layer.register_forward_pre_hook(record) for layer in layers]
        model(torch.tensor(windows))
        for hook, layer in zip(hooks, layers, strict=True):
            hook.remove()
            name = f"{names[layer]}.weight"
            yield name, layer.weight.clone(), inputs[layer]
            layer.weight.copy_(pruned[name])


def calibrated_masks(folder, windows, sparsity, pruned, rule=wanda):
    layers = calibrated_layers(folder, windows, pruned)
    return {name: rule(weight, inputs.norm(dim=0), sparsity) & (weight != 0) for name, weight, inputs in layers}


def pruned_matrices(source, output):
    """Each block matrix before and after. Checks that pruning did nothing but write zeros into those."""
    before, after = read_tensors(source), read_tensors(output)
    assert before.keys() == after.keys()
    matrices = {name: (before[name], after[name]) for name in before if ".layers." in name and before[name].ndim == 2}
    for name, tensor in before.items():
        assert torch.equal(after[name], tensor * (after[name] != 0) if name in matrices else tensor), name
    return matrices


@torch.no_grad()
def reference_perplexity(folder, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(windows)
    return math.exp(model(ids, labels=ids).loss)


@torch.no_grad()
def reference_comparison(folder, source, passages):
    """The figures of `eval --against` in float32. A passage is its tokens and the index of the first scored one."""

    def logprobs(path):
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        return torch.cat([model(torch.tensor([ids])).logits[0, first - 1 : -1] for ids, first in passages]).log_softmax(
            1
        )

    ours, theirs = logprobs(folder), logprobs(source)
    targets = torch.tensor([token for ids, first in passages for token in ids[first:]])
    gaps = torch.minimum(*(-side.topk(2).values.diff() for side in (ours, theirs)))
    near_ties = float((gaps < 0.05).float().mean()) + 1e-6  # Rounding may decide these either way.
    return {
        "tokens": len(targets),
        "kl": pytest.approx(float(torch.kl_div(ours, theirs, log_target=True).sum(1).mean()), rel=0.02),
        "top1_agreement": pytest.approx(float((ours.argmax(1) == theirs.argmax(1)).float().mean()), abs=near_ties),
        "perplexity": pytest.approx(math.exp(torch.nn.functional.nll_loss(ours, targets)), rel=0.015),
        "source_perplexity": pytest.approx(math.exp(torch.nn.functional.nll_loss(theirs, targets)), rel=0.015),
    }
