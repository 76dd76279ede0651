"""Identify the weights in a folder, in well under a second whatever their size.

Small files are hashed whole. A large one counts by samples of its content and by its size and its
modification and change times, so rewriting it is noticed even where no sample falls on the edit.
"""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

_SUFFIXES = {".bin", ".gguf", ".json", ".npz", ".pt", ".pth", ".py", ".safetensors", ".tensors"}
_PART_NUMBER = re.compile(r"-\d+-of-\d+")
_WHOLE_FILE_BYTES = 16 << 20
_WHOLE_TOTAL_BYTES = 128 << 20
_SAMPLES = 512  # over all the large files, since a cold disk pays for each
_SAMPLE_BYTES = 4096


class File(NamedTuple):
    path: Path
    size_bytes: int
    modified_ns: int
    changed_ns: int


def list_files(path: Path) -> list[File]:
    """The files that a loader would read. Raises OSError if there are none."""
    if path.is_file():  # it may be the first of several parts
        stem = _PART_NUMBER.sub("", path.name)
        paths = [p for p in path.parent.iterdir() if _PART_NUMBER.sub("", p.name) == stem]
    else:
        paths = [p for p in path.iterdir() if p.suffix in _SUFFIXES]
    files = []
    for file in sorted(filter(Path.is_file, paths)):
        stat = file.stat()
        changed_ns = max(stat.st_ctime_ns, file.lstat().st_ctime_ns)  # a link can be moved too
        files.append(File(file, stat.st_size, stat.st_mtime_ns, changed_ns))
    if not files:
        raise FileNotFoundError(f"no model files in {path}")
    return files


def changed_since(path: Path, time_ns: int) -> bool:
    """Whether the path may have led to other weights at that time."""
    path = path.absolute()
    if any(file.changed_ns > time_ns for file in list_files(path)):
        return True
    for part in (path, *path.parents):
        if part.is_symlink() and part.lstat().st_ctime_ns > time_ns:
            return True
    # Old files can arrive in a renamed folder. A rename stamps the folder and its parent, where a
    # new log file stamps the folder alone. Folders further up see new entries all the time, so
    # they count only if a new entry, which sets both of their times, is not the explanation.
    path = path.resolve()
    for folder in (path, *path.parents):
        stat = folder.stat()
        if min(stat.st_ctime_ns, folder.parent.stat().st_ctime_ns) > time_ns and (
            folder == path or stat.st_ctime_ns != stat.st_mtime_ns
        ):
            return True
    return False


def fingerprint(files: list[File]) -> str:
    digest, whole_bytes = hashlib.sha256(), 0
    large = []
    for file in files:
        digest.update(ascii((file.path.name, file.size_bytes)).encode())
        if file.size_bytes <= min(_WHOLE_FILE_BYTES, _WHOLE_TOTAL_BYTES - whole_bytes):
            whole_bytes += file.size_bytes
            digest.update(file.path.read_bytes())
        else:
            large.append(file)
    for file in large:
        digest.update(ascii((file.modified_ns, file.changed_ns)).encode())
        step = max(_SAMPLE_BYTES, file.size_bytes // max(2, _SAMPLES // len(large)))
        with open(file.path, "rb", buffering=0) as source:
            for offset in range(0, file.size_bytes, step):
                digest.update(os.pread(source.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
