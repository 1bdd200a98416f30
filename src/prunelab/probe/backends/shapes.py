from prunelab.probe.backends.attention import ExactShapes, FixedShapes  # noqa: F401
