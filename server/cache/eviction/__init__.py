"""Which entry goes when L1 is full. docs/eviction.md tells how the policies differ."""
