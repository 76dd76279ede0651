"""Tells the adaptive policy whether it does as well as LRU would, or should fall back to that."""

_ALLOWANCE = 0.003  # the share of each prompt that may be lost, so that it tries again in the end
# Keeping a prompt for longer loses others' hits first and pays later, so some loss is borne.
_STAKE_PROMPTS = 16
_STAKE_OF_POOL = 1 / 8
_USUAL_OF_PROMPTS = 256


class LruGuard:
    """Keeps a running balance of the policy's hits less LRU's.

    The policy is *behind* once it has lost more than a stake, and until it has won half of that
    back.
    """

    def __init__(self) -> None:
        self.is_behind = False
        self.lead_bytes = 0.0  # our hits less LRU's
        self._usual_bytes = 0.0  # of a prompt
        self._prompts = 0

    def count(self, asked_bytes: int, gained_bytes: int, pool_bytes: int) -> None:
        """Enter one prompt. `asked_bytes` is 0 if it has no entry to tell its size by."""
        if asked_bytes:
            self._prompts = min(self._prompts + 1, _USUAL_OF_PROMPTS)
            self._usual_bytes += (asked_bytes - self._usual_bytes) / self._prompts
        stake = _STAKE_PROMPTS * self._usual_bytes + _STAKE_OF_POOL * pool_bytes
        lead = self.lead_bytes + gained_bytes + _ALLOWANCE * self._usual_bytes
        self.lead_bytes = max(-1.5 * stake, min(lead, stake))  # the distant past does not count
        self.is_behind = lead < (-stake / 2 if self.is_behind else -stake)
