"""Two custom checks. Each takes an `Output`, and returns a failure reason or None."""

import ast
import re

from llmguard.checks import Output
from llmguard.text.fences import strip_code_fence

MAX_CRITERIA = 8


def invest(output: Output) -> str | None:
    """Check a user story against the INVEST criteria, using lexical patterns."""
    text = output.text.lower()
    statement, _, criteria = text.partition("acceptance criteria")
    criteria_items = re.findall(r"^[ \t]*(?:[-*] |\d+[.)] |given )", criteria, re.MULTILINE)
    violations = {
        "Independent: it depends on another story": re.search(r"\b(?:depends on|blocked by|after story)\b", text),
        "Negotiable: it specifies the implementation": re.search(
            r"\b(?:must use|implemented (?:in|with|using))\b", statement
        ),
        "Valuable: it needs a role and a 'so that'": not (
            re.search(r"\bas an? ", statement) and "so that" in statement
        ),
        "Estimable: it is open-ended": re.search(r"\b(?:etc|tbd|and so on|everything|as needed)\b", text),
        "Small: it contains several stories": statement.count("i want") > 1 or len(criteria_items) > MAX_CRITERIA,
        "Testable: it lists no acceptance criteria": not criteria_items,
    }
    return "; ".join(reason for reason, is_violated in violations.items() if is_violated) or None


def has_assertion(output: Output) -> str | None:
    """Check that every generated Python test has an assertion. The code is parsed, never executed."""
    try:
        tree = ast.parse(strip_code_fence(output.text).removeprefix("python"))
    except SyntaxError as error:
        return f"not Python: line {error.lineno}"
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    tests = [function for function in functions if function.name.startswith("test")]
    if not tests:
        return "it has no test"
    unasserted_names = [test.name for test in tests if not any(map(_is_assertion, ast.walk(test)))]
    return f"no assertion in {', '.join(unasserted_names)}" if unasserted_names else None


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    function_name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return function_name.startswith("assert") or function_name in ("raises", "warns")
