"""Requests sent by hand, with none of the client's checks."""

import contextlib

import msgspec
import zmq

from kvshm.shm_layout.key import KeySegment
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol import wire

PREFIX = b"kvshm" + bytes([m.VERSION])
BLOCK_BYTES = 64
NAMESPACE = m.Namespace(b"raw", 16, (m.Group(1, 0, (BLOCK_BYTES,)),))
REGISTER = m.Register("raw", "raw", "mapped", 0, (BLOCK_BYTES,))


class Raw(contextlib.ExitStack):
    """A socket, and a session that it has not registered."""

    def __init__(self, server):
        super().__init__()
        self.key = self.enter_context(contextlib.closing(KeySegment.open(server.epoch)))
        self.epoch, self.secret, self.session = (
            server.epoch,
            self.key.secret,
            self.key.lock_session(),
        )
        self.socket = self.enter_context(zmq.Context.instance().socket(zmq.DEALER))
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(server.url)
        self.last_id = 0

    def send(self, *bodies):
        """In one frame."""
        requests = [
            (number, self.epoch, self.secret, self.session, body)
            for number, body in enumerate(bodies, self.last_id + 1)
        ]
        self.last_id += len(bodies)
        self.socket.send(PREFIX + msgspec.msgpack.encode(requests))

    def receive_together(self):
        return wire.decode_replies(self.socket.recv())

    def receive(self):
        (reply,) = self.receive_together()
        return reply

    def ask(self, body):
        self.send(body)
        reply = self.receive()
        assert reply.id == self.last_id
        return reply.body

    def refusal(self, body):
        answer = self.ask(body)
        assert isinstance(answer, m.Refusal), answer
        return answer.reason


def keys(count):
    return b"".join(number.to_bytes(m.KEY_BYTES) for number in range(count))


def store(count):
    return m.Store(NAMESPACE, keys(count), [list(range(count))], count * NAMESPACE.chunk_tokens)


# One of each request that needs the secret.
GUARDED = [
    REGISTER,
    m.Describe(m.EngineReport("caching")),
    m.Probe(),
    m.Heartbeat(),
    m.Tally([(1, 16)], {"engine": 1}),
    m.Spared(1.0, 0.0, 0.0),
    m.Lookup(NAMESPACE, keys(1)),
    store(2),
    m.Announce(store(2)),
    m.Retain(NAMESPACE, keys(1), [m.Retention(1.0)]),
    m.EndRetention("a"),
    m.Retrieve(NAMESPACE, keys(1), [0]),
    m.Copy(store(2)),
    m.Commit(1),
    m.Release(1),
    m.Follow(0, 0, [(NAMESPACE, keys(1))]),
    m.Status(),
    m.Clear(),
    m.Unregister(),
]
