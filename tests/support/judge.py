"""Scripted judges, for the `provider` fixture."""

import json

from llmguard.judge import Judge
from llmguard.settings import JudgeSettings
from tests.support import get_telemetry


def create_judge(provider, usage_store=None, prices=None, cache=None, **settings):
    return Judge(
        JudgeSettings(**{"model": "local", "base_url": provider.url, **settings}),
        usage_store,
        prices,
        cache,
        get_telemetry(),
    )


def get_judge_input(request):
    return json.loads(request.json["messages"][1]["content"])


def make_judge_responder(rating=5, judge_claim=lambda claim: {"quotes": [], "label": "ungrounded"}, **ratings):
    """Return a provider answer that scores criteria from `ratings` or as `rating`, and claims with `judge_claim`."""

    def build_answer(request):
        if claims := get_judge_input(request).get("claims"):
            return json.dumps({key: judge_claim(claim) for key, claim in claims.items()})
        names = json.loads(request.json["messages"][0]["content"].rpartition("\n")[2])["properties"]
        return json.dumps({name: {"reason": f"On {name}.", "score": ratings.get(name, rating)} for name in names})

    return build_answer
