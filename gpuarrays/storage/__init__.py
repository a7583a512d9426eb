"""From byte ranges of a file to buffers, on the host or on the device."""
