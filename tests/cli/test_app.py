import tomllib
from importlib import metadata
from pathlib import Path

from tests.evals.helpers import run_command


def test_version_is_that_of_the_installed_distribution():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run_command("--version").stdout == f"llmguard {metadata.version(project['name'])}\n"
