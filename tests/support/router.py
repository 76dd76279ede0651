"""A router's picture of one engine, made from its KV events by llm-d's rules."""


class Router:
    """It goes by tokens, and uses the engine's hashes only to find a parent or a removed block."""

    def __init__(self):
        self.events = []
        self._prefix_of, self._held = {}, set()

    def apply(self, event):
        self.events.append(event)
        if event["type"] == "AllBlocksCleared":
            self._held.clear()
        elif event["type"] == "BlockRemoved":
            for each in event["block_hashes"]:
                self._held.discard((event["medium"], self._prefix_of.get(each)))
        else:
            self._store(event)

    def blocks(self, medium="CPU"):
        """For each, the tokens up to its end."""
        return {prefix for held_in, prefix in self._held if held_in == medium}

    def _store(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        prefix = () if parent is None else self._prefix_of.get(parent)
        is_known = parent is None or any((it, prefix) in self._held for it in ("GPU", "CPU"))
        for number, each in enumerate(event["block_hashes"] if is_known else ()):
            prefix += tuple(event["token_ids"][number * size : (number + 1) * size])
            assert self._prefix_of.setdefault(each, prefix) == prefix, "one hash for two prefixes"
            assert event["medium"] != "CPU" or ("CPU", prefix) not in self._held, "announced twice"
            self._held.add((event["medium"], prefix))


def blocks_of(prompt, tokens, block_tokens):
    return {tuple(prompt[:end]) for end in range(block_tokens, tokens + 1, block_tokens)}
