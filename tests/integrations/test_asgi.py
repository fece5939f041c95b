from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import llmguard
import llmguard.testing
from tests.support import create_completion


def create_app(client, **options):
    def summary(request):
        return PlainTextResponse(create_completion(client).choices[0].message.content)

    routes = [Route("/orders/{id}/summary", summary)]
    return TestClient(Starlette(routes=routes, middleware=[Middleware(llmguard.WatchMiddleware, **options)]))


def test_route_and_headers_label_the_call(client, get_log_events):
    with create_app(client) as app:
        app.get("/orders/17/summary", headers={"X-User-Id": "u1", "X-Session-Id": "s1"})
    assert [(e["workflow"], e["user_id"], e["session_id"]) for e in get_log_events()] == [
        ("/orders/{id}/summary", "u1", "s1")
    ]


def test_describe_overrides_route_and_headers(client, get_log_events):
    app = create_app(client, describe=lambda request: {"workflow": "summary", "tenant": request.path_params["id"]})
    app.get("/orders/17/summary")
    assert [(event["workflow"], event["tenant"]) for event in get_log_events()] == [("summary", "17")]


def test_capture_collects_asgi_calls_without_emitting(client, get_log_events):
    with llmguard.testing.capture() as captured:
        create_app(client).get("/orders/17/summary")
        llmguard.feedback(captured.calls[0].id, accepted=False)
    llmguard.testing.assert_passed(captured)
    assert [call.output for call in captured.calls] == ["Hello there."]
    assert [request.accepted for request in captured.feedback] == [False]
    assert get_log_events() == []
