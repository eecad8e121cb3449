"""`tokenbook serve`"""

from pathlib import Path
from typing import Annotated

import typer

from tokenbook.cli.first_call import DEFAULT_PORT, base_urls, command
from tokenbook.core.errors import InputError
from tokenbook.core.home import default_home
from tokenbook.core.settings_file import load_settings


def serve(
    host: Annotated[str, typer.Option(help="A loopback address.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes any free port.")
    ] = DEFAULT_PORT,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that relay calls.")] = 1,
    tls_cert: Annotated[
        Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(help="Its key, if that is in another file.")
    ] = None,
) -> None:
    """Run the proxy. Calls sent through it are metered, priced and stored."""
    from tokenbook.capture.proxy.listening import Certificate
    from tokenbook.capture.proxy.supervisor import Supervisor
    from tokenbook.operations.background import start_background_jobs

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert.")
    certificate = Certificate(tls_cert, tls_key) if tls_cert else None
    home = default_home()
    settings = load_settings(home)
    supervisor = Supervisor(home, settings, host, port, workers, certificate)

    def on_ready() -> None:
        print(
            f"tokenbook is listening on {supervisor.url}\n"
            f"The ledger is in {home}\n\n"
            f"Give your program one of these, and keep its API key:\n\n"
            f"{base_urls(supervisor.url)}\n\n"
            f"Then run `{command()} report`.",
            flush=True,
        )
        start_background_jobs(home, settings)

    supervisor.run(on_ready)
