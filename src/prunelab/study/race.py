from prunelab.study.search import Race  # noqa: F401
