"""How long a server may wait for L2 before it answers. Both sides go by this."""

GRACE_S = 0.5  # how far L2 may fall behind the engine's prefill, or be silent

# An engine's requests share L2, as they would share its compute. So one of them may take as long
# as this many of its prefills, if the others are arriving meanwhile.
MAX_PREFILLS = 8
