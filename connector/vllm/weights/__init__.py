"""Which weights a rank has in memory, and the calls that can change them.

hashing.py digests tensors, and layers.py finds those of a model. calls.py classifies a worker's
methods, wraps.py sees them called, and rank.py digests again when that is due. The scheduler's side
turns the ranks' reports into a namespace in scheduler/weights.py.
"""
