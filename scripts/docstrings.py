"""Read docstrings from llmguard's source, including those of attributes, which Python discards at run time."""

import ast
import importlib
import inspect
import re
from functools import cache


@cache
def _parse_module(module_name: str) -> ast.Module:
    return ast.parse(inspect.getsource(importlib.import_module(module_name)))


def _get_defined_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", None)


def get_docstring(reference: str) -> str:
    """Return the docstring of `module` or `module:Class.attribute`, or "" if it has none."""
    module_name, _, qualified_name = reference.partition(":")
    body = _parse_module(module_name).body
    for name in filter(None, qualified_name.split(".")):
        index = max(index for index, node in enumerate(body) if _get_defined_name(node) == name)
        body = getattr(body[index], "body", body[index + 1 :])  # An attribute's docstring is the next statement.
    return ast.get_docstring(ast.Module(body, [])) or ""


def get_docstring_body(reference: str) -> str:
    """Return the docstring of `reference` without its summary. Raise LookupError if nothing remains."""
    if body := get_docstring(reference).partition("\n\n")[2]:
        return body
    raise LookupError(f"the docstring of {reference} has only a summary")


def join_lines(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text)
