"""Unit-length embeddings of column names and cell text.

Loading the embedder takes seconds, so it is deferred until the first cache miss. Names are also cached on disk.
Cell text is user data, and is cached only in memory.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from cachetools import LRUCache
from platformdirs import user_cache_path

from duckrt.common.files import write_atomically
from duckrt.common.parallel import map_parallel
from duckrt.model import embedder as embedder_backend
from duckrt.model.config import DEFAULT_EMBEDDER

# MiniLM reads 128 tokens, which are nearly always fewer characters than this.
MAX_CHARACTERS = 2000
MAX_BATCH_CHARACTERS = 4000
MAX_BATCH_STRINGS = 128
NAME_CACHE_SIZE = 20_000
TEXT_CACHE_SIZE = 50_000
UNIT_NORM_TOLERANCE = 1e-6


class _VectorCache:
    """A thread-safe LRU cache of embeddings, keyed by embedder fingerprint and string."""

    def __init__(self, max_size: int) -> None:
        self.vectors: LRUCache[tuple[str, str], np.ndarray] = LRUCache(max_size)
        self._claimed_keys: set[tuple[str, str]] = set()  # of the strings that a thread is embedding
        self._lock = threading.Condition()

    def get_vectors(self, fingerprint: str, strings: Sequence[str]) -> dict[str, np.ndarray]:
        with self._lock:
            keys = ((fingerprint, string) for string in dict.fromkeys(strings))
            return {key[1]: self.vectors[key] for key in keys if key in self.vectors}

    def add_vector(self, fingerprint: str, string: str, vector: np.ndarray) -> None:
        with self._lock:
            self.vectors[fingerprint, string] = vector.copy()  # a view would keep its whole batch in memory

    @contextlib.contextmanager
    def claim_strings(self, fingerprint: str, strings: Sequence[str]) -> Iterator[list[str]]:
        """Yield the `strings` that are neither cached nor claimed by another thread."""
        with self._lock:
            keys = {key for string in strings if (key := (fingerprint, string)) not in self.vectors}
            keys -= self._claimed_keys
            self._claimed_keys |= keys
        try:
            yield [string for string in strings if (fingerprint, string) in keys]
        finally:
            with self._lock:
                self._claimed_keys -= keys
                self._lock.notify_all()

    def wait_for_claims(self, fingerprint: str, strings: Sequence[str]) -> None:
        keys = {(fingerprint, string) for string in strings}
        with self._lock:
            self._lock.wait_for(lambda: self._claimed_keys.isdisjoint(keys))


_name_cache = _VectorCache(NAME_CACHE_SIZE)
_text_cache = _VectorCache(TEXT_CACHE_SIZE)


def embed_names(strings: Sequence[str], embedder: str = DEFAULT_EMBEDDER) -> np.ndarray:
    """Return [strings, d_text] float32, from the memory cache, the disk cache or the embedder."""
    fingerprint = embedder_backend.get_fingerprint(embedder)
    names = [string[:MAX_CHARACTERS] for string in strings]
    vectors = _name_cache.get_vectors(fingerprint, names)
    for name in dict.fromkeys(names):
        if name not in vectors and (vector := _read_vector(_get_vector_path(fingerprint, name))) is not None:
            vectors[name] = vector
            _name_cache.add_vector(fingerprint, name, vector)

    def write_vectors(batch: list[str]) -> None:
        with contextlib.suppress(OSError):  # an unwritable cache only costs time
            for name in batch:
                write_atomically(_get_vector_path(fingerprint, name), vectors[name].astype("<f4").tobytes())

    _add_missing_vectors(vectors, names, _name_cache, embedder, write_vectors)
    return _stack_vectors(names, vectors, embedder)


def embed_texts(
    strings: Sequence[str],
    embedder: str = DEFAULT_EMBEDDER,
    on_batch: Callable[[int], None] = lambda completed_count: None,
) -> np.ndarray:
    """Return [strings, d_text] float32.

    `on_batch` receives the number of distinct strings completed so far, and can raise to cancel.
    """
    fingerprint = embedder_backend.get_fingerprint(embedder)
    texts = [string[:MAX_CHARACTERS] for string in strings]
    vectors = _text_cache.get_vectors(fingerprint, texts)
    _add_missing_vectors(vectors, texts, _text_cache, embedder, lambda batch: on_batch(len(vectors)))
    return _stack_vectors(texts, vectors, embedder)


def _add_missing_vectors(
    vectors: dict[str, np.ndarray],
    strings: list[str],
    cache: _VectorCache,
    embedder: str,
    on_batch: Callable[[list[str]], None],
) -> None:
    """Embed the `strings` that `vectors` lacks, in parallel. Tasks that need the same strings share the work."""

    def embed_unclaimed(fingerprint: str, batch: list[str]) -> None:
        with cache.claim_strings(fingerprint, batch) as claimed:
            if claimed:
                for string, vector in zip(claimed, embedder_backend.embed_batch(claimed, embedder), strict=True):
                    vectors[string] = vector
                    cache.add_vector(fingerprint, string, vector)
                on_batch(claimed)

    # A string is missing again if the thread that claimed it has failed, or if the cache has evicted it.
    while missing := [string for string in dict.fromkeys(strings) if string not in vectors]:
        fingerprint = embedder_backend.get_fingerprint(embedder)
        map_parallel(partial(embed_unclaimed, fingerprint), _split_into_batches(missing))
        cache.wait_for_claims(fingerprint, missing)
        vectors.update(cache.get_vectors(fingerprint, missing))


def get_cache_directory() -> Path:
    """Return DUCKRT_CACHE, or the directory `duckrt` in the platform's user cache directory."""
    if directory := os.environ.get("DUCKRT_CACHE"):
        return Path(os.path.expanduser(directory))
    # Without these arguments, the path on Windows would be duckrt\duckrt\Cache.
    return user_cache_path("duckrt", appauthor=False, opinion=False)


def _get_vector_path(fingerprint: str, name: str) -> Path:
    # One file for each name needs no lock: concurrent processes write the same vector.
    digest = hashlib.sha256(repr((fingerprint, name)).encode()).hexdigest()
    return get_cache_directory() / "names" / f"{digest[:32]}.f32"


def _read_vector(path: Path) -> np.ndarray | None:
    try:
        vector = np.frombuffer(path.read_bytes(), "<f4")
    except (OSError, ValueError):
        return None
    # A corrupt or truncated vector no longer has unit length.
    return vector if abs(np.linalg.norm(vector.astype(np.float64)) - 1) < UNIT_NORM_TOLERANCE else None


def _split_into_batches(strings: list[str]) -> list[list[str]]:
    """Group strings of similar length, which minimizes padding and bounds the duration of a batch."""
    batches: list[list[str]] = []
    for string in sorted(strings, key=len):
        max_batch_size = min(MAX_BATCH_STRINGS, MAX_BATCH_CHARACTERS // max(len(string), 1))
        if not batches or len(batches[-1]) >= max_batch_size:
            batches.append([])
        batches[-1].append(string)
    return batches


def _stack_vectors(strings: list[str], vectors: dict[str, np.ndarray], embedder: str) -> np.ndarray:
    if not strings:
        return np.empty((0, embedder_backend.get_embedding_width(embedder)), np.float32)
    return np.array([vectors[string] for string in strings], dtype=np.float32)
