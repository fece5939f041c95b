"""The calibration page: judge agreement with reviewers, judge probes and detector recalibration."""

from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from llmguard.errors import NotScored
from llmguard.review.calibration import (
    MIN_ITEMS,
    TRUST_THRESHOLD,
    WINDOW_ITEMS,
    compute_spearman_history,
    compute_stored_calibration,
    list_judge_versions,
)
from llmguard.review.recalibration import find_stale_curves, recalibrate_detector
from llmguard.review.statistics import WINDOW_DAYS, get_window_start
from llmguard.stats.intervals import estimate_rate
from llmguard.store import calibrations, calls
from llmguard.store.metrics import DAY
from llmguard.web import formatting
from llmguard.web.charts import build_bubble_chart, build_line_chart
from llmguard.web.rendering import (
    Form,
    build_form_route,
    get_query_params,
    get_settings,
    get_store,
    redirect_to,
    render_page,
)

_MAX_VERSIONS_SHOWN = 6
_RECENT_PROBE_COUNT = 20
_MIN_PROBE_PASS_RATE = 0.8


def show_calibration(request: Request, status_message: str | None = None) -> Response:
    params = get_query_params(request, "workflow", "version")
    workflow = params.get("workflow")
    with get_store(request).read() as db:
        versions = list_judge_versions(db, get_settings(request))
        version = params.get("version") or next(iter(versions), None)
        context = {
            "workflows": calls.list_distinct_values(db, "workflow"),
            "curves": calibrations.list_curves(db),
            "stale_curves": find_stale_curves(db),
            "detector_version": calibrations.get_current_detector_version(db),
            "version_calibrations": [
                compute_stored_calibration(db, name, workflow) for name in versions[:_MAX_VERSIONS_SHOWN]
            ],
            **(_build_version_context(db, version, workflow) | _build_probe_context(db, version) if version else {}),
        }
    context |= {"min_items": MIN_ITEMS, "window_items": WINDOW_ITEMS}
    return render_page(
        request, "calibration.html", status_message=status_message, workflow=workflow, version=version, **context
    )


def update_curve(request: Request, form: Form) -> Response:
    store, workflow = get_store(request), form.get("workflow", "")
    if form.get("choice") == "reset":
        with store.write() as db:
            calibrations.delete_curve(db, workflow)
        return redirect_to("/calibration#detector")
    try:
        return show_calibration(request, recalibrate_detector(store, workflow).summary)
    except NotScored as error:
        return show_calibration(request, f"Nothing changed: {error}.")


def _build_version_context(db: sa.Connection, version: str, workflow: str | None) -> dict[str, Any]:
    rows = calibrations.list_judged_results(db, version, workflow, WINDOW_ITEMS, require_human_score=True)
    history = compute_spearman_history(db, version, workflow)
    formatter = formatting.format_day if history and max(history) - min(history) > 2 * DAY else formatting.format_time
    series = {"Spearman": list(history.values())}
    return {
        "calibration": compute_stored_calibration(db, version, workflow),
        "bubbles": build_bubble_chart([row.human_score for row in rows], [row.judge_score for row in rows]),
        "history_chart": build_line_chart(
            "Agreement over time", list(map(formatter, history)), series, formatting.format_score, TRUST_THRESHOLD
        ),
    }


def _build_probe_context(db: sa.Connection, version: str) -> dict[str, Any]:
    since = get_window_start()
    probes = [row for row in calibrations.list_probes(db, since) if row.judge_version == version]
    probes = [row for row in probes if row.outcome != "error"]
    daily_outcomes: dict[int, Counter[str]] = defaultdict(Counter)
    for row in probes:
        daily_outcomes[int(row.at) // DAY * DAY][row.outcome] += 1
    days = range(since, since + WINDOW_DAYS * DAY, DAY)
    series = {"Right": [estimate_rate(daily_outcomes[day]["pass"], daily_outcomes[day].total()) for day in days]}
    recent_outcomes = [row.outcome for row in probes[-_RECENT_PROBE_COUNT:]]
    recent_rate = estimate_rate(recent_outcomes.count("pass"), len(recent_outcomes))
    return {
        "probe_chart": build_line_chart(
            "Hidden cases that the judge got right", list(map(formatting.format_day, days)), series
        ),
        "probe_pass_rate": recent_rate,
        "are_probes_failing": recent_rate is not None and recent_rate.high < _MIN_PROBE_PASS_RATE,
    }


routes = [Route("/calibration", show_calibration), build_form_route("/calibration", update_curve)]
