"""The index of L1 and the rules for hits, leases and eviction. Nothing here does I/O."""
