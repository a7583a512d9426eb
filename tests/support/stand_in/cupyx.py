from numpy import empty as empty_pinned

__all__ = ["empty_pinned"]
