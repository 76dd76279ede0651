"""The shape of a model's KV: its cache groups, and each rank's part of them."""
