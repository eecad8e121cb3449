"""`tokenbook serve`"""

from typing import Annotated

import typer

from tokenbook.cli.first_call import DEFAULT_PORT, base_urls, command
from tokenbook.core.home import default_home
from tokenbook.core.settings_file import load_settings


def serve(
    host: Annotated[str, typer.Option(help="A loopback address.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes any free port.")
    ] = DEFAULT_PORT,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that relay calls.")] = 1,
) -> None:
    """Run the proxy. Calls sent through it are metered, priced and stored."""
    from tokenbook.capture.proxy.supervisor import Supervisor

    home = default_home()
    supervisor = Supervisor(home, load_settings(home), host, port, workers)

    def announce() -> None:
        print(
            f"tokenbook is listening on {supervisor.url}\n"
            f"The ledger is in {home}\n\n"
            f"Give your program one of these, and keep its API key:\n\n"
            f"{base_urls(supervisor.url)}\n\n"
            f"Then run `{command()} report`.",
            flush=True,
        )

    supervisor.run(announce)
