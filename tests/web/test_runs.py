import json
import re

import pytest
import sqlalchemy as sa
from openai import OpenAI

import llmguard
from llmguard.records import Assessment, JudgeScore, Score
from llmguard.store import conversations, schema
from llmguard.web import runs
from tests.support.provider import make_completion
from tests.support.review import add_call, create_web_client
from tests.web.helpers import extract_text, get_page_text, list_links

MARKUP = "<x-injected>"
UNSCORED_WORKFLOWS = {"agent": {"risk": "low", "sample_rate": 1}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("find", "refund")
]


def run_agent(provider, tool_steps, answer, messages=None, **scope):
    """Run one turn of an agent whose steps are (tool, arguments, result), and return the run's id."""
    client = llmguard.wrap(OpenAI(base_url=provider.url, api_key="test-key"))
    messages = messages or [{"role": "user", "content": f"Refund order A-1001. {MARKUP}"}]
    with llmguard.watch("agent", **scope) as block:
        for name, arguments, result in tool_steps:
            function = {"name": name, "arguments": json.dumps(arguments)}
            tool_calls = [{"id": f"call-{len(messages)}", "type": "function", "function": function}]
            provider.script(make_completion(None, finish="tool_calls", tool_calls=tool_calls))
            client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
            messages.append({"role": "assistant", "content": None, "tool_calls": tool_calls})
            messages.append({"role": "tool", "tool_call_id": tool_calls[0]["id"], "content": result})
        provider.script(answer)
        client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS)
        messages.append({"role": "assistant", "content": answer})
    assert llmguard.flush(120)
    return block.run_id


def test_timeline_shows_each_step_with_tool_result_findings_and_usage(any_store, provider):
    llmguard.configure(workflows=UNSCORED_WORKFLOWS)
    steps = [
        ("find", {"order": "A-1001"}, f"Two lamps {MARKUP}"),
        ("refund", {"order": "A-1001"}, "Error: card expired"),
    ]
    run_id = run_agent(provider, steps, "Your refund has been issued.")
    client = create_web_client(any_store)
    page = client.get(f"/runs/{run_id}").text
    assert MARKUP not in page
    first, second, third = re.split(r"Step \d \+", extract_text(page))[1:]
    assert f'Refund order A-1001. {MARKUP} find Arguments {{"order": "A-1001"}} Result Two lamps' in first
    assert re.search(r"Tokens: 30 in, 40 out · \d", first)
    assert 'refund error Arguments {"order": "A-1001"} Result Error: card expired' in second
    assert "Your refund has been issued. tool error ignored failed" in third
    overview = client.get("/").text
    assert "refund 100% 1 of 1" in extract_text(overview)
    count, path = next(link for link in list_links(overview) if link[1].startswith("/runs"))
    assert count == client.get(path).text.count(f'href="/runs/{run_id}"') == 1


def test_single_call_is_not_presented_as_run(any_store, provider):
    llmguard.configure(workflows=UNSCORED_WORKFLOWS)
    single_run_id = run_agent(provider, [], "Hello.", session_id="s")
    run_id = run_agent(provider, [("find", {"order": "A-1001"}, "Two lamps")], "It has two lamps.", session_id="s")
    client = create_web_client(any_store)
    listing = client.get("/calls").text
    assert re.findall(r"run, step (\d)", listing) == ["2", "1"]
    call_pages = [client.get(path).text for path in re.findall(r'href="(/calls/\w+)"', listing)]
    assert ["of its run" in page for page in call_pages] == [True, True, False]
    for page in (listing, client.get("/sessions/s").text):
        assert f"/runs/{run_id}" in page and f"/runs/{single_run_id}" not in page


def test_tool_call_in_history_is_shown_once_without_escapes(store, provider):
    llmguard.configure(workflows=UNSCORED_WORKFLOWS)
    tool_call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"order": "A-1001"}'}}
    history = [
        {"role": "user", "content": "Where is order A-1001?"},
        {"role": "assistant", "content": "I will look it up.", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Shipped"},
    ]
    run_id = run_agent(provider, [], "It has shipped.", history, session_id="s")
    client = create_web_client(store)
    call_path = re.search(r'href="(/calls/\w+)"', client.get("/calls").text)[1]
    for path in (call_path, f"/runs/{run_id}", "/sessions/s"):
        text = extract_text(client.get(path).text)
        assert "I will look it up." in text and '{"order": "A-1001"}' in text
        assert "\\" not in text and '"arguments"' not in text


def test_session_shows_each_message_once(any_store, provider):
    llmguard.configure(workflows=UNSCORED_WORKFLOWS)
    messages, texts = [], []
    for number in range(3):
        texts += [f"Question {number}?", f"Result {number}", f"Answer {number}."]
        messages.append({"role": "user", "content": texts[-3]})
        run_agent(provider, [("find", {"page": number}, texts[-2])], texts[-1], messages, session_id="chat/7 é")
    page = get_page_text(create_web_client(any_store), "/sessions/chat%2F7%20%C3%A9%20")
    assert re.findall(r"(?:Question|Result|Answer) \d[?.]?", page) == texts


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"sample_rate": 0}, "not in the random sample (0% of"), ({"store_text": False}, "store_text is false")],
)
def test_pages_state_why_text_is_absent(store, provider, options, reason):
    llmguard.configure(**options)
    run_id = run_agent(provider, [("find", {}, "Two lamps")], "They are lamps.", session_id="s1")
    client = create_web_client(store, llmguard.settings.Settings(**options))
    for path in (f"/runs/{run_id}", "/sessions/s1"):
        page = get_page_text(client, path)
        assert "No text is stored" in page
        assert reason in page
        assert " find " in page


@pytest.mark.parametrize("kind", ["run", "session"])
def test_page_shows_verdict_on_whole_conversation(any_store, kind):
    call_id = add_call(any_store, **{f"{kind}_id": "c1"})
    judged = (JudgeScore("goal_met", 0.0, "The order was never refunded.", "judge", "1"),)
    client = create_web_client(any_store)
    assert "as a whole" not in get_page_text(client, f"/{kind}s/c1")
    with any_store.write() as db:
        conversations.insert_score(db, kind, "c1", call_id, Score("reject", Assessment("unscored"), judged))
    assert re.search("as a whole reject .*The order was never refunded", get_page_text(client, f"/{kind}s/c1"))


def test_long_run_is_loaded_with_few_queries_and_rendered_once(store, provider):
    llmguard.configure(workflows=UNSCORED_WORKFLOWS)
    run_id = run_agent(provider, [("find", {"page": n}, f"Result number {n}.") for n in range(40)], "Done.")
    statements = []
    sa.event.listen(store.engine, "before_cursor_execute", lambda *arguments: statements.append(arguments[2]))
    page = get_page_text(create_web_client(store), f"/runs/{run_id}")
    assert re.findall(r"Result number (\d+)", page) == [str(number) for number in range(40)]
    assert len(statements) < 20


def test_step_without_usage_has_no_token_counts(store):
    add_call(store, session_id="s", input_tokens=None, output_tokens=None)
    assert "– in" not in create_web_client(store).get("/sessions/s").raise_for_status().text


def test_run_list_is_filtered_and_paged(any_store, monkeypatch):
    monkeypatch.setattr(runs, "PAGE_SIZE", 2)
    labels = {"kind": "run", "workflow": "agent", "model": "m", "prompt_template": "v1", "sample_rate": 1}
    totals = {"step_count": 2, "tool_call_count": 1, "tool_error_count": 0, "sampled": True, "ended_at": 20_000}
    totals["awaits_tool"] = False
    rows = [
        {"id": f"r{n}", "started_at": 10_000 + n, "outcome": "error" if n % 2 else "completed", **labels, **totals}
        for n in range(8)
    ]
    with any_store.write() as db:
        db.execute(schema.runs.insert(), rows)
    client = create_web_client(any_store)
    page = client.get("/runs?outcome=error&since=10002").text
    assert "3 runs" in page
    page += client.get(re.search(r'rel="next"[^>]*href="([^"]+)"', page)[1].replace("&amp;", "&")).text
    assert re.findall(r'href="/runs/(\w+)"', page) == ["r7", "r5", "r3"]


@pytest.mark.parametrize(
    ("path", "status"),
    [("/runs/x", 404), ("/sessions/%00", 404), ("/runs?outcome=x", 400), ("/runs?since=x", 400), ("/runs?x=1", 400)],
)
def test_unknown_id_or_parameter_is_an_error(any_store, path, status):
    add_call(any_store)
    assert create_web_client(any_store).get(path).status_code == status
