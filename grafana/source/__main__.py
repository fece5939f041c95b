"""Write grafana/dashboards/. Run from the repository root: python -m grafana.source"""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana.source import health, overview, runbook, workflow

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "dashboards"


def render_files() -> dict[str, str]:
    files = {}
    for module in (overview, workflow, health, runbook):
        board = json.loads(JSONEncoder().encode(module.build_dashboard().build()))
        for panel_id, panel in enumerate(board["panels"], start=1):
            panel["id"] = panel_id
            panel.get("options", {}).pop("footer", None)  # The SDK writes an option that tables no longer have.
        for control in (*board["links"], *board["annotations"]["list"]):
            del control["placement"]  # The SDK's default moves the control into a menu.
        files[f"{board['uid']}.json"] = json.dumps(board, indent=1, sort_keys=True) + "\n"
    return files


if __name__ == "__main__":
    for name, text in render_files().items():
        (OUTPUT_DIRECTORY / name).write_text(text, encoding="utf-8")
