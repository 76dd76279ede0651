"""What vLLM's GPU runner does with one request's state in one recurrent layer.

The request's block table has a *column* for each block of tokens, and a spare one for each draft.
This follows `preprocess_mamba_align_fused_kernel` and `postprocess_mamba_fused_kernel` in vLLM's
`v1/worker/mamba_utils.py`. A state is one number here. The kernels shift a convolution's state
within its block, where this takes it from another column, which selects the same token.
"""


class RunningState:
    def __init__(self, pages, computed_tokens):
        self._words, self._block_tokens = pages.words, pages.layer.block_tokens
        self._column = (computed_tokens - 1) // self._block_tokens
        self._offset = 0  # from that column to the state after the last accepted token

    def forward(self, table, values, start, drafts):
        """Compute `values` from `start` on, and say whether the state before them was right."""
        self._copy_before_forward(table, (len(values) - 1) // self._block_tokens)
        before = self._words[table[self._column + self._offset]]
        is_right = not start or (before == values[start - 1]).all()
        for offset, value in enumerate(values[-1 - drafts :]):
            assert table[self._column + offset], "a state was written to the null block"
            self._words[table[self._column + offset]] = value
        return is_right

    def accept(self, accepted_drafts):
        self._offset = accepted_drafts

    def copy_after_sampling(self, table, computed_tokens):
        """Put the state at a block's edge into that block, if the accepted tokens have reached one.

        Return whether anything was copied.
        """
        blocks, past_edge = divmod(computed_tokens, self._block_tokens)
        if past_edge > self._offset:
            return False
        source, destination = self._column + self._offset - past_edge, blocks - 1
        self._words[table[destination]] = self._words[table[source]]
        if destination == self._column:
            self._offset = 0
        return source != destination

    def _copy_before_forward(self, table, column):
        if self._column not in (-1, column):
            self._words[table[column]] = self._words[table[self._column + self._offset]]
            self._offset = 0
        self._column = column
