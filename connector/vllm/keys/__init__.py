"""Which engines may share KV: a digest of the weights and settings that it depends on."""
