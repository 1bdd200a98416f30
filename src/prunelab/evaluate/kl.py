"""KL divergence from the original model's predictions, which needs no labels.

There are three forms. `output_distance` is exact, and needs both whole distributions. `top_k_kl` needs only the
original's likeliest tokens, and counts the rest as one token, which reads a few percent too low. `sampled_kl` also
has a sample of that tail, drawn by probability, which estimates the tail's part without bias.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from prunelab.models.base import Output

TOP_TOKENS = 128
TAIL_SAMPLES = 128
TIE = 1e-4  # Log-probabilities closer than float32's noise name the same top token.
ROUNDING = 1e-8  # Rounding in float32 alone makes a divergence of this size.
EPSILON = 1e-30
MIN_LOG_PROB = -80.0  # Its exponential, and the inverse of that, fit float32.


def output_distance(output: Output, original: Tensor, pruned: Tensor) -> Tensor:
    """Return each row's KL divergence from the original's logits, or for embeddings its relative squared error."""
    if output == "vector":
        return (pruned - original).square().sum(-1) / original.square().sum(-1).mean().clamp(min=EPSILON)
    terms = functional.kl_div(pruned.log_softmax(-1), original.log_softmax(-1), reduction="none", log_target=True)
    return terms.sum(-1)


def top_k_kl(p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(p ‖ q) for each row, from both models' values for the same tokens. A token with p = 0 is padding."""
    p_rest = (1 - p.sum(-1)).clamp(min=1e-6)
    q_rest = (1 - log_q.exp().where(p > 0, 0).sum(-1)).clamp(min=1e-6)
    return (p.xlogy(p) - p * log_q).sum(-1) + p_rest * (p_rest / q_rest).log()


class SampledDistributions(NamedTuple):
    """The original's next-token distributions in a small form, with a row for each position in a reply."""

    tokens: Tensor  # The top tokens come first, in order, and then the samples of the tail.
    log_probs: Tensor
    tail: Tensor  # This is the probability of all but the top tokens.

    def rows(self, chosen: Tensor | slice) -> "SampledDistributions":
        return SampledDistributions(*(column[chosen] for column in self))

    @staticmethod
    def joined(parts: Sequence["SampledDistributions"]) -> "SampledDistributions":
        return SampledDistributions(*(torch.cat(columns) for columns in zip(*parts, strict=True)))


class TokenDivergence(NamedTuple):
    """Another model's divergence from the original, with a value for each position in a reply."""

    kl: Tensor
    variance: Tensor  # The sampling of the tail gives `kl` this variance.
    unseen: Tensor  # The original gives this probability to the tokens that a server did not list.
    top: Tensor  # This is the other model's likeliest token.
    same_top: Tensor


def sample_distributions(logits: Tensor, offsets: Tensor) -> SampledDistributions:
    """Keep each row's top tokens, and evenly spaced samples of its tail, which `offsets` in [0, 1) shift."""
    log_probs = logits.float().log_softmax(1)
    top = log_probs.topk(min(TOP_TOKENS, logits.shape[1])).indices
    cumulative = log_probs.exp().scatter_(1, top, 0).cumsum_(1)
    quantiles = (torch.arange(TAIL_SAMPLES, device=logits.device) + 1 - offsets[:, None]) / TAIL_SAMPLES
    sampled = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
    tokens = torch.cat([top, sampled], 1)
    return SampledDistributions(
        tokens.int(), log_probs.gather(1, tokens).clamp_(min=MIN_LOG_PROB), cumulative[:, -1].clone()
    )


def sample_listed(tokens: Tensor, log_probs: Tensor, offset: float) -> SampledDistributions:
    """Sample one position of a model that lists only its likeliest `tokens`. The listed tail stands for all of it."""
    sample = sample_distributions(log_probs[None], torch.tensor([offset]))
    own = log_probs[sample.tokens.long()].clamp(min=MIN_LOG_PROB)
    tail = (1 - own[:, :-TAIL_SAMPLES].exp().sum(1)).clamp(min=1e-7)
    return SampledDistributions(tokens[sample.tokens.long()].int(), own.float(), tail.float())


def sampled_kl(original: SampledDistributions, logits: Tensor) -> TokenDivergence:
    """Estimate the divergence of a model that gives its logits for the whole vocabulary."""
    log_probs = logits.float().log_softmax(1)
    tokens = original.tokens.long()
    log_q = log_probs.gather(1, tokens).clamp_(min=-1e4)
    best, top = log_probs.max(1)
    tail = log_probs.exp_().scatter_(1, tokens[:, :-TAIL_SAMPLES], 0).sum(1)
    return TokenDivergence(
        *_kl_and_variance(original, log_q, tail), torch.zeros_like(tail), top, log_q[:, 0] >= best - TIE
    )


def sampled_kl_of_listed(original: SampledDistributions, tokens: Tensor, log_probs: Tensor) -> TokenDivergence:
    """Estimate the divergence of a model that lists only its likeliest `tokens`, best first.

    A short row is filled with -1 and -inf. What the model does not list counts as one token, so the result reads low,
    but is close while `unseen` is small.
    """
    ordered, order = tokens.long().sort(1)
    indices = torch.searchsorted(ordered, original.tokens.long()).clamp_(max=tokens.shape[1] - 1)
    is_listed = ordered.gather(1, indices) == original.tokens
    listed = log_probs.double().gather(1, order.gather(1, indices))
    sample_weights = (original.tail[:, None] / TAIL_SAMPLES).expand(-1, TAIL_SAMPLES)
    weights = torch.cat([original.log_probs[:, :-TAIL_SAMPLES].exp(), sample_weights], 1)
    unseen = weights.masked_fill(is_listed, 0).sum(1)
    # A server's sum is too coarse to show less than float32's last digit.
    unlisted = (1 - log_probs.double().exp().sum(1)).clamp(min=1e-7)
    log_q = listed.where(is_listed, original.log_probs + (unlisted / unseen.clamp(min=EPSILON)).log()[:, None])
    tail = (1 - log_q[:, :-TAIL_SAMPLES].exp().sum(1)).clamp(min=1e-7)
    same_top = is_listed[:, 0] & (listed[:, 0] >= log_probs[:, 0] - TIE)
    return TokenDivergence(
        *_kl_and_variance(original, log_q.float(), tail.float()), unseen, tokens[:, 0].long(), same_top
    )


def _kl_and_variance(original: SampledDistributions, log_q: Tensor, q_tail: Tensor) -> tuple[Tensor, Tensor]:
    """Return KL(original ‖ q) and its variance, from q's log-probabilities of the same tokens."""
    log_ratio = log_q - original.log_probs
    top_ratio = log_ratio[:, :-TAIL_SAMPLES]
    tail_ratio = q_tail.clamp(min=EPSILON).log() - original.tail.clamp(min=EPSILON).log()
    top_terms = _kl_term(original.log_probs[:, :-TAIL_SAMPLES].exp(), top_ratio)
    lumped = top_terms.sum(1) + _kl_term(original.tail, tail_ratio)
    # Within the tail the ratio has mean 1, so it serves as a control variate. This weight is the best one for a
    # log-normal ratio, and comes from the top tokens alone, which keeps the estimate unbiased.
    spread = top_ratio.var(1, keepdim=True).clamp(1e-12, 50)
    within = log_ratio[:, -TAIL_SAMPLES:] - tail_ratio[:, None]
    terms = original.tail[:, None] * (spread / spread.expm1() * within.clamp(max=30).expm1() - within)
    kl = lumped + terms.mean(1)
    is_rounding = kl.abs() < ROUNDING
    return kl.masked_fill(is_rounding, 0), (terms.var(1) / TAIL_SAMPLES).masked_fill(is_rounding, 0)


def _kl_term(p: Tensor, log_ratio: Tensor) -> Tensor:
    """Return p log(p/q) + q - p. Over all tokens q and p cancel, and with them the first order of any rounding."""
    return p * (log_ratio.expm1() - log_ratio)
