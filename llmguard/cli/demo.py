"""`llmguard demo`."""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from llmguard.errors import InputError

_PROVIDER_PORT = 8790
_OPENAI_BASE_URL = "https://api.openai.com/v1"


def run_demo(
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Use a real OpenAI-compatible API. Its key, if any, is OPENAI_API_KEY."),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to call at --base-url.")] = None,
    judge: Annotated[str | None, typer.Option(metavar="NAME", help="The judge model at --base-url.")] = None,
    ui: Annotated[
        bool | None, typer.Option("--ui/--no-ui", help="Serve the web UI at the end. [default: on a terminal]")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /metrics on this port.")] = None,
    host: Annotated[str, typer.Option(help="The bind address of /metrics or --provider-only.")] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"The port of the web UI (8788) or --provider-only ({_PROVIDER_PORT})."),
    ] = None,
    provider_only: Annotated[bool, typer.Option("--provider-only", help="Only serve the simulated provider.")] = False,
    traffic_only: Annotated[
        bool, typer.Option("--traffic-only", help="Only send continuous traffic to the sidecar at --base-url.")
    ] = False,
    per_minute: Annotated[int, typer.Option(min=1, max=60_000, help="Calls per minute for --traffic-only.")] = 300,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Simulate a bad prompt and a failing tool, and show the alerts and their causes. No API key is needed.

    The model, its price, the users and the clock are simulated, and the text is model-written. The SDK, the wrapper,
    the checks, the store and drift detection are real. Each run leaves its settings, store and log in a new temporary
    directory, `llmguard-demo-*`, and ignores your own settings. --json has `parse_failures`, `field_edits`, `risk`,
    `judge_scores`, `alerts`, `incidents`, `timeline` and `folder`, among others. Without --ui, --metrics-port waits up
    to 20 seconds for a last scrape.

    With --base-url and --model, it makes 62 calls of at most 512 output tokens, with no agent, and caps the judge at
    $1. If the model keeps to JSON, no alert fires. It exits 2 if the first call fails, or three in a row.

    Prometheus runs on real time, so its rules need --traffic-only, which runs until it is stopped. The bad prompt is
    live from minute 15 to 25 of each hour, and a tool fails from minute 35 to 45. Feedback uses `LLMGUARD_TOKEN`.
    --provider-only serves `/v1/chat/completions`, for requests of up to 1 MB, and `/healthz`.
    """
    if provider_only and (traffic_only or base_url or model):
        raise InputError("--provider-only accepts only --host and --port")
    if (provider_only or traffic_only) and (judge or ui or as_json or metrics_port is not None):
        raise InputError("--judge, --ui, --json and --metrics-port are for the whole demo, not for the --*-only modes")
    if provider_only:
        _serve_provider(host, _PROVIDER_PORT if port is None else port)
    elif traffic_only:
        if not base_url:
            raise InputError("--traffic-only needs the sidecar's --base-url, such as http://127.0.0.1:8787/v1")
        _send_traffic(base_url, model, per_minute)
    elif bool(base_url) != bool(model) or (judge and not model):
        raise InputError(
            f"a real model needs both --base-url and --model, as in --base-url {_OPENAI_BASE_URL} --model gpt-4o-mini"
        )
    else:
        if not as_json:
            typer.secho("llmguard demo", bold=True)  # Printed before the imports, which take seconds.
        has_store_variable = bool(os.environ.get("LLMGUARD_STORE"))
        from llmguard.cli.demo_session import DemoOptions, DemoSession

        if ui is None:
            ui = sys.stdin.isatty() and sys.stdout.isatty() and not as_json
        DemoSession(
            DemoOptions(base_url, model, judge, host, metrics_port, ui, port, as_json, has_store_variable)
        ).run()


def _serve_provider(host: str, port: int) -> None:
    from llmguard.demo.provider import SimulatedProvider

    _install_sigterm_handler()
    with SimulatedProvider(host, port) as provider, suppress(KeyboardInterrupt):
        typer.echo(f"A simulated provider is at {provider.url}")
        provider.serve_forever()


def _send_traffic(base_url: str, model: str | None, per_minute: int) -> None:
    from llmguard.demo.provider import MODEL_NAME
    from llmguard.demo.traffic import send_traffic

    _install_sigterm_handler()
    with suppress(KeyboardInterrupt):
        send_traffic(base_url, model or MODEL_NAME, per_minute, typer.echo)


def _install_sigterm_handler() -> None:
    """Handle SIGTERM like SIGINT, because PID 1 in a container ignores signals that have no handler."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
