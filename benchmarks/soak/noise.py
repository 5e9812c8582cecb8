"""How far transformers in BF16 is from itself in float32, on the soak's model. Rimuru takes no part.

Run it from the repository's root as `python -m benchmarks.soak.noise`. The soak's tolerances come from this.
"""

import copy
import functools

import torch

from benchmarks.soak.reference import ALTERNATIVES, RUN, Errors, local_model

_BATCHES, _TEXTS, _TOKENS = 50, 8, 256


@torch.inference_mode()
def token_errors(model, texts):
    """[text, token]"""
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():  # `to` would round the rotary frequencies as well
        weight.data = weight.data.bfloat16()
    exact, noisy = (each(texts, use_cache=False).logits.float().log_softmax(-1) for each in (model, rounded))
    return (noisy - exact).gather(-1, noisy.topk(ALTERNATIVES).indices).abs().amax(-1)


def main():
    model = local_model()
    torch.manual_seed(0)
    batches = torch.randint(model.config.vocab_size, (_BATCHES, _TEXTS, _TOKENS))
    errors = torch.cat([token_errors(model, texts) for texts in batches])
    worst = functools.reduce(Errors.joined, map(Errors.of, errors))
    print(
        f"Over {errors.numel():,} tokens, the error is {errors.mean():.3f} on average, at most "
        f"{worst.token:.3f} for one token, and at most {worst.run:.3f} over {RUN} in a row"
    )


if __name__ == "__main__":
    main()
