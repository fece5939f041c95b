"""Type-check the dashboards against Grafana's own schema, with TypeScript.

npm install --prefix DIRECTORY @grafana/schema typescript@5
python -m grafana.source.check_schema DIRECTORY
"""

import json
import subprocess
import sys
from pathlib import Path

_DASHBOARDS = Path(__file__).parents[1] / "dashboards"
_TYPES = "./node_modules/@grafana/schema/dist/types"
# JSON has an enum's values, not its members; and Grafana fills in the options that a panel leaves out.
_PRELUDE = f"""
import type {{ Dashboard }} from "{_TYPES}/raw/dashboard/x/types.gen";
type Json<T> = T extends string ? `${{T}}` : T extends object ? {{ [K in keyof T]: Json<T[K]> }} : T;
type Some<T> = T extends string ? `${{T}}` : T extends object ? {{ [K in keyof T]?: Some<T[K]> }} : T;
"""
# Grafana writes and reads these, but its schema leaves them to the data source or to one kind of variable.
_UNTYPED = {
    "annotations": ("expr", "step", "titleFormat", "textFormat"),
    "templating": ("auto", "auto_count", "auto_min"),
}


def render_typescript() -> str:
    lines = [_PRELUDE]
    for index, path in enumerate(sorted(_DASHBOARDS.glob("*.json"))):
        board = json.loads(path.read_bytes())
        for section, keys in _UNTYPED.items():
            items = board[section]["list"]
            board[section]["list"] = [{key: item[key] for key in item if key not in keys} for item in items]
        lines.append(f"const board{index}: Json<Dashboard> = {json.dumps(board, indent=1)};")
        for panel in (panel for panel in board["panels"] if panel["type"] != "row"):
            plugin = f'import("{_TYPES}/raw/composable/{panel["type"].replace("-", "")}/panelcfg/x/types.gen")'
            custom = panel.get("fieldConfig", {}).get("defaults", {}).get("custom")
            for kind, value in (("Options", panel.get("options")), ("FieldConfig", custom)):
                if value:
                    lines.append(f"const {kind}{index}_{panel['id']}: Some<{plugin}.{kind}> = {json.dumps(value)};")
    return "\n".join(lines)


if __name__ == "__main__":
    directory = Path(sys.argv[1]).resolve()
    (directory / "dashboards.ts").write_text(render_typescript(), encoding="utf-8")
    options = ["--noEmit", "--strict", "--skipLibCheck", "--module", "esnext", "--moduleResolution", "bundler"]
    sys.exit(subprocess.run([directory / "node_modules/.bin/tsc", *options, "dashboards.ts"], cwd=directory).returncode)
