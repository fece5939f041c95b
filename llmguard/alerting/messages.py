"""Alert summaries and links. Each argument is a formatted value, or a Prometheus template that expands to one."""

from decimal import Decimal

from llmguard.alerting.signals import Signal
from llmguard.settings import DriftSettings

_UNIT_FORMATS = {"share": "{}%", "seconds": "{} s", "usd": "${}", "steps": "{} steps"}


def format_value(value: float, signal: Signal) -> str:
    # Three significant digits, without the exponent that the format `g` gives to a small cost or a long duration.
    number = format(Decimal(f"{value * 100 if signal.unit == 'share' else value:.3g}"), "f")
    return _UNIT_FORMATS[signal.unit].format(number)


def format_topic(signal: Signal, subject: str) -> str:
    return f"{signal.title} {subject}" if signal.subject_label else signal.title


def format_drift(topic: str, workflow: str, current: str, baseline: str) -> str:
    return f"{topic} in {workflow}: {current}, up from {baseline}."


def format_decay(topic: str, workflow: str, current: str, baseline: str) -> str:
    return f"{topic} in {workflow}: {current} over the last day, slowly up from {baseline}."


def format_breach(topic: str, workflow: str, current: str, limit: str) -> str:
    return f"{topic} in {workflow}: {current} over the last hour, against a limit of {limit}."


def format_leak(workflow: str, count: str) -> str:
    return f"Confirmed leaks in replies of {workflow}: {count}."


def format_attribution(model: str, prompt_template: str) -> str:
    """Return the sentence that names a version. Either name is empty unless the evidence singles it out."""
    if model and prompt_template:
        return f"Most to blame: prompt template {prompt_template} on {model}."
    if prompt_template:
        return f"Most to blame: prompt template {prompt_template}."
    return f"Most to blame: model {model}." if model else ""


def build_runbook_url(settings: DriftSettings, alert_name: str) -> str:
    return f"{settings.runbook_url or settings.grafana_url + '/d/llmguard-runbook'}#{alert_name.lower()}"


def build_alert_path(alert_id: str) -> str:
    return f"/alerts/{alert_id}"


def build_incident_path(workflow: str, signal: str, subject: str = "", at: str = "") -> str:
    """Return the UI path that explains a signal at the time `at`. The arguments must already be URL-encoded."""
    parameters = {"workflow": workflow, "signal": signal, "subject": subject, "at": at}
    return "/alerts/explain?" + "&".join(f"{name}={value}" for name, value in parameters.items() if value)
