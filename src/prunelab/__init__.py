"""prunelab"""
__version__ = "0.1.0"
