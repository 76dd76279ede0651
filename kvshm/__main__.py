"""`python -m kvshm`, which is the same as the `kvshm` command."""

from kvshm._cli import main

main()
