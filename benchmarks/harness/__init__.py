"""What the suites share: slides with known pixels, timing, checks, and the records of runs."""
