"""The accuracy bar that a model must meet: at every position of a prompt and of a decoded continuation, the distance
of our logits from transformers' float32 logits is at most twice that of transformers' own 16-bit logits.

Where two experts nearly tie, rounding may choose the other one. That moves the token's logits by far more than rounding
does, and through attention those of later tokens too. So transformers is made to take the experts that we took, which
are found from our logits, and every position of a mixture is then held to the same bar."""

import dataclasses
import itertools

import torch
import transformers

from checkpoints import VOCAB_SIZE, model_class
from halfweight import LLM, SamplingParams

BF16, FP16 = torch.bfloat16, torch.float16
BAR = 2
# Two router logits nearly tie within this many times the root mean square of what rounding does to a logit.
NEAR_TIE = 6
MOST_REROUTED_TOKENS = 0.1
# A wrong engine misses everywhere, and this keeps its test from taking long to fail.
MOST_TRIALS = 100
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


class Routing(torch.overrides.TorchFunctionMode):
    """Records what a model's routers choose, and overrules them at the places in `forced`. A place is the index of a
    router and that of a token. Routers differ in all else, but each calls `topk` once."""

    def __init__(self, forced):
        super().__init__()
        self.forced = forced
        self.logits = []
        self.experts = {}

    def __torch_function__(self, function, _types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function not in {torch.topk, torch.Tensor.topk}:
            return result
        scores, router, chosen = arguments[0], len(self.logits), result.indices
        for token in range(len(chosen)):
            if (router, token) in self.forced:
                chosen[token] = torch.tensor(self.forced[router, token])
            self.experts[router, token] = chosen[token].tolist()
        logits = scores.double().log() if (scores >= 0).all() else scores.double()  # Some rank after their softmax.
        self.logits.append(logits - logits.mean(dim=1, keepdim=True))
        return type(result)((scores.gather(1, chosen), chosen))


def forward(model, tokens, forced):
    """The logits after each token but the last, and the `Routing` that led to them."""
    with Routing(forced) as routing:
        return model(torch.tensor([tokens])).logits[0, :-1].double(), routing


def _distances(logits, others):
    # Log-probabilities are logits less a constant, which the standard deviation does not see.
    return (logits - others).std(dim=-1)


def _margins(exact, rounded):
    """For each router, the gap within which two logits nearly tie."""
    return [NEAR_TIE * (a - b).square().mean().sqrt() for a, b in zip(exact.logits, rounded.logits, strict=True)]


def _trials(model, tokens, forced, routing, margins, places=None):
    """Yields `forced` with other choices that rounding could explain, the latest first, and the logits of each."""
    if places is None:
        places = [(router, token) for token in reversed(range(len(tokens) - 1)) for router in range(len(margins))]
    for router, token in places:
        logits, experts = routing.logits[router][token], routing.experts[router, token]
        for chosen, rival in itertools.product(experts, set(range(len(logits))) - set(experts)):
            if logits[chosen] - logits[rival] < margins[router]:
                trial = forced | {(router, token): [rival if expert == chosen else expert for expert in experts]}
                result, after = forward(model, tokens, trial)
                yield trial, result
                # A swap moves the token's later routers, and may help only together with a near tie among those.
                later = [(other, token) for other in range(router + 1, len(margins))]
                yield from _trials(model, tokens, trial, after, margins, later)


@dataclasses.dataclass
class Comparison:
    ratios: torch.Tensor
    """For each position, our distance from float32 over that of transformers in 16 bits."""
    rerouted: dict
    """The places at which transformers was made to take other experts than its own, with those experts."""


def _compare_sequence(exact, rounded, tokens, ours):
    rerouted, trials = {}, 0
    while True:
        truth, routing = forward(exact, tokens, rerouted)
        theirs, their_routing = forward(rounded, tokens, routing.experts)
        distances, usual = _distances(ours, truth), _distances(theirs, truth)
        misses = (distances > BAR * usual).nonzero().flatten().tolist()
        if not misses:
            return Comparison(distances / usual, rerouted)
        # A swap is judged by all positions up to the first miss, and must remove a third of that one's squared error.
        miss, best = misses[0], None
        least = distances[: miss + 1].square().sum() - distances[miss] ** 2 / 3
        tried = _trials(exact, tokens[: miss + 2], rerouted, routing, _margins(routing, their_routing))
        for trial, logits in itertools.islice(tried, MOST_TRIALS - trials):
            trials += 1
            after = _distances(ours[: miss + 1], logits)
            if after.square().sum() < least:
                least, best = after.square().sum(), trial
                if after[miss] <= BAR * usual[miss]:
                    break
        if best is None:
            return Comparison(distances / usual, rerouted)
        rerouted = best


@torch.no_grad()
def compare(folder, dtype, runs):
    """A `Comparison` for each of the runs."""
    config = transformers.AutoConfig.from_pretrained(folder)
    exact, rounded = (
        model_class(config).from_pretrained(folder, dtype=kind, attn_implementation="eager")
        for kind in (torch.float32, dtype)
    )
    return [_compare_sequence(exact, rounded, tokens, ours) for tokens, ours in runs]


def distance_ratios(folder, dtype, runs):
    return torch.cat([each.ratios for each in compare(folder, dtype, runs)])


def assert_meets_the_bar(folder, dtype, runs):
    comparisons = compare(folder, dtype, runs)
    ratios = torch.cat([each.ratios for each in comparisons])
    misses = (~(ratios <= BAR)).nonzero().flatten().tolist()
    rerouted = [each.rerouted for each in comparisons]
    summary = f"{misses} of {len(ratios)} positions miss; the median ratio is {ratios.median():.2f}; {rerouted=}"
    assert not misses, summary
    assert sum(len({token for _, token in each}) for each in rerouted) <= MOST_REROUTED_TOKENS * len(ratios), summary
