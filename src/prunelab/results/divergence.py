"""What a probe finds on prompts without answers."""

from statistics import fmean

from prunelab.results.base import Result


class FreeReply(Result):
    text: str
    ended: bool  # whether it ended by itself, within the budget of tokens
    loops: bool


class AlongReply(Result):
    """The pruned model's predictions when it is teacher-forced on the original model's reply."""

    kl: list[float]  # at each token
    same_top: int
    variance: float  # of the sum of `kl`, from storing a sample of each distribution's tail
    unseen: float  # the original's probability that a server's lists left out, summed over the tokens

    @property
    def mean_kl(self) -> float:
        return fmean(self.kl)


class ReplyRecord(Result):
    dense: FreeReply
    pruned: FreeReply
    departs: int | None  # after this many equal tokens; None if the replies are the same
    along: AlongReply | None

    @property
    def outcome(self) -> str:
        if self.departs is None:
            return "same"
        return "loops" if self.pruned.loops else "departs"

    @property
    def mean_kl(self) -> float | None:
        return self.along.mean_kl if self.along else None


class Divergence(Result):
    """None stands for what could not be measured, and in `first_divergence` for replies that are all the same."""

    prompts: int
    tokens: int | None  # in the original's replies that were read
    kl: float | None
    kl_p99: float | None
    kl_error: float | None  # three standard errors of `kl`, from how the original's distributions are stored
    kl_at_least: float | None  # in place of `kl`, where a server lists too few tokens
    unseen: float | None
    same_top: float | None
    same_reply: float
    first_divergence: float | None  # the median of `departs`
    looping: float
    unended: float
    dense_looping: float
    dense_unended: float
    intervals: dict[str, tuple[float, float]]  # 95%, over prompts
