"""`llmguard ui`, which serves the web pages, and `report`, which writes one to a file."""

import os
from pathlib import Path
from typing import Annotated

import typer

from llmguard._utils.files import write_private_file
from llmguard.cli import output
from llmguard.errors import InputError, NotScored
from llmguard.runtime import get_default_monitor
from llmguard.store import Store
from llmguard.store.engine import redact_store_url
from llmguard.web.app import serve_ui
from llmguard.web.auth import TOKENS_VARIABLE, AccessPolicy
from llmguard.web.report import render_report

_DEFAULT_REPORT_PATH = Path("llmguard-report.html")


def run_ui(
    host: Annotated[
        str, typer.Option(help="The address to listen on. A non-loopback address requires authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8788,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Accept only this Host and loopback names; repeatable.")
    ] = None,
    proxy_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="The user name header set by an authenticating proxy.")
    ] = None,
    proxy_from: Annotated[
        list[str] | None, typer.Option(metavar="CIDR", help="The source network of that proxy; repeatable.")
    ] = None,
) -> None:
    """Serve the web pages: overview, alerts, calls, runs, review queue, calibration and evals.

    For token authentication, set LLMGUARD_UI_TOKENS to comma-separated name:token pairs.
    """
    access = AccessPolicy(host, os.environ.get(TOKENS_VARIABLE, ""), allow_host or (), proxy_header, proxy_from or ())
    settings = get_default_monitor().settings

    def print_url(url: str) -> None:
        typer.echo(f"llmguard's pages are at {url}, showing {redact_store_url(settings.store)}. Press Ctrl-C to stop.")

    serve_ui(Store.open(settings.store), settings, host, port, access, print_url)


def run_report(
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The output file.")] = _DEFAULT_REPORT_PATH,
    days: Annotated[int, typer.Option(min=1, max=366, help="Number of days to cover, including today.")] = 30,
    workflow: Annotated[str | None, typer.Option(help="Only this workflow.")] = None,
    examples: Annotated[int, typer.Option(min=0, max=50, help="Number of answers to quote; 0 omits user text.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the file's path as JSON.")] = False,
) -> None:
    """Write a report for non-technical readers, as one self-contained HTML file.

    It shows what was checked, quality and cost over time, what reviewers found, and masked examples with their sources.
    The file has no script or external link, and only its owner can read it. The exit code is 3 if the period has no
    calls.
    """
    settings = get_default_monitor().settings
    html = render_report(Store.open(settings.store, create=False), settings, days, workflow, examples)
    if html is None:
        raise NotScored(f"the store has no calls{f' of `{workflow}`' if workflow else ''} from the last {days} days")
    with write_private_file(out, InputError) as file:
        file.write(html)
    if as_json:
        output.print_json({"path": str(out), "days": days, "workflow": workflow})
    else:
        print(f"Wrote {out}." + (" Its examples contain user text; --examples 0 omits them." if examples else ""))
