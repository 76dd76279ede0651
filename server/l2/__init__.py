"""The second tier: a directory or a bucket behind L1. docs/l2.md describes it.

    tier.py       the feature that plugs into the service, and the choice of a back end
    writer.py     copies committed entries to L2
    reader.py     brings entries back into L1 while a lookup waits
    objects.py    an entry's name and bytes in L2
    backend.py    what a back end must do; directory.py and bucket.py are the two there are

A new back end is a class with the methods of `Backend`, and a case in `tier.open_backend`.
"""
