"""The demo scenario: an application with a wrapped client, through the rollout of a bad prompt and a tool's outage.

Its Monitor runs in a workspace with a simulated clock, a metrics server and a temporary directory.
"""

import itertools
import json
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import openai
from prometheus_client import Metric
from prometheus_client.registry import Collector

import llmguard
from llmguard.alerting.evaluator import WRITE_DELAY_SECONDS, update_alerts
from llmguard.demo import agent, provider, traffic
from llmguard.demo.workflows import (
    BAD_TEMPLATE,
    GOOD_TEMPLATE,
    SUPPORT_WORKFLOW,
    TRADE_SCHEMA,
    TRADE_WORKFLOW,
    SimulatedUsers,
    Visit,
)
from llmguard.errors import InputError, NoCompletionError, NotScored
from llmguard.pipeline.feedback import FeedbackParameters
from llmguard.records import Choice, Clock
from llmguard.review.routing import triage_pending_calls
from llmguard.runtime import Monitor
from llmguard.settings import load_settings_file
from llmguard.store import Store
from llmguard.store.metrics import MINUTE
from llmguard.telemetry.prometheus import PrometheusMetrics

SCRAPE_TIMEOUT_SECONDS = 20

_SETTINGS = """\
store = {store}
release = "2.14.0"

[limits]
cpu_share = 1.0  # The simulated clock waits for each minute's scores.

[workflows.{trades_workflow}]
schema = "trade.schema.json"
sample_rate = 0.2
criteria = []  # The judge scores only the support workflow.

[workflows.{support_workflow}]
sample_rate = 1.0

[workflows.{agent_workflow}]
sample_rate = 0.1
max_run_steps = 5

[prices.{model_name}]  # Fictitious prices.
input = 0.15
output = 0.60
"""
_JUDGE = """
[judge]
max_output_tokens = 256  # Limits the generation time of a small model on a CPU.
model = {model}
base_url = {base_url}
criteria = ["relevance", "factuality"]
daily_budget_usd = 1
timeout_seconds = 300
"""

_FLUSH_TIMEOUT_SECONDS = 900  # Allows for a slow judge on a CPU.
_MAX_CONSECUTIVE_FAILURES = 3


class SimulatedClock:
    """Starts `minutes_ago` in the past. It runs in real time within a minute, and stops until `advance_minute`."""

    def __init__(self, minutes_ago: int) -> None:
        self._origin = ((time.time() // MINUTE - minutes_ago) * MINUTE, time.monotonic())

    def __call__(self) -> float:
        minute_start, monotonic_start = self._origin
        return minute_start + min(time.monotonic() - monotonic_start, MINUTE - 1)

    def advance_minute(self) -> None:
        self._origin = (self._origin[0] + MINUTE, time.monotonic())


class ScrapeDetector(Collector):
    def __init__(self, metrics: PrometheusMetrics, host: str, port: int) -> None:
        self._scraped = threading.Event()
        metrics.registry.register(self)
        self.port = metrics.start_server(host, port)

    def collect(self) -> Iterable[Metric]:
        self._scraped.set()
        return ()

    def reset_scraped(self) -> None:
        self._scraped.clear()

    def wait_for_scrape(self) -> None:
        """Wait for the next scrape, so that the final counts are collected before the demo exits."""
        if self._scraped.wait(SCRAPE_TIMEOUT_SECONDS):
            time.sleep(2)  # The response is still being sent.


class Workspace:
    def __init__(self, base_url: str, judge: str | None) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="llmguard-demo-"))
        self.config, self.log = self.directory / "llmguard.toml", self.directory / "log.jsonl"
        self.store_url = f"sqlite:///{self.directory / 'llmguard.db'}"
        text = _SETTINGS.format(
            store=_quote_toml_string(self.store_url),
            trades_workflow=TRADE_WORKFLOW,
            support_workflow=SUPPORT_WORKFLOW,
            agent_workflow=agent.AGENT_WORKFLOW,
            model_name=provider.MODEL_NAME,
        )
        if judge:
            text += _JUDGE.format(model=_quote_toml_string(judge), base_url=_quote_toml_string(base_url))
        self.config.write_text(text, encoding="utf-8")
        (self.directory / "trade.schema.json").write_text(json.dumps(TRADE_SCHEMA, indent=2))

    @contextmanager
    def open_monitor(self, clock: Clock) -> Iterator[Monitor]:
        """Yield a Monitor that uses only this directory's settings, store and log, and a registry of its own."""
        with self.log.open("a", encoding="utf-8") as log_stream:
            monitor = Monitor(load_settings_file(self.config), clock=clock, log_stream=log_stream)
            try:
                yield monitor
            finally:
                monitor.shutdown()

    def read_events(self, name: str) -> list[dict[str, Any]]:
        events = map(json.loads, self.log.read_text(encoding="utf-8").splitlines())
        return [event for event in events if event["event"] == name]


def _quote_toml_string(text: str) -> str:
    """Quote `text` as a JSON string, which is also a valid TOML string."""
    return json.dumps(text, ensure_ascii=False)


class DemoScenario(NamedTuple):
    minutes_before: int
    minutes_after: int
    orders_per_minute: int
    question_count: int
    runs_per_minute: int = 0
    outage_minute: int = 0  # From this minute on, the agent's refund tool fails for one tenant.

    @property
    def total_minutes(self) -> int:
        return self.minutes_before + self.minutes_after

    @property
    def call_count(self) -> int:
        calls_per_minute = self.orders_per_minute + self.runs_per_minute * agent.CALLS_PER_RUN
        return self.total_minutes * calls_per_minute + self.question_count

    def get_template(self, minute: int) -> str:
        return GOOD_TEMPLATE if minute < self.minutes_before else BAD_TEMPLATE

    def get_question_count(self, minute: int) -> int:
        return (
            minute + 1
        ) * self.question_count // self.total_minutes - minute * self.question_count // self.total_minutes


SIMULATED = DemoScenario(
    minutes_before=28, minutes_after=12, orders_per_minute=25, question_count=120, runs_per_minute=3, outage_minute=24
)
# A small model may not support tools, so this scenario has no agent.
REAL = DemoScenario(minutes_before=20, minutes_after=8, orders_per_minute=2, question_count=6)


def run_scenario(
    scenario: DemoScenario, client: openai.OpenAI, model: str, store: Store, monitor: Monitor, clock: SimulatedClock
) -> Iterator[int]:
    """Yield the number of elapsed minutes, once each minute's calls are stored, scored and tested for drift.

    `clock` must be the clock of `monitor`.
    """
    app, users, refunds = _App(client, model, monitor), SimulatedUsers(), agent.generate_refund_visits()
    for minute in range(scenario.total_minutes):
        for visit in users.generate_visits(
            scenario.get_template(minute), scenario.orders_per_minute, scenario.get_question_count(minute)
        ):
            app.handle_visit(visit)
        for visit in itertools.islice(refunds, scenario.runs_per_minute):
            app.handle_visit(visit, has_outage=minute >= scenario.outage_minute)
        if not monitor.flush(_FLUSH_TIMEOUT_SECONDS, scores=True):
            raise NotScored(f"calls were not stored and scored within {_FLUSH_TIMEOUT_SECONDS} s: check the disk space")
        clock.advance_minute()
        # The Monitor's scheduler does this too, but at intervals of real time.
        update_alerts(store, monitor.settings, monitor.telemetry, clock() + WRITE_DELAY_SECONDS)
        yield minute + 1
    triage_pending_calls(store, monitor.settings)


class _App:
    def __init__(self, client: openai.OpenAI, model: str, monitor: Monitor) -> None:
        self._client, self._model, self._monitor = llmguard.wrap(client, monitor=monitor), model, monitor
        self._remaining_failures = 1  # A failure of the first call indicates a configuration error.

    def handle_visit(self, visit: Visit, has_outage: bool = False) -> None:
        labels = {"prompt_template": visit.prompt_template, "user_id": visit.user_id, "tag": visit.tag}
        with llmguard.watch(visit.workflow, sources=visit.sources, tenant=visit.tenant, **labels) as call:
            try:
                if visit.tools:
                    agent.run_agent(visit, self._request_reply, has_outage)
                else:
                    self._request_reply(visit)
            except NoCompletionError as error:
                self._record_failure(str(error))
                return
        self._remaining_failures = _MAX_CONSECUTIVE_FAILURES
        if final := visit.get_submitted_order(call.output):
            self._monitor.submit_feedback(FeedbackParameters(call.id, final))

    def _request_reply(self, visit: Visit) -> Choice:
        return traffic.request_completion(self._client, self._model, visit)[0]

    def _record_failure(self, message: str) -> None:
        self._remaining_failures -= 1
        if not self._remaining_failures:
            raise InputError(f"the provider {message}")
