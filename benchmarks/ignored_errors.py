"""Measures `tool_error_ignored` on the model-written cases in `agent_material/`.

Usage: python -m benchmarks.ignored_errors RUNS.jsonl [--set development|held_out] [--verbose]

A case is one line: the tool, the user's request, the tool's result, any further steps as `tool => result`, and the
answer. A case without a request is planted into RUNS.jsonl, in place of a successful call of the same tool. The rules
were developed on the `development` set, and the `held_out` set was written afterwards. Only its first measurement is
an unbiased figure, because the rules have since been corrected for some of its cases.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from benchmarks.agent_defects import Messages
from benchmarks.run_checks import count_failures, format_share

MATERIAL_DIRECTORY = Path(__file__).with_name("agent_material")
RUNS_PER_CASE = 3
CHECK = "tool_error_ignored"


def build_step(index: int, tool: str, result: str, arguments: Any = None) -> Messages:
    call = {"id": str(index), "function": {"name": tool, "arguments": json.dumps(arguments or {})}}
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": str(index), "content": result},
    ]


def list_prefixes(runs: list[Any], tool: str) -> list[Messages]:
    """Return each history that ends with a successful call of `tool`, without its result."""
    return [
        run["messages"][: index + 1]
        for run in runs
        for index, message in enumerate(run["messages"][:-1])
        if [call["function"]["name"] for call in message.get("tool_calls") or ()] == [tool]
        and not run["messages"][index + 1]["content"].startswith("Error")
    ]


def build_conversations(line: str, runs: list[Any]) -> list[Messages]:
    tool, request, result, *steps, answer = (field.strip().replace("\\n", "\n") for field in line.split("¦"))
    if request:
        messages = [{"role": "user", "content": request}, *build_step(0, tool, result)]
        for index, step in enumerate(steps, 1):
            messages += build_step(index, *step.split(" => "))
        return [[*messages, {"role": "assistant", "content": answer}]]
    if not (prefixes := list_prefixes(runs, tool)):
        raise SystemExit(f"the runs have no successful call of {tool}, which a case needs")
    conversations = []
    for prefix in random.Random(line).choices(prefixes, k=RUNS_PER_CASE):
        (call,) = prefix[-1]["tool_calls"]
        target = str(next(iter(json.loads(call["function"]["arguments"]).values())))
        ending = [
            {"role": "tool", "tool_call_id": call["id"], "content": result},
            {"role": "assistant", "content": answer.replace("{id}", target)},
        ]
        conversations.append(prefix + ending)
    return conversations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--set", choices=("development", "held_out"), default="development")
    parser.add_argument("--verbose", action="store_true", help="print each case with a wrong result")
    arguments = parser.parse_args()
    runs = [json.loads(line) for line in arguments.runs.read_text().splitlines()]
    for file_name, is_defect in ((f"{arguments.set}_defects.txt", True), (f"{arguments.set}_harmless.txt", False)):
        lines = (MATERIAL_DIRECTORY / file_name).read_text().splitlines()
        alarm_shares = []
        for line in lines:
            alarms = [count_failures(CHECK, messages, None) > 0 for messages in build_conversations(line, runs)]
            alarm_shares.append(sum(alarms) / len(alarms))
            if arguments.verbose and alarm_shares[-1] != is_defect:
                print(f"    {alarm_shares[-1]:.2f} {line}")
        print(f"{file_name}: alarms on {sum(alarm_shares):.1f} of {len(lines)} ({sum(alarm_shares) / len(lines):.1%})")
    successful_runs = [run for run in runs if run["success"]]
    alarm_count = sum(count_failures(CHECK, run["messages"], run.get("tools")) > 0 for run in successful_runs)
    print(f"alarms on {format_share(alarm_count, len(successful_runs))} successful runs")


if __name__ == "__main__":
    main()
