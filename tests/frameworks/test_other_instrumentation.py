import json
import subprocess
import sys

import pytest

from tests.frameworks import recipes

pytestmark = recipes.require_packages(
    opentelemetry__instrumentation__genai="opentelemetry-instrumentation-genai-openai"
)

# In a process of its own, because a tracer provider can be set only once.
APP = """
import json
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

exporter = InMemorySpanExporter()
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(SimpleSpanProcessor(exporter))

RECIPE

request = {"model": "gpt-4o-mini", "messages": [{"role": "user", "content": "Refunds?"}]}
with trace.get_tracer("app").start_as_current_span("request"), llmguard.watch("beside"):
    plain = client.chat.completions.create(**request).choices[0].message.content
    chunks = client.chat.completions.create(**request, stream=True)
    streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
llmguard.flush(60)
spans = exporter.get_finished_spans()
scope_of = {span.context.span_id: span.instrumentation_scope.name for span in spans}
family = [(scope_of[span.context.span_id], scope_of[span.parent.span_id]) for span in spans if span.parent]
print(json.dumps({"answers": [plain, streamed], "family": family, "traces": [span.context.trace_id for span in spans]}))
"""


@pytest.mark.parametrize("wrap_first", [False, True])
def test_both_record_each_call_once_in_either_order(wrap_first, store):
    *imports, instrument, wrap = recipes.get_code_blocks("Beside other instrumentation")[0].splitlines()
    recipe = "\n".join([*imports, *([wrap, instrument] if wrap_first else [instrument, wrap])])
    done = subprocess.run([sys.executable, "-c", APP.replace("RECIPE", recipe)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen, other_scope = json.loads(done.stdout), "opentelemetry.instrumentation.genai.openai"
    assert seen["answers"] == [recipes.ANSWER] * 2
    assert sorted(seen["family"]) == [["llmguard", other_scope]] * 2 + [[other_scope, "app"]] * 2
    (trace,) = set(seen["traces"])
    assert [(call.status, call.trace_id) for call in recipes.get_recorded_calls(store, "beside")] == [
        ("ok", f"{trace:032x}")
    ] * 2
    assert "llmguard_warning" not in done.stderr
