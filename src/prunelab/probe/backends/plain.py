from prunelab.probe.backends.readers import PlainReader  # noqa: F401
