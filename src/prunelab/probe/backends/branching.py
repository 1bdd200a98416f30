from prunelab.probe.backends.readers import BranchingReader  # noqa: F401
