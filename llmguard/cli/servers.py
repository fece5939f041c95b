"""`llmguard serve`, `ingest` and `worker`, the commands that run a server until it is stopped.

Each imports its server when it runs, so that no process loads the libraries of the other two.
"""

from typing import Annotated

import typer


def run_serve(
    upstream: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="LLMGUARD_UPSTREAM",
            help="The provider's base URL, as its SDK takes it, such as https://api.openai.com/v1.",
        ),
    ],
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. Your app's base URL is http://HOST:PORT/v1.")
    ] = 8787,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback, feedback and sources need LLMGUARD_TOKEN.")
    ] = "127.0.0.1",
    admin_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="An additional port that serves only /metrics and /healthz.")
    ] = None,
    admin_host: Annotated[
        str | None, typer.Option(help="The address for --admin-port.", show_default="every address")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.001, help="The upstream's read timeout, in seconds.")] = 600,
    grace: Annotated[float, typer.Option(min=0, help="Seconds that requests get to finish after SIGTERM.")] = 60,
) -> None:
    """Monitor any app's calls, as a proxy in front of its provider.

    For example: `llmguard serve --upstream https://api.openai.com/v1`. A request for `/v1/X` goes to `URL/X`, and the
    URL's query, such as Azure's `api-version`, is kept. `HTTPS_PROXY`, `NO_PROXY` and `SSL_CERT_FILE` apply to the
    upstream, and connecting may take 10 seconds. With the extra `otlp`, `OTEL_EXPORTER_OTLP_ENDPOINT` exports spans.

    Settings are read at start-up. After --grace, it flushes for up to 10 seconds. A second signal ends the wait.
    """
    from llmguard.sidecar.server import SidecarOptions, run_sidecar

    run_sidecar(SidecarOptions(upstream, host, port, admin_host, admin_port, timeout, grace))


def run_ingest(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port for OTLP/HTTP, /metrics and /healthz.")] = 4318,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback, it needs LLMGUARD_TOKEN.")
    ] = "127.0.0.1",
) -> None:
    """Monitor the model calls in an app's OpenTelemetry traces and logs.

    Start the app with OTEL_EXPORTER_OTLP_ENDPOINT=http://HOST:4318.
    """
    from llmguard.ingest.server import run_receiver

    run_receiver(host, port)


def run_worker(
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, max=256, help="The number of concurrent jobs.", show_default="the judge's concurrency, or 4"
        ),
    ] = None,
    admin_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The port of /metrics and /healthz.", show_default="9464, or a free one"),
    ] = None,
    admin_host: Annotated[
        str | None,
        typer.Option(
            help="The address of /metrics and /healthz.", show_default="every address with --admin-port, else loopback"
        ),
    ] = None,
) -> None:
    """Ground and judge the calls in a shared store, and run its periodic tasks.

    A worker runs the detector itself, without `limits.cpu_share`, and polls once a second. A higher --concurrency helps
    while jobs wait for a judge; for more grounding, add workers. It exports spans as `serve` does. On an embedded
    store, it says that it is not needed, and runs that store's jobs.

    After SIGTERM, running jobs get 25 seconds. A killed worker's jobs are requeued after 15 to 20 seconds. If a job
    runs twice, only the first result counts, though the judge may be paid twice. After five failures, the call is
    `unscored`. A worker reconnects after a database restart, but exits 2 if the database is down when it starts.
    """
    from llmguard.runtime import get_default_monitor
    from llmguard.worker import process

    monitor = get_default_monitor()
    process.run_worker(monitor.settings, monitor.telemetry, concurrency, admin_host, admin_port)
