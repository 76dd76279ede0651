"""The second tier: a directory, a bucket or a Valkey behind L1. docs/l2.md describes it.

tier.py       the feature that plugs into the service
writer.py     copies committed entries to L2
reader.py     brings entries back into L1 while a lookup waits
deadline.py   how long that lookup waits
objects.py    an entry's name and bytes in L2
backend.py    what a back end must do; directory.py, bucket.py and valkey_store.py do it
schemes.py    which of them a URL names
"""
