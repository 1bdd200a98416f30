from prunelab.runs.destination import SingleFile  # noqa: F401
