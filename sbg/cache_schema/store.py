"""Reading and writing a cache's keys, in a folder or on S3, through Zarr's stores."""

import asyncio
import errno
import os
import shutil
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import LocalStore, ObjectStore

from sbg.core.errors import CacheError, pip_install

T = TypeVar("T")

_LONGEST_REQUEST, _LONGEST_SILENCE = "6h", "60s"
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EMLINK)


def as_buffer(data: bytes) -> Buffer:
    return default_buffer_prototype().buffer.from_bytes(data)


class Store:
    """Blocking access to one cache. Each key is written whole or not at all."""

    def __init__(self, location: str | Path) -> None:
        self.location = str(location).rstrip("/") or "/"
        self._folder = None if "://" in self.location else Path(location).absolute()
        self._remote_errors: tuple[type[Exception], ...] = ()
        if self._folder is None:
            # Any request may be slow. Only a read can distinguish a slow transfer from a stalled one.
            self._reading = self._open_s3(AWS_TIMEOUT=_LONGEST_REQUEST, AWS_READ_TIMEOUT=_LONGEST_SILENCE)
            self._writing = self._open_s3(AWS_TIMEOUT=_LONGEST_REQUEST)
        else:
            # A writable LocalStore creates its folder on first use, and a mistyped path must create none.
            self._reading = LocalStore(self._folder, read_only=True)
            self._writing = LocalStore(self._folder)

    def _open_s3(self, **timeouts: str) -> ZarrStore:
        if not self.location.startswith("s3://"):
            raise CacheError(
                f"{self.location}: sbg does not support this kind of address; "
                "give a folder or an s3:// address"
            )
        try:
            from obstore.exceptions import BaseError
            from obstore.store import S3Store
        except ImportError:
            raise CacheError(
                f"{self.location}: S3 needs the package obstore; run {pip_install('obstore')}"
            ) from None
        self._remote_errors = (BaseError,)
        # The timeouts are passed through the environment. As `client_options`, they would replace
        # everything that the environment sets, such as AWS_ALLOW_HTTP.
        added = {name: limit for name, limit in timeouts.items() if name not in os.environ}
        os.environ.update(added)
        try:
            return ObjectStore(S3Store.from_url(self.location))
        finally:
            for name in added:
                del os.environ[name]

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return sync(work)
        except self._remote_errors as error:
            cause = str(error).splitlines()[0]
            is_timeout = "timedout" in str(error).lower().replace(" ", "")
            fix = "check the address and the AWS_* variables"
            if is_timeout:
                fix = "the server did not answer in time, so check the connection and run the command again"
            raise CacheError(f"{self.location}: {cause}; {fix}") from None
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise CacheError(
                f"{self.location}: {error.strerror}; free some space and run the command again to finish"
            ) from None

    def get_many(self, keys: Iterable[str]) -> list[Buffer | None]:
        """Return the value of each key, or None for a key that does not exist."""

        async def get(key: str) -> Buffer | None:
            try:
                return await self._reading.get(key, default_buffer_prototype())
            except FileNotFoundError:
                return None

        return self._run(_together(map(get, keys)))

    def get(self, key: str) -> bytes | None:
        (value,) = self.get_many([key])
        return None if value is None else value.to_bytes()

    def put_many(self, values: Mapping[str, Buffer]) -> None:
        self._run(_together(self._writing.set(key, value) for key, value in values.items()))

    def put(self, key: str, data: bytes) -> None:
        self.put_many({key: as_buffer(data)})

    def put_if_absent(self, key: str, data: bytes) -> None:
        """Write `key` unless it exists. If several processes try at the same time, exactly one succeeds.

        In a folder, that guarantee needs hard links. On a mounted drive without hard links, this method can
        only check for the key and then write it.
        """
        try:
            self._run(self._writing.set_if_not_exists(key, as_buffer(data)))
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
            if self.get(key) is None:
                self.put(key, data)

    def children(self, prefix: str) -> list[str]:
        """Return the sorted names that are directly under `prefix`."""
        return sorted(self._run(_collect(self._reading.list_dir, prefix)))

    def keys_under(self, prefix: str) -> list[str]:
        return self._run(_collect(self._reading.list_prefix, f"{prefix}/"))

    def is_emptied(self, name: str) -> bool:
        """Return whether `name` is a deleted folder that an S3 server goes on listing for a while."""
        return (
            self._folder is None and not self._run(self._reading.exists(name)) and not self.keys_under(name)
        )

    def delete(self, key: str) -> None:
        self._run(self._writing.delete(key))

    def delete_folder(self, prefix: str) -> None:
        if self._folder is None:
            self._run(self._writing.delete_dir(prefix))
        else:
            # Another process may be clearing the same leftovers.
            shutil.rmtree(self._folder / prefix, ignore_errors=True)

    def free_bytes(self) -> int | None:
        """Return the free space on the cache's disk, or None for an object store."""
        if self._folder is None:
            return None
        return shutil.disk_usage(next(p for p in (self._folder, *self._folder.parents) if p.exists())).free


async def _together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but an error is raised only once no job is still writing."""
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    results = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results


async def _collect(listing: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    return [name async for name in listing(prefix)]
