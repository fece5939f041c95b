"""Wrapped traffic, a real Prometheus and a real Alertmanager."""

import itertools
import json
import time

from openai import OpenAI

import llmguard
from tests.alerting import stack

SCHEMA = {"type": "object", "properties": {"symbol": {"type": "string"}}, "required": ["symbol"]}


def respond_to_order(request):
    """For the second prompt, return prose for half of the orders and JSON without `symbol` for a quarter."""
    system, order = (message["content"] for message in request.json["messages"])
    number = int(order.split()[-1])
    if (number % 2 and "friendly" in system) or number % 50 == 0:
        return "Sure! The symbol is AAPL."
    return json.dumps({"ticker" if number % 4 == 0 and "friendly" in system else "symbol": "AAPL"})


def test_failing_prompt_causes_one_page_with_attribution(provider, webhook_server, metrics_address):
    provider.answer, orders = respond_to_order, itertools.count(1)
    llmguard.configure(sample_rate=0)
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="test-key-0123456789"))

    def send_traffic(template, system, until):
        deadline = time.monotonic() + 120
        while not until():
            assert time.monotonic() < deadline
            for order in itertools.islice(orders, 10):
                with llmguard.watch("trades", prompt_template=template):
                    client.chat.completions.create(
                        model="gpt-4o-mini",
                        messages=[{"role": "system", "content": system}, {"role": "user", "content": f"Buy {order}"}],
                        response_format={"type": "json_schema", "json_schema": {"name": "trade", "schema": SCHEMA}},
                    )
            time.sleep(0.1)

    def list_pages():
        return [request.json for request in webhook_server.requests if request.path.endswith("/page")]

    with (
        stack.run_alertmanager(
            pager=f"{webhook_server.url}/page", tickets=f"{webhook_server.url}/ticket"
        ) as alertmanager,
        stack.run_prometheus(metrics_address, [alertmanager]) as prometheus,
    ):
        learned = 'llmguard:drift_total:learned{signal="parse",scope="workflow"} > 150'
        send_traffic("extract-v6", "Extract the trade.", until=lambda: stack.query_prometheus(prometheus, learned))
        assert not list_pages()
        send_traffic("extract-v7", "Extract the trade. Be friendly.", until=list_pages)
        end_time = time.monotonic() + 8  # Past Alertmanager's group interval.
        send_traffic("extract-v7", "Extract the trade. Be friendly.", until=lambda: time.monotonic() > end_time)
        firing = stack.query_prometheus(prometheus, 'ALERTS{severity="page"}')

    assert {alert["metric"]["alertname"] for alert in firing} == {"LLMGuardParseFailures", "LLMGuardSchemaFailures"}
    (page,) = list_pages()
    alert = page["alerts"][0]
    assert page["status"] == "firing"
    assert (alert["labels"]["workflow"], alert["labels"]["prompt_template"]) == ("trades", "extract-v7")
    assert "Most to blame: prompt template extract-v7 on gpt-4o-mini." in alert["annotations"]["summary"]
