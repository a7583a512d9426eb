"""Finds objects, such as nuclei, and keeps those that touch apart.

Each function returns labels: integers with 0 for the background, and a number for each object. They
depend on neither the chunks nor the device.
"""

__all__: list[str] = []
