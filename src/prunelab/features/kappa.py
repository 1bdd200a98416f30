from prunelab.features.classes import shape_of  # noqa: F401
