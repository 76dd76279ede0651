"""What a rank tells its scheduler of its host, in an engine that may span several."""

from dataclasses import replace

from kvshm.connector.transfers import Transfers
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.hosts import Place, name_server
from kvshm.connector.vllm.keys.identity import identify
from kvshm.transport.protocol.address import Address


class PlaceReporter:
    """Each host has its own copy of the weights, and may have been started with its own flags.

    So the rank identifies both itself. Make this once the weights are loaded.
    """

    def __init__(self, config: manifest.Config, address: Address, weights: str) -> None:
        identities = identify(config, weights)
        identity = identities.given(b"")
        why_private = "" if identity.facts else identities.why_private
        self._place = Place(
            name_server(address),
            None,
            identity.digest,
            identities.but_for_weights.digest,
            why_private,
        )
        self._has_reported = False

    def take_news(self, transfers: Transfers | None) -> Place | None:
        """The rank's place, the first time and whenever its server has gone, come or restarted."""
        epoch = transfers.server_epoch if transfers else None
        if self._has_reported and epoch == self._place.epoch:
            return None
        self._place, self._has_reported = replace(self._place, epoch=epoch), True
        return self._place
