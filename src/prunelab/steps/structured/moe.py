from prunelab.steps.structured.experts import Routed

__all__ = ["Routed"]
