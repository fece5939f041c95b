"""Render docs/runbook.md as a dashboard, which is the default target of each alert's `runbook_url`."""

import re
from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, text
from grafana_foundation_sdk.models.text import TextMode

from grafana.source import panels

_RUNBOOK_PATH = Path(__file__).parents[2] / "docs" / "runbook.md"
_CHARACTERS_PER_ROW = 110


def build_dashboard() -> dashboard.Dashboard:
    board = panels.create_dashboard("runbook", "Runbook", "What each alert means, and what to do.")
    # Relative links to other documentation pages do not resolve in Grafana.
    page = re.sub(r"\[([^\[\]]+)\]\([\w.#-]+\)", r"\1", _RUNBOOK_PATH.read_text(encoding="utf-8"))
    for section in page.split("\n## ")[1:]:
        title, _, body = section.partition("\n")
        panel = text.Panel().title(title).description("From docs/runbook.md.").mode(TextMode.MARKDOWN)
        board.with_panel(panel.content(body.strip()).span(24).height(3 + len(body) // _CHARACTERS_PER_ROW))
    return board
