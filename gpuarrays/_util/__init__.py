"""What every layer may use: settings, progress, lazy imports and per-process state."""
