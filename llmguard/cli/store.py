"""`llmguard erase` and `move-store`, the commands that maintain a store."""

from contextlib import closing
from typing import Annotated

import typer

from llmguard.cli import output
from llmguard.errors import InputError
from llmguard.pipeline.labels import sanitize_identifier
from llmguard.runtime import get_default_monitor
from llmguard.store import Store, retention
from llmguard.store.engine import redact_store_url
from llmguard.store.transfer import copy_store


def run_erase(
    user_id: Annotated[str, typer.Argument(help="The `user_id` that your application passed to `watch`.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the user's calls, and delete nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Delete all that is stored about a user: calls, texts, scores, feedback, labels and corrections."""
    if not user_id:
        raise InputError("USER_ID must not be empty")
    stored_id = sanitize_identifier(user_id)
    with closing(Store.open(get_default_monitor().settings.store, create=False)) as store:
        call_count = retention.count_user_calls(store, stored_id)
        row_counts = {} if dry_run else retention.erase_user(store, stored_id)
        anonymous_count = retention.count_calls_without_user(store)
    if as_json:
        output.print_json({"calls": call_count, "deleted": row_counts, "calls_without_user": anonymous_count})
        return
    if not call_count:
        print("No stored call has this user id. Ids are matched exactly, including case.")
    elif dry_run:
        print(f"Calls that would be erased: {call_count:,}.")
    else:
        rows = ", ".join(f"{table} {count:,}" for table, count in row_counts.items())
        print(f"Calls erased: {call_count:,}. Rows: {rows}")
    if anonymous_count:
        print(
            f"Stored calls that have no user id, and so were not searched: {anonymous_count:,}. "
            "They may contain this user's text until `retention_days` have passed."
        )


def run_move_store(
    target: Annotated[str, typer.Argument(help="The postgresql:// URL of an empty database. PGPASSWORD is honoured.")],
    source: Annotated[
        str | None, typer.Option("--from", help="A SQLite file or its URL.", show_default="the `store` setting")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the row count per table as JSON.")] = False,
) -> None:
    """Copy the embedded store to PostgreSQL, in one transaction.

    Stop everything that uses the embedded store first. All tables, the masking key and the queued jobs are copied, and
    the SQLite file is unchanged. Nothing is copied if that file is written meanwhile, or if the target has data: two
    stores cannot be merged, because each has its own masking key. Afterwards, restart any process that had the target
    open.
    """
    source = source or get_default_monitor().settings.store
    with output.create_progress_bar() as progress:
        task_id = progress.add_task("Copying rows", total=None)
        counts = copy_store(
            source if "://" in source else f"sqlite:///{source}",
            target,
            lambda copied_count, total: progress.update(task_id, completed=copied_count, total=total),
        )
    if as_json:
        output.print_json({"target": redact_store_url(target), "rows": counts})
        return
    print("\n".join(f"{count:>12,}  {table}" for table, count in counts.items() if count))
    print(f"Copied to {redact_store_url(target)}, and verified the row counts. The SQLite file is unchanged.")
    print("Set `store` to that URL, restart the processes that already use it, and run `llmguard worker`.")
