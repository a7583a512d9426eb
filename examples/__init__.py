"""Worked examples. Run them from the repository's root, with ``python -m``."""
