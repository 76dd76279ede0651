"""`kvshm`, but with nothing behind `hit_rate_by_size` and `missed_tokens`."""

from kvshm import _cli
from kvshm.server.status.miss_analysis import MissAnalysis

if __name__ == "__main__":
    MissAnalysis.looked_up = MissAnalysis.stored = lambda *_: None
    _cli.main()
