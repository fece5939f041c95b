"""The judge: scores answers on criteria and verifies claims through structured-output requests."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import msgspec
from msgspec.structs import astuple

from llmguard.errors import JudgeError, SettingsError
from llmguard.judge import context, prompts
from llmguard.judge.budget import Budget, InMemoryUsageStore, UsageStore
from llmguard.judge.claims import (
    CLAIM_INSTRUCTIONS,
    CLAIMS_PER_REQUEST,
    QuoteIndex,
    build_judgments_type,
    convert_judgments,
    get_claim_key,
)
from llmguard.judge.conversation import CONVERSATION_INSTRUCTIONS, CONVERSATION_RUBRICS, build_conversation_input
from llmguard.judge.endpoint import JudgeEndpoint
from llmguard.judge.prompts import (
    RUBRICS,
    SCORING_INSTRUCTIONS,
    build_ratings_type,
    build_scoring_instructions,
    normalize_rating,
)
from llmguard.records import CheckResult, Choice, ClaimVerdict, JudgeScore, Prompt, Source, Transcript
from llmguard.settings import JudgeSettings, Price
from llmguard.telemetry import Telemetry
from llmguard.telemetry.catalog import JUDGE_REQUESTS

T = TypeVar("T")

MAX_REASON_CHARS = 600
MAX_ECHOED_REPLY_CHARS = 4000

_SNAPSHOT_SUFFIX = re.compile(r"[-@](?:\d{4}-\d{2}-\d{2}|\d{8}|\d{4}|\d{2}-\d{2}|\d{3})(?=$|-preview$|-v\d)")
# Hosted models whose undated name is an alias for changing weights. An open-weight model's name is one release.
_HOSTED_MODEL_PREFIX = re.compile(r"(?:chat)?gpt-(?!oss)|o\d(?:-|$)|claude-|gemini-|grok-|deepseek-(?:chat|reasoner)")


class ReplyCache(Protocol):
    """Valid replies, keyed by a hash of the model, the base URL and the messages. A dict satisfies this protocol."""

    def get(self, key: str, /) -> str | None: ...

    def __setitem__(self, key: str, reply: str, /) -> None: ...


class _PingReply(msgspec.Struct):
    ready: bool


class Judge:
    """A thread-safe judge. It sends text unchanged, so callers must mask it first."""

    def __init__(
        self,
        settings: JudgeSettings,
        usage_store: UsageStore | None = None,
        prices: Mapping[str, Price] | None = None,
        cache: ReplyCache | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        self.settings, self.model = settings, settings.model
        self._telemetry = telemetry or Telemetry()
        self.budget = Budget(settings, usage_store or InMemoryUsageStore(), prices or {}, self._telemetry)
        self._rubrics = RUBRICS | settings.rubrics
        self._endpoint = JudgeEndpoint(settings, self.budget, self._telemetry)
        self._cache = cache
        rubric_lines = (f"{name}: {rubric}" for name, rubric in sorted(self._rubrics.items()))
        prompt_hash = prompts.compute_prompt_hash(SCORING_INSTRUCTIONS, CLAIM_INSTRUCTIONS, *rubric_lines)
        self.version = f"{self.model}@{prompt_hash}"
        rubrics = {name: settings.rubrics.get(name, rubric) for name, rubric in CONVERSATION_RUBRICS.items()}
        self._conversation_instructions = build_scoring_instructions(rubrics, CONVERSATION_INSTRUCTIONS)
        # Conversations are calibrated separately: agreement on single answers says little about them.
        conversation_hash = prompts.compute_prompt_hash(self._conversation_instructions)
        self.conversation_version = f"{self.model}@{conversation_hash}/conversations"

    def close(self) -> None:
        self._endpoint.close()

    def log_model_warnings(self, models_under_test: Sequence[str]) -> None:
        for warning in get_model_warnings(self.settings, models_under_test):
            self._telemetry.warn_once(warning, warning)

    def ping(self) -> None:
        """Send a minimal request to test the configuration. Raise JudgeError, which names the fix, if it fails."""
        self.request_structured_output("Set `ready` to true.", {}, _PingReply, use_cache=False)

    def score_criteria(
        self, transcript: Transcript, criteria: Sequence[str] | None = None, checks: Sequence[CheckResult] = ()
    ) -> tuple[JudgeScore, ...]:
        """Score all criteria in one request. If the request fails, each score is None and has the error as reason."""
        names = tuple(dict.fromkeys(self.settings.criteria if criteria is None else criteria))
        if not names:
            return ()
        try:
            self.settings.check_criteria(names)
        except ValueError as error:
            raise SettingsError(str(error)) from None
        instructions = build_scoring_instructions({name: self._rubrics[name] for name in names})

        def build_input() -> tuple[dict[str, Any], list[str]]:
            if not transcript.answer.strip() and not transcript.tool_calls:
                raise JudgeError("the answer is empty")
            return context.build_judge_input(transcript, checks, self.settings.max_input_chars)

        return self._request_scores(instructions, names, build_input)

    def score_conversation(self, conversation: Prompt, sources: Sequence[Source] = ()) -> tuple[JudgeScore, ...]:
        """Score a whole run or session, including its last reply, in one request. It fails as `score_criteria` does."""
        build_input = functools.partial(build_conversation_input, conversation, sources, self.settings.max_input_chars)
        return self._request_scores(self._conversation_instructions, tuple(CONVERSATION_RUBRICS), build_input)

    def verify_claims(self, claims: Sequence[str], sources: Sequence[Source], answer: str = "") -> list[ClaimVerdict]:
        """Return one verdict per claim, in order. On failure, the JudgeError carries the verdicts obtained so far."""
        verdicts: dict[int, ClaimVerdict] = {}
        try:
            for start in range(0, len(claims), CLAIMS_PER_REQUEST):
                self._verify_batch(claims[start : start + CLAIMS_PER_REQUEST], start, sources, answer, verdicts)
        except JudgeError as error:
            error.reached = list(verdicts.values())
            raise
        return [verdicts[index] for index in range(len(claims))]

    def request_structured_output(
        self,
        instructions: str,
        judge_input: Mapping[str, Any],
        reply_type: type[T],
        *,
        validate: Callable[[T], object] | None = None,
        use_cache: bool = True,
    ) -> T:
        """Return the reply as a `reply_type` struct, after at most one repair request. Raise JudgeError otherwise.

        Untrusted text must be in `judge_input`, never in `instructions`. `validate` rejects a reply by raising
        ValueError, whose message is sent to the judge in the repair request.
        """
        schema = prompts.build_strict_schema(reply_type)
        messages = prompts.build_messages(instructions, judge_input, schema)
        cache = self._cache if use_cache else None
        cache_key = hashlib.sha256(msgspec.json.encode([self.model, self.settings.base_url, messages])).hexdigest()

        def parse_choice(choice: Choice) -> T:
            if choice.finish_reason == "length":
                raise ValueError("it was cut off at the token limit, so it must be shorter")
            value = prompts.decode_reply(choice.answer, reply_type)
            if validate:
                validate(value)
            return value

        cached_reply = None if cache is None else cache.get(cache_key)
        if cached_reply is not None:
            with suppress(ValueError):  # The release that cached the reply may have validated less.
                return parse_choice(Choice(answer=cached_reply))
        value = self._request_with_repair(messages, schema, parse_choice)
        if cache is not None:
            cache[cache_key] = msgspec.json.encode(value).decode()
        return value

    def _request_scores(
        self, instructions: str, names: tuple[str, ...], build_input: Callable[[], tuple[dict[str, Any], list[str]]]
    ) -> tuple[JudgeScore, ...]:
        """Score the criteria `names`. `build_input` returns the judge's input, and notes to append to each reason."""
        make_score = functools.partial(
            JudgeScore, model=self.model, prompt_hash=prompts.compute_prompt_hash(instructions)
        )
        try:
            judge_input, notes = build_input()
            ratings = self.request_structured_output(instructions, judge_input, build_ratings_type(names))
        except JudgeError as error:
            return tuple(make_score(name, None, str(error)) for name in names)
        reason_suffix = "".join(f" ({note})" for note in notes)
        return tuple(
            make_score(name, normalize_rating(rating.score), rating.reason.strip()[:MAX_REASON_CHARS] + reason_suffix)
            for name, rating in zip(names, astuple(ratings), strict=True)
        )

    def _verify_batch(
        self,
        claims: Sequence[str],
        start_index: int,
        sources: Sequence[Source],
        answer: str,
        verdicts: dict[int, ClaimVerdict],
    ) -> None:
        """Add the verdicts for `claims` to `verdicts`. The valid ones are added even if the reply is then rejected."""
        max_chars = context.get_remaining_chars(len(answer) + sum(map(len, claims)), self.settings.max_input_chars)
        passages, is_excerpted = context.select_sources(claims, sources, max_chars)
        keys, quote_index = list(map(get_claim_key, range(len(claims)))), QuoteIndex(passages)
        judge_input = {
            "sources": context.serialize_sources(passages),
            **({"notes": [context.EXCERPTS_NOTE]} if is_excerpted else {}),
            "answer": answer,
            "claims": dict(zip(keys, claims, strict=True)),
        }

        def collect_verdicts(judgments: msgspec.Struct) -> None:
            batch_verdicts = convert_judgments(judgments, quote_index, start_index)
            verdicts.update({verdict.index: verdict for verdict in batch_verdicts if verdict})
            invalid_keys = [key for key, verdict in zip(keys, batch_verdicts, strict=True) if not verdict]
            if invalid_keys:
                raise ValueError(f"the quotes for {', '.join(invalid_keys)} must stand in the sources word for word")

        reply_type = build_judgments_type(len(claims))
        self.request_structured_output(CLAIM_INSTRUCTIONS, judge_input, reply_type, validate=collect_verdicts)

    def _request_with_repair(
        self, messages: list[dict[str, str]], schema: dict[str, Any], parse_choice: Callable[[Choice], T]
    ) -> T:
        max_tokens = self.settings.max_output_tokens
        for _ in range(2):
            choice = self._endpoint.request_completion(messages, schema, max_tokens)
            try:
                value = parse_choice(choice)
            except ValueError as error:
                problem = str(error)
            else:
                self._telemetry.increment(JUDGE_REQUESTS, "ok")
                return value
            self._telemetry.increment(JUDGE_REQUESTS, "invalid")
            messages = [
                *messages,
                {"role": "assistant", "content": choice.answer[:MAX_ECHOED_REPLY_CHARS] or "(nothing)"},
                {"role": "user", "content": prompts.REPAIR_TEMPLATE.format(problem=problem)},
            ]
            if choice.finish_reason == "length":
                max_tokens *= 2  # A reasoning model can use the whole limit before it produces any output.
        raise JudgeError(f"the judge's reply could not be used, even after a repair attempt: {problem}", "invalid")


def get_model_warnings(settings: JudgeSettings, models_under_test: Iterable[str] = ()) -> list[str]:
    """Return a warning for each property of the judge model that makes its scores less reliable."""
    model, warnings = settings.model, []
    name = _normalize_model_name(model)
    if any(_get_model_family(other) == _get_model_family(model) for other in models_under_test):
        warnings.append(f"the judge, {model}, is also the model under test, and models favor their own answers")
    if name.endswith("latest") or (_HOSTED_MODEL_PREFIX.match(name) and not _SNAPSHOT_SUFFIX.search(name)):
        warnings.append(f"the judge, {model}, looks like an alias, so its scores may change: use a dated snapshot")
    return warnings


def _normalize_model_name(model: str) -> str:
    """Return `model` in lowercase, without a provider prefix such as `openai/`."""
    return model.casefold().rpartition("/")[2]


def _get_model_family(model: str) -> str:
    return _SNAPSHOT_SUFFIX.sub("", _normalize_model_name(model)).removesuffix("latest").rstrip("-:")
