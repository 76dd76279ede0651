"""Never change these bytes: users' L2 objects are named by them."""

import pytest

from kvshm.server.cache.keys import entry_key, key_prefixes
from kvshm.transport.protocol.messages import Group, Namespace

HYBRID = Group(16, 0, (127, 128)), Group(8, 2, (65535, 1 << 32)), Group(1, 1, (1 << 48, 0))


@pytest.mark.parametrize(
    ("identity", "chunk_tokens", "groups", "last_prefix"),
    [
        (b"", 1, (Group(1, 0, (0,)),), "6e5688942110a64b2c12fcb3aab300"),
        (bytes(range(32)), 256, (Group(16, 0, (2 << 20,)),), "9f11e04861d11df3b4f16065045400"),
        (b"hybrid", 1 << 20, HYBRID, "fbfce511d4244d551be8c51fa35702"),
        (bytes(64), 4, (Group(1, 0, (64,) * 16),) * 16, "67d032f1f5dba91fd5f439523fff0f"),
    ],
)
def test_keys_are_those_of_release_0_1_0(identity, chunk_tokens, groups, last_prefix):
    prefix = key_prefixes(Namespace(identity, chunk_tokens, groups))[-1]
    assert entry_key(prefix, bytes(range(48)), 1).hex() == last_prefix + bytes(range(16, 32)).hex()


def test_a_new_field_of_the_message_changes_no_key():
    class Later(Namespace, frozen=True):
        label: str = "new"

    assert key_prefixes(Later(b"", 1, HYBRID)) == key_prefixes(Namespace(b"", 1, HYBRID))
