"""Made-up traffic for eviction policies. A prompt is a list of ids, one for each chunk."""

import heapq
import itertools
import random


class Traffic:
    """Each method gives so many prompts, of chunks that no earlier call has used."""

    def __init__(self, seed=0):
        self._random, self._ids = random.Random(seed), itertools.count()

    def loop(self, count):
        """150 prompts in turn."""
        return list(itertools.islice(itertools.cycle([self._new(8) for _ in range(150)]), count))

    def scan(self, count):
        """80 popular prompts, and every so often 300 that never return."""
        popular = [self._new(8) for _ in range(80)]
        return [
            self._new(8) if number // 300 % 2 else self._random.choice(popular)
            for number in range(count)
        ]

    def recent(self, count):
        """The more recent a prompt, the likelier its return. No policy can beat LRU here."""
        stack, prompts = [], []
        for _ in range(count):
            depth = int(self._random.expovariate(1 / 40))
            returns = depth < len(stack) and self._random.random() < 0.8
            prompts.append(stack.pop(depth) if returns else self._new(self._random.randint(1, 16)))
            stack.insert(0, prompts[-1])
        return prompts

    def documents(self, count):
        """Questions about 2,000 documents, whose popularity follows Zipf's law."""
        documents = [self._new(self._random.randint(2, 12)) for _ in range(2000)]
        weights = [1 / rank for rank in range(1, len(documents) + 1)]
        chosen = self._random.choices(documents, weights, k=count)
        return [document + self._new(self._random.randint(0, 14)) for document in chosen]

    def conversations(self, count, pause=100, second_turn=0.3, later_turn=0.8):
        """Behind one system prompt. The last two are the chances of one more turn."""
        system, due, prompts = self._new(3), [], []
        for now in range(count):
            if due and due[0][0] <= now:
                prompt = heapq.heappop(due)[1] + self._new(self._random.randint(0, 3))
                chance = later_turn
            else:
                prompt, chance = system + self._new(self._random.randint(1, 16)), second_turn
            prompts.append(prompt)
            if self._random.random() < chance:
                heapq.heappush(due, (now + pause * self._random.lognormvariate(0, 0.6), prompt))
        return prompts

    def reversal(self, count):
        """Midway, the turns that used to return stop, and those that did not start to."""
        return self.conversations(count // 2) + self.conversations(count // 2, 30, 0.9, 0.1)

    def loop_then_recent(self, count):
        """Midway, LRU goes from the worst order to the best."""
        return self.loop(count // 2) + self.recent(count // 2)

    def _new(self, chunks):
        return list(itertools.islice(self._ids, chunks))


WORKLOADS = [name for name in vars(Traffic) if not name.startswith("_")]
