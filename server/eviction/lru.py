from collections import OrderedDict

from kvshm.server.index import Entry, Policy, Use


class Lru(Policy):
    def __init__(self) -> None:
        self.order: OrderedDict[Entry, None] = OrderedDict()  # least recently used first

    def used(self, entries: list[Entry], use: Use | None) -> None:
        order = self.order
        for entry in entries:
            order[entry] = None
            order.move_to_end(entry)

    def removed(self, entry: Entry) -> None:
        self.order.pop(entry, None)

    def victim(self) -> Entry | None:
        for _ in range(len(self.order)):
            oldest = next(iter(self.order))
            if not oldest.leases and not oldest.first_child:
                return oldest
            self.order.move_to_end(oldest)  # in use, so recently used
        return None
