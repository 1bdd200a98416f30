from prunelab.verdicts.illusion import judge_claims  # noqa: F401
