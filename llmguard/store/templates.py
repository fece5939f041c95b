"""Repository of the masked definitions of prompt templates."""

from collections.abc import Iterable

import sqlalchemy as sa
from msgspec import convert, structs

from llmguard.records import TemplateDefinition
from llmguard.store import sql
from llmguard.store.schema import prompt_templates


def upsert_templates(db: sa.Connection, definitions: Iterable[TemplateDefinition]) -> None:
    """Store `definitions`. Each replaces an older definition of the same template."""
    latest = {(item.workflow, item.name): item for item in sorted(definitions, key=lambda item: item.at)}
    if not latest:
        return
    # Rows are locked in sorted order, so that two writers cannot deadlock. PostgreSQL's text cannot contain NUL.
    rows = [
        {name: value.replace("\0", "") if isinstance(value, str) else value for name, value in fields.items()}
        for fields in (structs.asdict(latest[key]) for key in sorted(latest))
    ]
    insert = sql.build_insert(db, prompt_templates)
    values = {column.name: insert.excluded[column.name] for column in prompt_templates.c if not column.primary_key}
    is_newer = insert.excluded.at >= prompt_templates.c.at
    db.execute(insert.on_conflict_do_update(index_elements=["workflow", "name"], set_=values, where=is_newer), rows)


def get_template(db: sa.Connection, workflow: str, name: str) -> TemplateDefinition | None:
    row = db.execute(prompt_templates.select().filter_by(workflow=workflow, name=name)).mappings().first()
    return None if row is None else convert(row, TemplateDefinition)
