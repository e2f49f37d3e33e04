"""Devices on other machines, reached through a dask.distributed scheduler over TLS.

Whoever holds the credentials can run any code on every worker, so nothing listens without them.
"""

import asyncio
import hashlib
import logging
import pickle
import re
import ssl
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tilewright import console
from tilewright.errors import Error, missing_extra
from tilewright.files import PathLike, credentials_file, reading, replacing
from tilewright.records.entries import Fault
from tilewright.worker import Failed, Worker

try:
    import dask
    import distributed
    from cryptography import x509  # noqa: F401 (Dask makes its certificates with it)
except ImportError as _error:
    raise missing_extra("Work on other machines", "fleet", str(_error)) from None

T = TypeVar("T")

DEFAULT_PORT = 9190
_CONNECTING_SECONDS = 5
# How long a job waits for a worker to come back once its key has none.
_GRACE_SECONDS = 10
_RESOURCE = "key:"
_SETTINGS = {
    "distributed.worker.profile.enabled": False,  # sampling would disturb the measurements
    "distributed.scheduler.worker-ttl": "60s",
    "distributed.admin.large-graph-warning-threshold": "1TB",
    "distributed.comm.timeouts.connect": f"{_CONNECTING_SECONDS}s",
}


class Fleet:
    """The workers that joined under one key. A job whose worker dies is given to another."""

    def __init__(self, address: str, key: str, credentials: PathLike | None) -> None:
        """An empty `key` stands for the only one that there is."""
        _configure()
        self._address = _checked_address(address)
        security = _security(credentials)
        try:
            self._client = distributed.Client(
                self._address, security=security, set_as_default=False, direct_to_workers=False
            )
        except OSError:
            raise _unreachable(self._address) from None
        keys = self._keys()
        key = self._key = keys[0] if not key and len(set(keys)) == 1 else key
        self.count = keys.count(key)
        if not self.count:
            self.close()
            others = f"The keys there are {sorted(set(keys))}" if keys else "It has no workers"
            raise Error(
                f"No worker at {self._address} has the key {key!r}. {others}. Start one with "
                f"`tilewright worker {self._address} --key {key}`."
            )

    def call(self, limit: float, function: Callable[..., T], *arguments: Any) -> T:
        # As bytes, or Dask would search the arguments for tasks of its own.
        job = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        try:
            future = self._client.submit(
                _on_device,
                _fingerprint(),
                limit,
                job,
                resources={_RESOURCE + self._key: 1},
                pure=False,
            )
            return pickle.loads(self._result(future))
        except distributed.KilledWorker:
            raise Failed(Fault.DEVICE_LOST, "Every worker that took it has died.") from None
        except (CancelledError, OSError, RuntimeError, distributed.client.ClosedClientError):
            raise Error(f"The scheduler at {self._address} has gone. Start it again.") from None

    def close(self) -> None:
        with suppress(OSError):
            self._client.close(timeout=_CONNECTING_SECONDS)

    def _result(self, future: Any) -> bytes:
        last_seen = time.monotonic()
        while time.monotonic() < last_seen + _GRACE_SECONDS:
            with suppress(TimeoutError):
                return future.result(timeout=1)
            if self._key in self._keys():
                last_seen = time.monotonic()
        raise Error(f"Every worker with the key {self._key!r} has left. Start one, and try again.")

    def _keys(self) -> list[str]:
        """One for each worker."""
        if (scheduler := self._client.scheduler) is None:
            raise ConnectionError
        workers = self._client.sync(scheduler.identity, n_workers=-1)["workers"].values()
        return [name.removeprefix(_RESOURCE) for worker in workers for name in worker["resources"]]


# In a worker's process, so that a crash is named and leaves it standing.
_device = Worker("tilewright.tuner.racing")


def _on_device(fingerprint: str, limit: float, job: bytes) -> bytes:
    if fingerprint != _fingerprint():
        raise Error("A worker runs another version of Tilewright. Install the same one everywhere.")
    function, arguments = pickle.loads(job)
    return pickle.dumps(_device.call(limit, function, *arguments), pickle.HIGHEST_PROTOCOL)


@cache
def _fingerprint() -> str:
    paths = sorted(Path(__file__).parent.parent.rglob("*.py"), key=lambda path: path.parts)
    sources = "".join(path.read_text(encoding="utf-8") for path in paths)
    return hashlib.sha256(sources.encode()).hexdigest()


class _WithoutHttp:
    """Dask would serve its status pages on a second port, to anyone."""

    def start_http_server(self, *arguments: Any, **keywords: Any) -> None:
        pass


class _Scheduler(_WithoutHttp, distributed.Scheduler):  # type: ignore[misc]
    pass


class _Worker(_WithoutHttp, distributed.Worker):  # type: ignore[misc]
    pass


def serve_as_scheduler(host: str, port: int, credentials: PathLike | None) -> None:
    path = credentials_file(credentials)
    if not path.exists():
        _make_credentials(path)
    security = _security(path)

    async def serve() -> None:
        async with _Scheduler(
            host=host, port=port, protocol="tls", security=security, dashboard=False
        ) as scheduler:
            console.say(f"The scheduler listens at {scheduler.address}")
            console.say(f"Workers and clients need a copy of {path}. Keep it secret.")
            await scheduler.finished()

    _serve(serve(), lambda cause: Error(f"Cannot listen on {host}:{port}: {cause}."))


def serve_as_worker(address: str, key: str, credentials: PathLike | None) -> None:
    address, security = _checked_address(address), _security(credentials)

    async def serve() -> None:
        async with _Worker(
            address,
            # Or else it would listen on every interface.
            host=distributed.comm.get_local_address_for(address),
            security=security,
            nthreads=1,
            resources={_RESOURCE + key: 1},
            memory_limit=0,
            death_timeout=2 * _CONNECTING_SECONDS,
            dashboard=False,
        ) as worker:
            console.say(f"Joined {address} with the key {key!r}.")
            await worker.finished()
            console.say("The scheduler has gone.")

    with closing(_device):
        _serve(serve(), lambda _: _unreachable(address))


def _serve(main: Coroutine[Any, Any, None], refusal: Callable[[BaseException], Error]) -> None:
    _configure()
    try:
        asyncio.run(main)
    except (OSError, RuntimeError, ValueError) as error:
        raise refusal(error.__cause__ or error) from None


def _configure() -> None:
    dask.config.set(_SETTINGS)
    # They log a traceback for each failed job and refused connection. We name those ourselves.
    for name in ("distributed", "tornado"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)


def _checked_address(address: str) -> str:
    parts = re.fullmatch(
        r"(?:tls://)?([\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", str(address).strip().lower()
    )
    if not parts:
        raise Error(f"Cannot read the address {address!r}. Write HOST:PORT, or tls://HOST:PORT.")
    return f"tls://{parts[1]}:{parts[2] or DEFAULT_PORT}"


def _unreachable(address: str) -> Error:
    return Error(
        f"No scheduler at {address} accepted the connection. Check that it is running, and that "
        "the credentials are a copy of its own, made less than a year ago."
    )


def _make_credentials(path: Path) -> None:
    made = distributed.Security.temporary()
    with suppress(OSError):  # writing the file names the cause
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, new_mode=0o600) as file:
        file.write((made.tls_ca_file + made.tls_scheduler_key).encode())


def _security(credentials: PathLike | None) -> Any:
    """One self-signed certificate and its key serve every role."""
    path = credentials_file(credentials)
    advice = "Copy the file that `tilewright scheduler` names, or give its path as the credentials."
    try:
        with reading(path):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(path, password="")
    except Error:
        raise Error(f"{path} does not hold a fleet's credentials. {advice}") from None
    roles = {f"tls_{role}_cert": str(path) for role in ("client", "scheduler", "worker")}
    return distributed.Security(require_encryption=True, tls_ca_file=str(path), **roles)
