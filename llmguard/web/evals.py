"""The evaluation pages: trend, run details, comparison and blind voting."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.errors import InputError
from llmguard.evals import gating, history, pairwise, reporting
from llmguard.evals.results import EVAL_METRICS, Run
from llmguard.store import evals as stored_runs
from llmguard.web import charts, formatting
from llmguard.web.rendering import Form, build_form_route, build_url, get_settings, get_store, redirect_to, render_page

MAX_RUNS = 1000
MAX_POINTS = 60
MAX_CASES_SHOWN = 200

_ID_SEPARATOR = re.compile(r"(: |, | and \d+ more|\.$)")  # As `gating.describe_case_ids` lists them.

_CHARTS = (
    ("Quality", ("pass_rate", "accuracy", "groundedness", "safety", "format"), formatting.format_percent),
    ("Rubric", ("rubric",), formatting.format_score),
    ("Latency", ("latency_ms",), formatting.format_milliseconds),
    ("Cost per case", ("cost_usd",), formatting.format_dollars),
)


def show_trend(request: Request) -> Response:
    runs_by_set = defaultdict(list)
    for run in history.list_recent_runs(get_store(request), MAX_RUNS):
        runs_by_set[f"{run.workflow}: {run.golden}"].append(run)
    selected_set = request.query_params.get("set") or next(iter(runs_by_set), "")
    runs = runs_by_set.get(selected_set, [])[:MAX_POINTS]
    return render_page(
        request,
        "evals/trend.html",
        set_names=list(runs_by_set),
        selected_set=selected_set,
        runs=runs,
        charts=_build_charts(runs[::-1]),
    )


def show_run(request: Request) -> Response:
    run = history.load_run(get_store(request), request.path_params["id"])
    selected_id = request.query_params.get("case")
    cases = sorted(run.cases, key=lambda case: (case.id != selected_id, bool(case.passed)))[:MAX_CASES_SHOWN]
    return render_page(
        request,
        "evals/run.html",
        run=run,
        cases=cases,
        selected_id=selected_id,
        metric_definitions=EVAL_METRICS,
        outcome=reporting.describe_outcome(run),
    )


def show_comparison(request: Request) -> Response:
    base, new = _load_run_pair(request, request.query_params)
    result = gating.compare_runs(base, new, gating.resolve_gates(get_settings(request), new.workflow))
    sides: dict[str | None, pairwise.Side] = {base.id: "base", new.id: "new", None: "tie"}
    with get_store(request).read() as db:
        votes = [(vote.case_id, sides[vote.winner]) for vote in stored_runs.list_votes(db, (base.id, new.id))]
    summary = reporting.summarize_comparison(result)
    lines = summary.lines + ([reporting.describe_preference("Voters", pairwise.count_votes(votes))] if votes else [])
    case_ids = {case.id for case in new.cases}
    context = {
        "base": base,
        "new": new,
        "result": result,
        "lines": [_split_case_ids(line, case_ids) for line in lines],
        "metrics": summary.tables[-1],
        "pair_count": len(_list_votable_pairs(base, new)),
        "pending_count": len(_list_pending_pairs(request, base, new)),
        "last_number": request.query_params.get("last"),
    }
    return render_page(request, "evals/compare.html", 200, worse=result.worse[:MAX_CASES_SHOWN], **context)


def _split_case_ids(line: str, case_ids: Container[str]) -> list[tuple[str, bool]]:
    """Split `line` into parts, each with whether it is one of `case_ids`."""
    return [(part, index > 0 and part in case_ids) for index, part in enumerate(_ID_SEPARATOR.split(line))]


def show_vote_form(request: Request) -> Response:
    base, new = _load_run_pair(request, request.query_params)
    pending_pairs, last_number = _list_pending_pairs(request, base, new), request.query_params.get("last")
    if not pending_pairs:
        return redirect_to(build_url("/evals/compare", base=base.id, new=new.id, last=last_number))
    number, pair = pending_pairs[0]
    outputs = {base.id: pair.base.output, new.id: pair.new.output}
    answers = [outputs[run_id] for run_id in _get_display_order(request, base, new, pair.new.id)]
    context = {
        "base": base,
        "new": new,
        "case": pair.new,
        "number": number,
        "answers": answers,
        "last_number": last_number,
    }
    return render_page(request, "evals/vote.html", 200, pending_count=len(pending_pairs), **context)


def submit_vote(request: Request, form: Form) -> Response:
    base, new = _load_run_pair(request, form)
    number, choice = (form["undo"], "undo") if "undo" in form else (form.get("case"), form.get("choice"))
    pairs = _list_votable_pairs(base, new)
    case_id = next((pair.new.id for index, pair in enumerate(pairs) if str(index) == number), None)
    if case_id is None or choice not in ("a", "b", "tie", "undo"):
        raise InputError("a vote requires a `case` of these runs and a `choice` of a, b or tie")
    winner = dict(zip("ab", _get_display_order(request, base, new, case_id), strict=True)).get(choice)
    with get_store(request).write() as db:
        if choice == "undo":
            stored_runs.delete_vote(db, (base.id, new.id), case_id, request.state.user)
        else:
            stored_runs.upsert_vote(db, (base.id, new.id), case_id, request.state.user, winner)
    return redirect_to(build_url("/evals/vote", base=base.id, new=new.id, last=None if choice == "undo" else number))


def _list_votable_pairs(base: Run, new: Run) -> list[gating.CasePair]:
    return pairwise.select_differing_pairs(gating.pair_cases(base, new)[0])


def _list_pending_pairs(request: Request, base: Run, new: Run) -> list[tuple[int, gating.CasePair]]:
    """Return the votable pairs on which the current user has not voted, each with its index among all of them."""
    with get_store(request).read() as db:
        votes = stored_runs.list_votes(db, (base.id, new.id))
    voted_ids = {vote.case_id for vote in votes if vote.voter == request.state.user}
    return [(index, pair) for index, pair in enumerate(_list_votable_pairs(base, new)) if pair.new.id not in voted_ids]


def _load_run_pair(request: Request, params: Mapping[str, str]) -> tuple[Run, Run]:
    base, new = (history.load_run(get_store(request), params.get(name, "")) for name in ("base", "new"))
    if base.id == new.id:
        raise InputError("choose two different runs")
    if not (base.cases and new.cases):
        raise InputError("the cases of one of these runs have expired, or text is not stored")
    return base, new


def _get_display_order(request: Request, base: Run, new: Run, case_id: str) -> tuple[str, str]:
    return pairwise.shuffle_run_ids(get_store(request).mask_key, (base.id, new.id), case_id, request.state.user)


def _build_charts(runs: Sequence[Run]) -> list[charts.LineChart]:
    labels = [f"{formatting.format_day(run.at)} {formatting.format_time(run.at)}" for run in runs]
    line_charts = [
        charts.build_line_chart(
            title, labels, {EVAL_METRICS[name].title: _get_metric_points(runs, name) for name in names}, formatter
        )
        for title, names, formatter in _CHARTS
    ]
    return [chart for chart in line_charts if chart.lines]


def _get_metric_points(runs: Sequence[Run], metric: str) -> list[charts.Point]:
    """Return the value of `metric` for each run, or None if the run is unscored."""
    return [None if run.status == "unscored" else run.metrics.get(metric) for run in runs]


routes = [
    Route("/evals", show_trend),
    Route("/evals/runs/{id}", show_run),
    Route("/evals/compare", show_comparison),
    Route("/evals/vote", show_vote_form),
    build_form_route("/evals/vote", submit_vote),
]
