from prunelab.probe.servers.client import locate  # noqa: F401
