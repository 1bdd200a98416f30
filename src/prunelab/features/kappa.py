from prunelab.features.fusion import shape_of  # noqa: F401
