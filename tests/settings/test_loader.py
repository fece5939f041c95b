import json
from pathlib import Path

import openai
import pydantic
import pytest

import llmguard
from llmguard.errors import SettingsError
from llmguard.settings import load_settings, loader
from tests.support import get_settings


def test_configure_overrides_environment_which_overrides_file(monkeypatch):
    Path("llmguard.toml").write_text('sample_rate = 0.1\nretention_days = 7\n[workflows.a]\nrisk = "high"\njson = true')
    monkeypatch.setenv("LLMGUARD_SAMPLE_RATE", "0.2")
    monkeypatch.setenv("LLMGUARD_WORKFLOWS__A__RISK", "low")
    assert get_settings().sample_rate == 0.2
    llmguard.configure(sample_rate=0.3)
    now = get_settings()
    assert (now.sample_rate, now.retention_days) == (0.3, 7)
    assert (now.get_workflow("a").risk, now.get_workflow("a").expects_json) == ("low", True)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sample_rat = 0.1", "unknown setting `sample_rat`"),
        ("sample_rate = 5", "`sample_rate`"),
        ('[workflows.a]\non_fail = "explode"', "`workflows.a.on_fail`"),
        ('[workflows.a]\nschema = "absent.json"', "absent.json"),
        ('[workflows.a]\nschema = {type = "objct"}', "not a JSON Schema"),
        ('[judge]\nmodel = "m"\n[workflows.a]\ncriteria = ["wit"]', "wit"),
        ("sample_rate = 0,1", "line 1"),
        ('secrets_env = ["NOT_SET_ANYWHERE"]', "NOT_SET_ANYWHERE"),
    ],
)
def test_bad_setting_is_named_at_start_up(text, named):
    Path("llmguard.toml").write_text(text)
    with pytest.raises(SettingsError, match=named):
        llmguard.wrap(openai.OpenAI(api_key="test"))


def test_misspelt_variable_is_an_error_but_one_from_kubernetes_is_not(monkeypatch):
    monkeypatch.setenv("LLMGUARD_UI_SERVICE_HOST", "example")
    monkeypatch.setenv("LLMGUARD_PORT_80_TCP", "example")
    assert load_settings().enabled
    monkeypatch.setenv("LLMGUARD_SAMPLERATE", "0.2")
    with pytest.raises(SettingsError, match="samplerate"):
        load_settings()


def test_invalid_configure_leaves_settings_unchanged():
    llmguard.configure(sample_rate=0.5)
    with pytest.raises(SettingsError):
        llmguard.configure(retention_days=1, nonsense=1)
    llmguard.configure(store_text=False)
    assert (get_settings().sample_rate, get_settings().retention_days) == (0.5, 30)


def test_schema_is_found_beside_the_settings_file(monkeypatch):
    Path("conf").mkdir()
    Path("conf/t.json").write_text(json.dumps({"type": "object"}))
    Path("conf/x.toml").write_text('[workflows.a]\nschema = "t.json"', encoding="utf-8-sig")
    monkeypatch.setenv("LLMGUARD_CONFIG", "conf/x.toml")
    assert get_settings().get_workflow("a").reply_schema == {"type": "object"}


def test_no_secret_is_in_an_error_or_a_repr():
    with pytest.raises(SettingsError) as caught:
        llmguard.configure(store="mysql://me:hunter2@db/x")
    llmguard.configure(store="postgresql://me:hunter2@db/x", secrets=["hunter2"])
    assert "hunter2" not in f"{caught.value} {get_settings()!r}"


@pytest.mark.parametrize(("risk", "rate"), [("low", 0), ("standard", 0.05), ("high", 1)])
def test_risk_sets_the_sample_rate(risk, rate):
    assert load_settings({"workflows": {"a": {"risk": risk}}}).get_sample_rate("a") == rate


def test_choice_may_be_written_in_any_case():
    loaded = load_settings({"mode": "SYNC", "workflows": {"a": {"risk": "High", "gates": {"preset": "Standard"}}}})
    assert (loaded.mode, loaded.get_workflow("a").risk, loaded.get_workflow("a").gates.preset) == (
        "sync",
        "high",
        "standard",
    )


def test_settings_survive_serialization_for_another_process(monkeypatch):
    class Order(pydantic.BaseModel):
        quantity: int

    monkeypatch.setenv("DB_PASSWORD", "from-environment")
    overrides = {"secrets": ["literal"], "canaries": ["canary"], "secrets_env": ["DB_PASSWORD"], "retention_days": 7}
    original = loader.load_settings({**overrides, "workflows": {"orders": {"schema": Order, "json": True}}})
    data = original.to_json()
    monkeypatch.delenv("DB_PASSWORD")
    decoded = loader.decode_settings(data)
    assert sorted(decoded.registered_secrets) == ["canary", "from-environment", "literal"]
    assert (decoded.retention_days, "sample_rate" in decoded.model_fields_set) == (7, False)
    assert decoded.get_workflow("orders").reply_schema == Order.model_json_schema()
