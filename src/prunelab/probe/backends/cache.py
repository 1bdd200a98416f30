from prunelab.probe.backends.attention import TreeCache  # noqa: F401
