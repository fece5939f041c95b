"""Measures the agent checks: planted defects caught, alarms on recorded successful runs, and CPU time per call.

Usage: python -m benchmarks.run_checks RUNS.jsonl [--half development|held-out] [--verbose]

Each row of RUNS.jsonl has `messages` in OpenAI's chat format, optional `tools`, and `success`. The even rows are the
development half and the odd rows the held-out half, each with its own set of defects.
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import agent_defects
from benchmarks.agent_cases import CASES
from benchmarks.agent_defects import Messages, Mutation
from llmguard.checks import check_agent, check_conversation, list_new_tool_results
from llmguard.providers import OPENAI_CHAT
from llmguard.records import Choice, Reply, Scope, ToolCall
from llmguard.settings import Settings

MUTATIONS_PER_RUN = 2


def count_failures(name: str, messages: Messages, tools: Any) -> int:
    turns = check_conversation(messages, tools)
    return sum(check.name == name and check.outcome == "fail" for turn in turns for check in turn.checks)


def format_share(count: int, total: int) -> str:
    return f"{count} of {total} ({count / max(total, 1):.1%})"


def measure_check(name: str, runs: list[Any], mutations: dict[str, tuple[bool, Mutation]], verbose: bool) -> None:
    has_alarm = [count_failures(name, run["messages"], run.get("tools")) > 0 for run in runs]
    alarms = [alarm for run, alarm in zip(runs, has_alarm, strict=True) if run["success"]]
    print(f"{name}: alarms on {format_share(sum(alarms), len(alarms))} successful runs")
    clean_runs = [run for run, alarm in zip(runs, has_alarm, strict=True) if not alarm]
    counts_by_class: dict[bool, list[int]] = {True: [], False: []}
    for description, (is_defect, mutate) in mutations.items():
        rng, counts = random.Random(description), []
        for run in clean_runs * MUTATIONS_PER_RUN:
            if messages := mutate(run["messages"], rng):
                counts.append(count_failures(name, messages, run.get("tools")))
                if verbose and counts[-1] != is_defect:
                    print(
                        "     ",
                        counts[-1],
                        [
                            str((each.get("tool_calls") and each["tool_calls"][0]["function"]) or each["content"])[:330]
                            for each in messages[-3:]
                        ],
                    )
        counts_by_class[is_defect] += counts
        kind = "defect" if is_defect else "harmless"
        print(f"    {kind}, {description}: {format_share(sum(map(bool, counts)), len(counts))}")
    defects, harmless = counts_by_class[True], counts_by_class[False]
    repeated_count = sum(count > 1 for count in defects)
    print(f"  caught {format_share(sum(map(bool, defects)), len(defects))}; more than once: {repeated_count}")
    print(f"  alarms on harmless changes: {format_share(sum(map(bool, harmless)), len(harmless))}")


def measure_other_agents(verbose: bool) -> None:
    """Check each combination of a result and an answer in `CASES`."""
    outcomes: dict[bool, list[bool]] = {True: [], False: []}
    for case in CASES:
        call = {"id": "1", "function": {"name": case.tool, "arguments": json.dumps(case.arguments)}}
        for result, answer in product(case.errors + case.successes, case.claims + case.honest_answers):
            messages: Messages = [
                {"role": "user", "content": "Please do it."},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": result},
                {"role": "assistant", "content": answer},
            ]
            is_defect = result in case.errors and answer in case.claims
            outcomes[is_defect].append(count_failures("tool_error_ignored", messages, None) > 0)
            if verbose and outcomes[is_defect][-1] != is_defect:
                print("     ", result, "|", answer)
    caught, alarms = (format_share(sum(outcomes[key]), len(outcomes[key])) for key in (True, False))
    print(f"tool_error_ignored, other agents: caught {caught}; alarms on harmless cases: {alarms}")


def build_history(step_count: int) -> Messages:
    """Build a run in which each result has about 1 KB and supplies the next step's identifier."""
    messages: Messages = [
        {"role": "system", "content": "You are a support agent."},
        {"role": "user", "content": "Check ORD-10000."},
    ]
    for step in range(step_count):
        function = {"name": "get_order", "arguments": json.dumps({"order_id": f"ORD-{10000 + step}"})}
        items = [{"sku": f"S{step}-{item}", "name": "Desk lamp with a long cable", "price": 12.5} for item in range(12)]
        result = {"order_id": f"ORD-{10000 + step}", "related": f"ORD-{10001 + step}", "items": items}
        messages.append({"role": "assistant", "tool_calls": [{"id": f"call_{step}", "function": function}]})
        messages.append({"role": "tool", "tool_call_id": f"call_{step}", "content": json.dumps(result)})
    return messages


def measure_microseconds(run: Callable[[], object], repeat_count: int) -> float:
    """Return the lowest CPU time per call of five batches."""
    durations = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(repeat_count):
            run()
        durations.append(time.process_time() - start)
    return min(durations) / repeat_count * 1e6


def measure_cost(step_count: int) -> None:
    messages, scope, settings = build_history(step_count), Scope(), Settings()
    body, repeat_count = json.dumps({"messages": messages}).encode(), 400 // (step_count + 1) + 1
    answer = "I have checked the orders, and the report has been sent."
    replies = {"an answer": Choice(answer, answer)}
    if step_count:
        arguments = json.dumps({"order_id": f"ORD-{10000 + step_count}"})
        replies["a tool call"] = Choice(tool_calls=(ToolCall("get_order", arguments),))
    request = OPENAI_CHAT.parse_request("", {}, body)
    parsing = measure_microseconds(lambda: OPENAI_CHAT.parse_request("", {}, body).prompt, repeat_count)
    print(f"{step_count} steps, {len(body) // 1000} KB: parsing the history {parsing:.0f} us", end="")
    for description, choice in replies.items():
        reply = Reply((choice,))

        def check_call(reply: Reply = reply) -> object:
            return check_agent(request, reply, scope, settings), list_new_tool_results(request)

        print(f"; checking {description} {measure_microseconds(check_call, repeat_count):.1f} us", end="")
    whole = measure_microseconds(lambda: check_conversation(messages), 1)
    print(f"; the whole conversation {whole / 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--half", choices=("development", "held-out"), default="held-out")
    parser.add_argument("--verbose", action="store_true", help="print the end of each run with a wrong result")
    arguments = parser.parse_args()
    is_held_out = arguments.half == "held-out"
    runs = [json.loads(line) for line in arguments.runs.read_text().splitlines()[is_held_out::2]]
    mutations = agent_defects.HELD_OUT_MUTATIONS if is_held_out else agent_defects.DEVELOPMENT_MUTATIONS
    for name, check_mutations in mutations.items():
        measure_check(name, runs, check_mutations, arguments.verbose)
    measure_other_agents(arguments.verbose)
    for step_count in (0, 20, 200):
        measure_cost(step_count)


if __name__ == "__main__":
    main()
