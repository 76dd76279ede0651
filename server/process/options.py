"""The server's options as people type them, for `kvshm server` and `kvshm.serve` alike."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kvshm.server.config import Config
from kvshm.server.process.logs import LEVELS
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.address import DEFAULT_HTTP_PORT, DEFAULT_PORT, Address

_SIZE = re.compile(r"(?i)(.*?)\s*(?:([kmgt])(?:i?b|i)?)?")
_GIB_PER_UNIT = {"k": 1 / (1 << 20), "m": 1 / 1024, "g": 1, "t": 1024}


def parse_size_gb(value: object, flag: str) -> float:
    """Parse a size into GiB. Every unit is a power of 1024, so `20GB` is the same as `20`."""
    if match := _SIZE.fullmatch(str(value).strip()):
        with contextlib.suppress(ValueError):
            number, unit = float(match[1]), (match[2] or "g").lower()
            if not number < 0:  # NaN passes, and `Config` refuses it
                return number * _GIB_PER_UNIT[unit]
    raise Error(f"{flag} is {value!r}; give a number of GiB, or a size such as 20GB or 512MiB")


def _number(value: object, flag: str) -> float:
    try:
        return float(str(value))
    except ValueError:
        raise Error(f"{flag} is {value!r}; give a number") from None


def _count(value: object, flag: str) -> int:
    number = _number(value, flag)
    if not number.is_integer():
        raise Error(f"{flag} is {value!r}; give a whole number")
    return int(number)


def _text(value: object, flag: str) -> str:
    return str(value)


# Each option's field in `Config`. One that needs another comes after it.
_FIELDS: dict[str, tuple[str, Callable[[object, str], Any]]] = {
    "l1_size_gb": ("l1_size_gb", parse_size_gb),
    "chunk_size": ("chunk_size", _count),
    "eviction_policy": ("eviction_policy", _text),
    "eviction_trigger_watermark": ("watermark", _number),
    "retained_share": ("retained_share", _number),
    "keep_l1": ("keep_l1", _text),
    "shm_group": ("shm_group", _text),
    "l2": ("l2_url", _text),
    "l2_size_gb": ("l2_size_gb", parse_size_gb),
    "l2_deadline_s": ("l2_deadline_s", _number),
}


class Options:
    """Parses the options into a `Config`. It collects the faults, so that one start reports all."""

    def __init__(self, given: Mapping[str, object], is_size_given: bool) -> None:
        self.config = Config(l1_size_gb=1.0, is_size_given=is_size_given)
        self.log_level = "info"
        self.notices: list[str] = []
        self.faults: list[str] = []
        for name, (field, parse) in _FIELDS.items():
            if given.get(name) is not None:
                with self._noting_faults():
                    self._set(**{field: parse(given[name], flag_of(name))})
        with self._noting_faults():
            self._set(address=self._address(given, "", DEFAULT_PORT))
        with self._noting_faults():
            if _count(given["http_port"], "--http-port"):
                self._set(http_address=self._address(given, "http_", DEFAULT_HTTP_PORT))
        with self._noting_faults():
            self.log_level = _level(given["log_level"])
        if not self.config.l2_url and self.config.l2_deadline_s is not None:
            self.notices.append("--l2-deadline-s has no effect without --l2")

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.faults.append(str(error))

    def _set(self, **field: Any) -> None:
        config = dataclasses.replace(self.config, **field)
        _ = config.gid  # looks the group up
        self.config = config

    def _address(self, given: Mapping[str, object], prefix: str, default_port: int) -> Address:
        host_flag, port_flag = flag_of(f"{prefix}host"), flag_of(f"{prefix}port")
        port = _count(given[f"{prefix}port"], port_flag)
        try:
            address = Address.parse(str(given[f"{prefix}host"]), port)
        except Error as error:
            raise Error(f"{host_flag} and {port_flag}: {error}") from None
        if address.path and prefix:
            raise Error(f"{host_flag} cannot be a Unix socket; give an address such as 127.0.0.1")
        if port not in (0, default_port, address.port):
            if not address.path:
                raise Error(
                    f"{host_flag} names port {address.port} and {port_flag} {port}; give only one"
                )
            self.notices.append(f"{port_flag} has no effect on a Unix socket")
        return address


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _level(value: object) -> str:
    name = str(value).strip().lower()
    if name == "warn":
        return "warning"
    if name not in LEVELS:
        raise Error(f"--log-level is {value!r}; choose one of {', '.join(LEVELS)}")
    return name
