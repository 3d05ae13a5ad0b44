"""Internal: moves buffers between ranks. Knows no framework and no study."""
