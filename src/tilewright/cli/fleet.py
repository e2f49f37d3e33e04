"""`tilewright scheduler` and `tilewright worker`."""

from typing import Annotated

import typer

from tilewright.cli import options


def scheduler(
    host: Annotated[
        str, typer.Option(help="The address to listen on. The default admits only this machine.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 9190,
    credentials: options.Credentials = None,
) -> None:
    """Start the scheduler of a fleet, and make its TLS credentials if the file is missing."""
    from tilewright.tuner import fleet  # loads Dask, which is slow and optional

    fleet.serve_as_scheduler(host, port, credentials)


def worker(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="The scheduler's HOST:PORT.")],
    key: Annotated[str, typer.Option(help="A name that workers of the same hardware share.")],
    credentials: options.Credentials = None,
) -> None:
    """Offer this machine to a fleet, for tuning and running."""
    from tilewright.tuner import fleet

    fleet.serve_as_worker(address, key, credentials)
