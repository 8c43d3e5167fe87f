"""A Dask cluster, as the little that the analyses need of one."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client
from distributed.client import ClosedClientError

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError

_CONNECT_SECONDS = 10.0
_SECONDS_BETWEEN_ROLL_CALLS = 0.5


class Cluster:
    """Runs functions on the workers. Dask itself runs again what a dead worker held.

    Attributes:
        gone: Once the cluster can do no more work, a sentence that says why.
    """

    def __init__(self, client: Client) -> None:
        if client.status != "running":
            raise InputError("The Dask client is closed. Make a new one, or drop `scheduler`.")
        self._client, self._counted = client, time.monotonic()
        self.gone: str | None = None
        self._executor = client.get_executor(pure=False)
        self.threads: int = sum(client.nthreads().values())
        if not self.threads:
            raise InputError("The Dask scheduler has no workers. Run `dask worker ADDRESS`.")

    def share(self, value: object) -> object:
        """Return a stand-in for `value` in the arguments of `submit`, which travels only once.

        It is a task's result, not scattered data, so that it outlives the worker that holds it.
        """
        with suppress(ClosedClientError):
            return self._client.submit(_same, value, pure=False)
        return value

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        try:
            return self._executor.submit(function, *arguments)
        except ClosedClientError:
            future: Future[Any] = Future()
            future.cancel()
            return future

    def lost(self, future: Future[Any]) -> bool:
        """Whether the cluster will never give this result, so that its work must be done here."""
        if not future.done():
            return self._is_gone()
        # Dask reports a loss by several kinds of error. Any that is ours comes again here.
        failed = future.cancelled() or future.exception() is not None
        if failed:
            self._is_gone()
        return failed and (future.cancelled() or not isinstance(future.exception(), InputError))

    def _is_gone(self) -> bool:
        """The scheduler keeps a task for ever if no worker is left, so they are counted."""
        if self.gone is None and self._client.status != "running":
            self.gone = "The connection to the Dask scheduler closed"
        if self.gone is None and time.monotonic() > self._counted + _SECONDS_BETWEEN_ROLL_CALLS:
            with suppress(OSError, ClosedClientError):
                self.gone = None if self._client.nthreads() else "The last Dask worker died"
            self._counted = time.monotonic()
        return self.gone is not None


@contextmanager
def connected(scheduler: str | Client, budget: Budget) -> Iterator[Cluster]:
    """Yield the cluster at an address, or that of a client, which is left open."""
    if isinstance(scheduler, Client):
        yield Cluster(scheduler)
        return
    if not isinstance(scheduler, str):
        raise InputError(f"scheduler is an address or a distributed.Client, not {scheduler!r}.")
    try:
        timeout = min(_CONNECT_SECONDS, budget.remaining)
        client = Client(scheduler, timeout=timeout, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler} ({error}). Give the address that "
            "`dask scheduler` prints, such as tcp://host:8786."
        ) from None
    with client:
        yield Cluster(client)


def _same(value: object) -> object:
    return value
