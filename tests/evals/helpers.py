import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from llmguard.cli import app
from llmguard.evals.results import CaseResult, Run
from llmguard.evals.runner import EvalOptions, run_evaluation
from tests.support import get_settings

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_command(*arguments):
    """Run a CLI command in this process, which is much faster than a subprocess."""
    stdout, stderr, argv = io.StringIO(), io.StringIO(), patch.object(sys, "argv", ["llmguard", *arguments])
    with argv, redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        app.main()
    return CompletedProcess(arguments, exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def write_golden_set(rows, name="golden.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def make_cases(count, **overrides):
    return [{"id": f"c{n}", "input": f"Say {n}", "expected": str(n), **overrides} for n in range(count)]


def get_last_message(request):
    return request.json["messages"][-1]["content"]


def make_echo_reply(request):
    return get_last_message(request).removeprefix("Say ")


def evaluate_model(provider, rows, **options):
    eval_options = EvalOptions(
        golden=write_golden_set(rows), **{"model": "gpt-4o-mini", "base_url": provider.url, **options}
    )
    return run_evaluation(eval_options, get_settings())


def make_case_result(number, passed, rubric=None, **overrides):
    scores = {} if passed is None else {"pass_rate": float(passed), "accuracy": float(passed)}
    return CaseResult(
        f"c{number}",
        overrides.pop("fingerprint", "f"),
        passed,
        scores | ({"rubric": rubric} if rubric else {}),
        **overrides,
    )


def make_run(cases, judge=None):
    """`cases` is a list of results, or a string with `+` for a pass, `-` for a failure and `?` for unscored."""
    if isinstance(cases, str):
        cases = [
            make_case_result(number, {"+": True, "-": False, "?": None}[sign]) for number, sign in enumerate(cases)
        ]
    return Run("id", 0, "golden.jsonl", "default", "m", None, None, judge, "pass", (), {}, {}, (), tuple(cases))
