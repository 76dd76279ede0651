"""`--keep-l1`: a pool that outlives its server. docs/memory-layout.md has the files and the rules.

keeper.py    claims the name, and adopts the pool or begins anew
legacy.py    reads what earlier servers left, and judges it
entries.py   keeps a record of each whole entry
notes.py     keeps the models' labels and the retentions
holds.py     keeps a record of each lease, and honours those of earlier servers
"""
