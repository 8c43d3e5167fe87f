"""A Dask cluster, as the little that the analyses need of one."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError

from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError

_CONNECT_SECONDS = 10.0


class Cluster:
    """Runs functions on the workers. Dask itself runs again what a dead worker held."""

    def __init__(self, client: Client) -> None:
        self._client = client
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
            return self._client.status != "running"
        return future.cancelled() or isinstance(future.exception(), KilledWorker | CancelledError)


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
