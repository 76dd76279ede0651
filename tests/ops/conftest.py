import socket

import pytest


@pytest.fixture
def nobody():
    """A port that stays ours, where nothing listens."""
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unheard.getsockname()[1]}"
