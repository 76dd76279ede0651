"""`kvshm`, but with nothing behind `hit_rate_by_size` and `missed_tokens`."""

from kvshm import _cli
from kvshm.server.status.miss_analysis import Reuse

if __name__ == "__main__":
    Reuse.looked_up = Reuse.stored = lambda *_: None
    _cli.main()
