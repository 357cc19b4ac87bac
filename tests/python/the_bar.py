"""The accuracy bar that a model must meet: at every position of a prompt and of a decoded continuation, the distance
of our logits from transformers' float32 logits is at most twice that of transformers' own 16-bit logits."""

import torch
import transformers

from checkpoints import VOCAB_SIZE
from halfweight import LLM, SamplingParams

BF16, FP16 = torch.bfloat16, torch.float16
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
def distance_ratios(folder, dtype, runs):
    """At each position, our distance from float32 over that of transformers in `dtype`."""
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=kind, attn_implementation="eager")
        for kind in (torch.float32, dtype)
    )
    ratios = []
    for tokens, ours in runs:
        truth, theirs = (model(torch.tensor([tokens[:-1]])).logits[0].double() for model in (exact, rounded))
        # Log-probabilities are logits less a constant, which the standard deviation does not see.
        ratios.append((ours - truth).std(dim=1) / (theirs - truth).std(dim=1))
    return torch.cat(ratios)


def assert_meets_the_bar(folder, dtype, runs):
    ratios = distance_ratios(folder, dtype, runs)
    assert ratios.max() <= 2, f"position {ratios.argmax()} of {len(ratios)}; the median ratio is {ratios.median():.2f}"
