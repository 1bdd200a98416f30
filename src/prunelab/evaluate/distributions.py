"""The dense model's next-token distributions in a small form, and another model's KL divergence from them.

The likeliest tokens are kept exactly. The rest, the tail, is kept as its total and a sample drawn by probability, which
estimates the tail's part of the divergence without bias. Lumping the tail instead would read a few percent too low.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

KEPT = 128
SAMPLED = 128
TIE = 1e-4  # log-probabilities closer than float32's noise name the same top token
ROUNDING = 1e-8  # float32 alone makes a divergence of this size
LEAST = 1e-30
LEAST_LOG = -80.0  # its exponential, and the inverse of that, fit float32


class Distributions(NamedTuple):
    """A row for each place in a reply."""

    tokens: Tensor  # the kept ones, likeliest first, and then the sampled ones
    log_probs: Tensor
    tail: Tensor  # the probability of all but the kept ones

    def rows(self, chosen: Tensor | slice) -> "Distributions":
        return Distributions(*(each[chosen] for each in self))

    @staticmethod
    def joined(parts: Sequence["Distributions"]) -> "Distributions":
        return Distributions(*(torch.cat(each) for each in zip(*parts, strict=True)))


class TokenGaps(NamedTuple):
    """A value for each place in a reply."""

    kl: Tensor
    variance: Tensor  # of `kl`, from the sampling of the tail
    unseen: Tensor  # the dense probability of the tokens that a server did not list
    top: Tensor  # the other model's likeliest token
    same_top: Tensor


def summarise(logits: Tensor, offsets: Tensor) -> Distributions:
    """`offsets`, in [0, 1), place each row's evenly spaced draws from its tail."""
    log_probs = logits.float().log_softmax(1)
    kept = log_probs.topk(min(KEPT, logits.shape[1])).indices
    below = log_probs.exp().scatter_(1, kept, 0).cumsum_(1)
    steps = (torch.arange(SAMPLED, device=logits.device) + 1 - offsets[:, None]) / SAMPLED
    sampled = torch.searchsorted(below, steps * below[:, -1:]).clamp_(max=logits.shape[1] - 1)
    tokens = torch.cat([kept, sampled], 1)
    return Distributions(tokens.int(), log_probs.gather(1, tokens).clamp_(min=LEAST_LOG), below[:, -1].clone())


def compare(dense: Distributions, logits: Tensor) -> TokenGaps:
    """With a model whose whole distribution is at hand."""
    log_probs, tokens = logits.float().log_softmax(1), dense.tokens.long()
    own, (best, top) = log_probs.gather(1, tokens).clamp_(min=-1e4), log_probs.max(1)
    tail = log_probs.exp_().scatter_(1, tokens[:, :-SAMPLED], 0).sum(1)
    return TokenGaps(*_divergence(dense, own, tail), torch.zeros_like(tail), top, own[:, 0] >= best - TIE)


def compare_listed(dense: Distributions, tokens: Tensor, log_probs: Tensor) -> TokenGaps:
    """With a model that lists only its likeliest `tokens`, best first; a short row is filled with -1 and -inf.

    What it does not list counts as one token, so the result reads low, but is close while `unseen` is small.
    """
    ordered, order = tokens.long().sort(1)
    places = torch.searchsorted(ordered, dense.tokens.long()).clamp_(max=tokens.shape[1] - 1)
    is_listed, listed = ordered.gather(1, places) == dense.tokens, log_probs.double().gather(1, order.gather(1, places))
    weights = torch.cat([dense.log_probs[:, :-SAMPLED].exp(), (dense.tail[:, None] / SAMPLED).expand(-1, SAMPLED)], 1)
    unseen = weights.masked_fill(is_listed, 0).sum(1)
    # A server's sum is too coarse to show less than float32's last digit.
    unlisted = (1 - log_probs.double().exp().sum(1)).clamp(min=1e-7)
    own = listed.where(is_listed, dense.log_probs + (unlisted / unseen.clamp(min=LEAST)).log()[:, None])
    tail = (1 - own[:, :-SAMPLED].exp().sum(1)).clamp(min=1e-7)
    same_top = is_listed[:, 0] & (listed[:, 0] >= log_probs[:, 0] - TIE)
    return TokenGaps(*_divergence(dense, own.float(), tail.float()), unseen, tokens[:, 0].long(), same_top)


def _divergence(dense: Distributions, own: Tensor, own_tail: Tensor) -> tuple[Tensor, Tensor]:
    """KL(dense ‖ other) and its variance, from the other's log-probabilities of the same tokens."""
    log_ratio = own - dense.log_probs
    kept, tails = log_ratio[:, :-SAMPLED], own_tail.clamp(min=LEAST).log() - dense.tail.clamp(min=LEAST).log()
    lumped = _excess(dense.log_probs[:, :-SAMPLED].exp(), kept).sum(1) + _excess(dense.tail, tails)
    # Within the tail the ratio has mean 1, so it serves as a control variate. This weight is the best one for a
    # log-normal ratio, and comes from the kept tokens alone, which keeps the estimate unbiased.
    spread, within = kept.var(1, keepdim=True).clamp(1e-12, 50), log_ratio[:, -SAMPLED:] - tails[:, None]
    terms = dense.tail[:, None] * (spread / spread.expm1() * within.clamp(max=30).expm1() - within)
    kl = lumped + terms.mean(1)
    is_rounding = kl.abs() < ROUNDING
    return kl.masked_fill(is_rounding, 0), (terms.var(1) / SAMPLED).masked_fill(is_rounding, 0)


def _excess(p: Tensor, log_ratio: Tensor) -> Tensor:
    """p log(p/q) + q - p. Over all tokens the last two cancel, and with them the first order of any rounding."""
    return p * (log_ratio.expm1() - log_ratio)
