"""The accuracy bar that a model must meet: at every position of a prompt and of a decoded continuation, the distance
of our logits from transformers' float32 logits is at most twice that of transformers' own 16-bit logits.

Where two experts nearly tie, rounding may choose the other one, which moves the logits there and a little at later
positions. So a mixture may miss the bar at a few positions, from a near tie on."""

import types

import torch
import transformers

from checkpoints import VOCAB_SIZE, model_class
from halfweight import LLM, SamplingParams

BF16, FP16 = torch.bfloat16, torch.float16
MOST_MISSES_OF_A_MIXTURE = 0.1
# Steps of 32 tokens split the longer prompt into chunks, and mix them with the other's decoding.
SMALL_ENGINE = {"kv_cache_tokens": 256, "max_num_seqs": 2, "max_num_batched_tokens": 32}
PROMPTS = [torch.randint(VOCAB_SIZE, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (3, 75)]


def run(folder, device, prompts=PROMPTS, new_tokens=20, **options):
    """For each prompt: its tokens with the continuation, and our log-probabilities after each but the last."""
    llm = LLM(folder, device=device, **SMALL_ENGINE, **options)
    params = SamplingParams(
        max_tokens=new_tokens, seed=0, ignore_eos=True, logprobs=-1, prompt_logprobs=-1, detokenize=False
    )
    runs = []
    for result in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params):
        (output,) = result.outputs
        assert len(output.token_ids) == new_tokens
        positions = result.prompt_logprobs[1:] + output.logprobs
        logprobs = [[position[token].logprob for token in range(llm.info.vocab_size)] for position in positions]
        runs.append((result.prompt_token_ids + output.token_ids, torch.tensor(logprobs)))
    return runs


@torch.no_grad()
def compare(folder, dtype, runs):
    """Two values for each position: our distance from float32 over that of transformers in `dtype`, and whether a miss
    there may come from a near tie of experts."""
    config = transformers.AutoConfig.from_pretrained(folder)
    chosen = getattr(config, "num_experts_per_tok", 0)
    exact, rounded = (
        model_class(config).from_pretrained(folder, dtype=kind, attn_implementation="eager")
        for kind in (torch.float32, dtype)
    )
    ratios, excused = [], []
    for tokens, ours in runs:
        truth, theirs = (_forward(model, tokens) for model in (exact, rounded))
        # Log-probabilities are logits less a constant, which the standard deviation does not see.
        ratios.append((ours - truth.logits).std(dim=1) / (theirs.logits - truth.logits).std(dim=1))
        ties = _near_ties(truth.routers, theirs.routers, chosen) if chosen else False
        excused.append(((ratios[-1] > 2) & ties).cumsum(0) > 0)
    return torch.cat(ratios), torch.cat(excused)


def _forward(model, tokens):
    """The logits after each token but the last, and the routers' logits for them as [layer, token, expert]."""
    routers = []

    def record(_module, _input, outputs):
        # Routers differ in the order of their outputs. Only the logits have a column for every expert.
        routers.append(max(outputs, key=lambda output: output.shape[-1])[:-1].double())

    hooks = [
        module.register_forward_hook(record) for module in model.modules() if type(module).__name__.endswith("Router")
    ]
    logits = model(torch.tensor([tokens])).logits[0, :-1].double()
    for hook in hooks:
        hook.remove()
    return types.SimpleNamespace(logits=logits, routers=torch.stack(routers) if routers else None)


def _near_ties(exact, rounded, chosen):
    """For each token, whether some router's last choice leads by so little that rounding could undo it."""
    best = exact.topk(chosen + 1).values
    usual_error = (rounded - exact).abs().flatten(1).median(dim=1, keepdim=True).values
    return (best[..., -2] - best[..., -1] < 6 * usual_error).any(dim=0)


def distance_ratios(folder, dtype, runs):
    return compare(folder, dtype, runs)[0]


def assert_meets_the_bar(folder, dtype, runs):
    ratios, excused = compare(folder, dtype, runs)
    misses = ~(ratios <= 2)
    summary = (
        f"positions {misses.nonzero().flatten().tolist()} of {len(ratios)}; the median ratio is {ratios.median():.2f}"
    )
    assert not (misses & ~excused).any(), summary
    assert misses.float().mean() <= MOST_MISSES_OF_A_MIXTURE, summary
