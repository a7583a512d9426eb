"""Looking at slides and lazy arrays."""
