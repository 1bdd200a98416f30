from prunelab.evaluate.divergence import Distributions, TokenGaps, compare_listed, summarise  # noqa: F401
