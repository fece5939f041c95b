import json

from llmguard.review.probes import load_probes, probe_judge
from llmguard.settings import Settings
from tests.support import get_metric_value, get_telemetry
from tests.support.review import create_web_client, make_call, store_call


def configure_judge(provider, get_rating, **judge):
    def build_reply(request):
        criteria = request.json["response_format"]["json_schema"]["schema"]["properties"]
        return json.dumps({name: {"reason": "So it is.", "score": get_rating(request)} for name in criteria})

    provider.answer = build_reply
    return Settings(judge={"model": "judge-1", "base_url": provider.url, "api_key_env": "", **judge})


def get_correct_rating(request):
    prompt = request.json["messages"][-1]["content"]
    probe = next(probe for probe in load_probes() if json.dumps(probe.transcript.answer)[1:-1] in prompt)
    return 5 if probe.should_pass else 1


def store_judged_calls(store, call_count):
    with store.write() as db:
        for number in range(call_count):
            store_call(db, make_call(number), judge=1.0)


def count_probe_outcomes():
    return [get_metric_value("llmguard_judge_probes_total", outcome=outcome) for outcome in ("pass", "fail", "error")]


def test_probe_count_is_proportional_to_judged_answers(any_store, provider):
    settings = configure_judge(provider, get_correct_rating)
    probe_judge(any_store, settings, get_telemetry())
    assert provider.requests == []
    store_judged_calls(any_store, 100)
    probe_judge(any_store, settings, get_telemetry())
    probe_judge(any_store, settings, get_telemetry())
    assert count_probe_outcomes() == [2, 0, 0]


def test_probes_detect_judge_that_passes_every_answer(store, provider):
    settings = configure_judge(provider, lambda _: 5).model_copy(
        update={"review": Settings(review={"probe_share": 1}).review}
    )
    for round_index in range(7):
        with store.write() as db:
            for number in range(3):
                store_call(db, make_call(3 * round_index + number), judge=1.0)
        probe_judge(store, settings, get_telemetry())
    assert count_probe_outcomes() == [10, 11, 0]
    assert "may have changed" in create_web_client(store, settings).get("/calibration").text


def test_probes_respect_judge_budget(store, provider):
    store_judged_calls(store, 150)
    probe_judge(store, configure_judge(provider, get_correct_rating, daily_calls=1), get_telemetry())
    assert len(provider.requests) == 1
    assert count_probe_outcomes() == [1, 0, 2]
