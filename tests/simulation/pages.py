"""One layer of one rank, in a model whose KV at each position is a number that tells its prefix."""

from dataclasses import dataclass

import numpy as np

from tests.simulation.configs import Layer
from tests.simulation.server import POISON

UNDRAFTED = POISON - 1  # where the drafter was skipped, and all that it wrote after reading that


@dataclass
class Pages:
    layer: Layer
    group: int
    words: np.ndarray  # [block, token, word]; a recurrent layer has one token
    tag: int  # added to each value, so that no layer or rank can pass for another that differs
    lookahead: int  # a drafter's KV depends on so many later tokens
    turn: int  # under context parallelism, this rank has the positions that leave this remainder
    turns: int

    def values(self, kv, end):
        """What this layer should hold for each position, were it all on one rank."""
        return kv[self.lookahead : end + self.lookahead] + self.tag

    def entry(self, kv, end, blocks):
        """The words of the last blocks before `end`, by block."""
        _, tokens, words = self.words.shape
        own = self.values(kv, end)[self.turn :: self.turns]
        return np.repeat(own[-blocks * tokens :], words).reshape(blocks, -1)

    def attend(self, table, values, start):
        """Write the values from `start` on, and say whether all that they depend on was right."""
        layer, words = self.layer, self.words
        if layer.kind == "ring":  # the tail of the block under way
            right = not start % layer.block_tokens or (words[table[0]] == values[start - 1]).all()
            words[table[0]] = values[-1]
            return right
        if layer.kind == "replayed":  # computed again after each hit, so there is nothing to check
            return True
        first = max(0, start - layer.window + 1) if layer.kind == "sliding" else 0
        old, new = self._own(first, start), self._own(start, len(values))
        found = words[self._places(table, old)]
        if layer.is_draft and (found == UNDRAFTED).any():
            words[self._places(table, new)] = UNDRAFTED
            return True
        words[self._places(table, new)] = values[new, None]
        return (found == values[old, None]).all()

    def project(self, table, values, start, queries):
        """As DFlash: each position's KV comes from the target alone, and skips a null block.

        The queries that follow leave KV of their own, which the next step overwrites.
        """
        room = len(table) * self.layer.block_tokens * self.turns
        values = np.append(values, [POISON] * queries)[:room]
        new = self._own(start, len(values))
        new = new[self._places(table, new)[0] != 0]
        self.words[self._places(table, new)] = values[new, None]

    def holds(self, table, values):
        """Whether all is right that a query after these values attends to."""
        first = max(0, len(values) - self.layer.window + 1) if self.layer.kind == "sliding" else 0
        old = self._own(first, len(values))
        return (self.words[self._places(table, old)] == values[old, None]).all()

    def fill(self, table, start, end, value):
        self.words[self._places(table, self._own(start, end))] = value

    def _own(self, start, end):
        return np.arange(start + (self.turn - start) % self.turns, end, self.turns)

    def _places(self, table, positions):
        blocks, offsets = np.divmod(positions // self.turns, self.layer.block_tokens)
        return table[blocks], offsets
