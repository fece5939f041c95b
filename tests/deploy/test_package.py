"""The package's metadata agrees with its source."""

import ast
import importlib
import pkgutil
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.testing import CliRunner

import llmguard
from llmguard.cli.app import COMMANDS, build_app
from llmguard.errors import SettingsError
from llmguard.grounding import Detector
from llmguard.settings import GroundingSettings

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME_EXTRAS = ("compression", "local-model", "otlp", "postgres")


def find_imported_modules():
    nodes = [node for path in ROOT.glob("llmguard/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    return {name.partition(".")[0] for name in names} - {"llmguard", *sys.stdlib_module_names}


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(llmguard.__path__, "llmguard.")]
    assert all(importlib.import_module(name) for name in names if name != "llmguard.__main__")


def test_every_command_prints_its_help():
    app = build_app()
    assert [name for name in COMMANDS if CliRunner().invoke(app, [name, "--help"]).exit_code] == []


def test_every_dependency_is_imported():
    distributions = packages_distributions()
    imported = {canonicalize_name(name) for module in find_imported_modules() for name in distributions.get(module, ())}
    required = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    assert required - imported == {"structlog"}  # It is looked up in `sys.modules`, once the application imports it.


def test_every_runtime_dependency_has_a_lower_bound():
    extras = [line for extra in RUNTIME_EXTRAS for line in PROJECT["optional-dependencies"][extra]]
    assert [line for line in PROJECT["dependencies"] + extras if ">=" not in line] == []


def test_chart_and_image_have_the_package_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/llmguard/Chart.yaml").read_text())
    tags = re.findall(r"llmguard:(\d\S+)", (ROOT / "deploy/Dockerfile").read_text())
    assert {chart["version"], chart["appVersion"], *tags} == {PROJECT["version"]}


@pytest.mark.parametrize(
    ("settings", "name"), [({"local_model": True}, "english_large"), ({"model": "multilingual"}, "multilingual")]
)
def test_optional_model_without_its_extra_names_the_extra(monkeypatch, settings, name):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(SettingsError, match=r"install llmguard-monitor\[local-model\]"):
        Detector(GroundingSettings(**settings)).load_classifier(name)
