"""`--keep-l1`: a pool that outlives its server.

docs/contributing/memory-layout.md has the files and the rules.

The index is in the server's own memory, so all that a later server must know is also written to
files of records beside the pool.

    keeper.py              claims the pool's name, and adopts the pool or begins anew
    recovery.py            reads and checks what earlier servers left
    resizing.py            gives the pool another size
    entry_records.py       records each whole entry
    annotation_records.py  records the chunk size, the models' labels and the retentions
    lease_records.py       records each lease, and honours those of earlier servers
"""
