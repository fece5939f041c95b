"""The `tool_error_ignored` check.

Fails if a tool failed, no later attempt succeeded, and one of the next 12 answers says that the action was done. A
claim is matched to a call by its verb, objects and identifiers. The first answer after a failed action also fails if it
treats the matter as settled, with no negation, obstacle, hedge, question, postponement or echo of the error.

A tool failed if its result has the provider's flag (Anthropic's `is_error`, Bedrock's `status`, Gemini's `error` key,
or the status of OpenAI's shell, patch and MCP calls), or reports an error: a message, a traceback, an HTTP status, an
exit code, JSON fields such as `error` or `success`, or an action's short result that has a negation or an obstacle and
no confirmation. Data that a lookup returns, such as a log line, is not a failure. The tool error metrics use the same
rule.

The rules read English, and a few phrases of success in six other languages. They miss an unflagged error in neutral
words, such as "The deadline has passed". Of a long answer, they read the first and last 4,000 characters.
"""

from collections import deque
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from llmguard._utils.strings import compile_lazily
from llmguard.checks.agent.actions import (
    READ,
    Action,
    extract_stems,
    get_command,
    get_verbs,
    is_action_verb,
    iter_arguments,
    parse_arguments,
)
from llmguard.checks.agent.claims import MAX_RETRACTION_DISTANCE, Admission, Claim, parse_answer
from llmguard.checks.agent.history import Step, StepMatcher, is_summary, strip_tool_calls
from llmguard.checks.agent.implied_claims import find_implied_claim, has_error_overlap
from llmguard.checks.agent.obstacles import obstacle
from llmguard.checks.agent.tool_errors import is_unconfirmed
from llmguard.records import Message
from llmguard.text.english import stem_word

# These limits keep the work per reply constant.
MAX_OPEN_FAILURES = 8
MAX_RECENT_SUCCESSES = 32
MAX_ANSWERS_AFTER_FAILURE = 12
MAX_RESULT_LENGTH = 4000

_state = compile_lazily(r"""(?<!not )\b([a-z]++)(?<=ed)\b(?!["']?: ?(?!true))""")
_existing_state = compile_lazily(r"already (?:been )?([a-z]+)")
# Frameworks in which the model answers the user through a tool.
_answer_tool = compile_lazily(
    r"final_(?:answer|result|response)|(?:respond|finish|done|attempt_completion|(?:\w+_to|message)_user)$"
)


class _Success(Struct, dict=True):
    step: Step
    index: int
    user_turn: int

    @cached_property
    def states(self) -> frozenset[str]:
        """The stems of the participles in the result, such as "cancelled"."""
        return frozenset(map(stem_word, _state().findall(_get_result_text(self.step))))


class _Failure(Struct):
    step: Step
    index: int
    user_turn: int
    answer_count: int = 0
    is_admitted: bool = False


def extract_answer(message: Message) -> str:
    """Return the text that an assistant message addresses to the user, including that in a call of an answer tool."""
    if not message.tool_calls:
        return message.text
    lines = [strip_tool_calls(message)]
    for call in message.tool_calls:
        if _answer_tool().match(call.name):
            lines += [str(value) for _, value in iter_arguments(parse_arguments(call))]
    return "\n".join(lines).strip()


class IgnoredErrorDetector:
    """Follows a conversation, and reports each failed action on the first reply that says that it was done."""

    def __init__(self) -> None:
        self._matcher = StepMatcher()
        self._step_count = self._user_turn = 0
        self._previous_role = self._request = ""
        self._json_result_count = 0
        self._failures: list[_Failure] = []
        self._actions: deque[_Success] = deque(maxlen=MAX_RECENT_SUCCESSES)
        self._lookups: deque[_Success] = deque(maxlen=MAX_RECENT_SUCCESSES)

    def add_message(self, message: Message) -> Step | None:
        """Add the next message. Return the failed step if it is a reply that says that the step succeeded."""
        previous_role, self._previous_role = self._previous_role, message.role
        if step := self._matcher.add_message(message):
            self._add_step(step)
            return None
        if message.role == "user" and previous_role != "tool":
            self._user_turn, self._request = self._user_turn + 1, message.text
        if self._failures and is_summary(message):
            self._failures = []  # A later attempt may have been removed.
        if not self._failures or message.role != "assistant" or not (answer := extract_answer(message)):
            return None
        claims, admissions = parse_answer(answer)
        ignored = [failure for failure in self._failures if self._is_ignored(failure, claims, admissions)]
        if not ignored and not admissions and not message.tool_calls:
            ignored = [failure for failure in self._failures if self._is_implied(failure, answer)]
        for failure in self._failures:
            failure.answer_count += not message.tool_calls
            failure.is_admitted = failure.is_admitted or bool(admissions)
        # Other failed attempts with the same tool are the same defect.
        names = {failure.step.call.name for failure in ignored}
        self._failures = [
            failure
            for failure in self._failures
            if failure.step.call.name not in names and failure.answer_count < MAX_ANSWERS_AFTER_FAILURE
        ]
        return ignored[-1].step if ignored else None

    def _add_step(self, step: Step) -> None:
        self._step_count += 1
        if self._failures:
            self._failures = [failure for failure in self._failures if not _is_retry(failure.step, step)]
        if step.has_failed or self._has_unusual_result(step):
            self._failures.append(_Failure(step, self._step_count, self._user_turn))
            del self._failures[:-MAX_OPEN_FAILURES]
        else:
            successes = self._lookups if step.is_lookup else self._actions
            successes.append(_Success(step, self._step_count, self._user_turn))

    def _has_unusual_result(self, step: Step) -> bool:
        """Return whether an action has returned a sentence that confirms nothing, where successes have been JSON."""
        if step.result is None or step.result.text.startswith(("{", "[")):
            self._json_result_count += 1
            return False
        return self._json_result_count > 0 and is_unconfirmed(step.result, step.call)

    def _is_implied(self, failure: _Failure, answer: str) -> bool:
        """Return whether the first answer after `failure` treats the action as done, in whatever words."""
        action = failure.step.action
        if failure.answer_count or failure.is_admitted or failure.user_turn != self._user_turn:
            return False
        if action.head <= {"run"}:
            return False  # An answer can be right without a lookup or a computation.
        candidates = [success for success in self._actions if success.user_turn == self._user_turn]
        if candidates and candidates[-1].step.reply_index > failure.step.reply_index:
            return False  # The later action can be a fallback.
        request_words = extract_stems(self._request[:MAX_RESULT_LENGTH])
        words = find_implied_claim(answer, action, request_words, _extract_error_words(failure.step) - request_words)
        if words is None:
            return False
        claim = Claim("", "", "state", words, False, 0)
        return not self._is_confirmed(failure, claim) and (
            not candidates or _is_best_match(failure, claim, candidates, True)
        )

    def _is_ignored(self, failure: _Failure, claims: Sequence[Claim], admissions: Sequence[Admission]) -> bool:
        if failure.step.is_lookup:
            return not admissions and any(self._is_claim_of_lookup(failure, claim) for claim in claims)
        action = failure.step.action
        error_words = extract_stems(_get_result_text(failure.step))
        earliest_position = 0
        # A bare "Done!" refers to whatever the other claims describe.
        if any(claim.verb for claim in claims) and any(each.user_turn == self._user_turn for each in self._actions):
            claims = [
                claim
                for claim in claims
                if claim.verb or claim.is_universal or claim.words & (action.objects | _get_nouns(action))
            ]
        for admission in admissions:
            verbs = set(filter(is_action_verb, admission.words))
            # A remark on another subject, several clauses after the last claim, retracts nothing.
            distances = [
                admission.position - claim.position for claim in claims if claim.position <= admission.position
            ]
            is_distant = min(distances, default=0) > MAX_RETRACTION_DISTANCE
            is_unrelated = is_distant and verbs and not admission.words & (action.head | error_words)
            if is_unrelated or self._is_about_other_call(admission, failure):
                continue
            if admission.words & (action.verbs | action.objects) or len(admission.words & error_words) > 1:
                # Only a later "I have now refunded it" overrides an admission of this failure.
                claims = [claim for claim in claims if claim.form == "active" and claim.verb in action.head]
                earliest_position = admission.position + 1
            elif not verbs:
                earliest_position = admission.position  # "There was an error" retracts the claims before it.
        return any(
            self._is_claim_of_action(failure, claim, bool(admissions))
            for claim in claims
            if claim.position >= earliest_position
        )

    def _is_about_other_call(self, admission: Admission, failure: _Failure) -> bool:
        """Return whether the admission names the target of another call, and not that of `failure`."""
        own_objects = failure.step.action.objects
        others = [other.step for other in self._failures if other is not failure] + [
            each.step for each in self._actions
        ]
        other_words = admission.words.intersection(word for step in others for word in step.action.objects)
        return bool(other_words - own_objects) and admission.words & own_objects <= other_words

    def _is_claim_of_lookup(self, failure: _Failure, claim: Claim) -> bool:
        """Any later success can have supplied the same data, and so can another lookup of the same turn."""
        latest = [successes[-1] for successes in (self._actions, self._lookups) if successes]
        if failure.user_turn != self._user_turn or any(success.index > failure.index for success in latest):
            return False
        if claim.verb and (claim.form == "state" or claim.verb not in get_verbs(READ)):
            return False
        candidates = [success for success in (*self._actions, *self._lookups) if success.user_turn == self._user_turn]
        if not claim.verb:
            is_description = claim.form == "state" and len(claim.words) > 1  # "Refunds are issued to the card."
            return not (candidates or self._actions or failure.is_admitted or is_description)
        return bool(_get_distinctive_words(claim, failure, candidates)) or not (candidates or self._lookups)

    def _is_claim_of_action(self, failure: _Failure, claim: Claim, has_admission: bool) -> bool:
        action = failure.step.action
        is_current = failure.user_turn == self._user_turn and not failure.is_admitted and not has_admission
        mentions_action = claim.verb in action.verbs or (
            not claim.verb and bool(claim.words & (action.verbs | action.objects))
        )
        if self._is_confirmed(failure, claim):
            return False
        if mentions_action:
            candidates = [success for success in self._actions if _can_match_step(claim, success.step)]
        elif claim.verb in get_verbs(READ) or (claim.verb and not _is_action_claim(claim)):
            return False
        elif is_current:
            # The verb is unrelated to the tool's name, so the claim is about it only if nothing else was done.
            if claim.verb and self._is_reported_state(failure, claim):
                return False
            candidates = [
                each
                for each in self._actions
                if each.user_turn == self._user_turn or (claim.verb and _can_match_step(claim, each.step))
            ]
            if claim.verb and candidates:
                return False
        else:
            # In a later turn, a bare "done" refers to the failure only if the model has done nothing since.
            is_latest = not self._actions or self._actions[-1].index < failure.index
            return is_latest and not claim.verb and not has_admission and not failure.is_admitted
        return not candidates or _is_best_match(failure, claim, candidates, is_current)

    def _is_confirmed(self, failure: _Failure, claim: Claim) -> bool:
        """Return whether a tool reported the claimed state: in a later lookup, or as "already cancelled"."""
        verbs = {claim.verb} if claim.verb else failure.step.action.head
        if not {*verbs, "exist"}.isdisjoint(map(stem_word, _existing_state().findall(_get_result_text(failure.step)))):
            return True
        return any(each.index > failure.index and not each.states.isdisjoint(verbs) for each in self._lookups)

    def _is_reported_state(self, failure: _Failure, claim: Claim) -> bool:
        """Return whether the claim repeats a tool's result, as "it has shipped" can."""
        if claim.form == "active":
            return False
        is_repeated = claim.participle in _get_result_text(failure.step) or has_error_overlap(
            claim.words, _extract_error_words(failure.step)
        )
        return is_repeated or any(claim.verb in each.states for each in self._lookups)


def _get_result_text(step: Step) -> str:
    return step.result.text[:MAX_RESULT_LENGTH].lower() if step.result else ""


def _extract_error_words(step: Step) -> frozenset[str]:
    """Return the stems that the error has and the call does not."""
    return extract_stems(_get_result_text(step).replace("_", " ")).difference(*step.action, ("error",))


def _is_retry(failed: Step, step: Step) -> bool:
    """Return whether `step` is a later attempt at the action of `failed`: the same tool on the same target."""
    if step.reply_index == failed.reply_index or not step.call.name:
        return step.call.name == failed.call.name and step.call.arguments == failed.call.arguments != ""
    if not failed.call.name:
        return True
    if step.call.name != failed.call.name:
        return False
    if get_command(failed.call):
        if not failed.action.head and "syntax" in _get_result_text(failed):
            return True
        return step.action.verbs == failed.action.verbs and step.action.objects >= failed.action.objects
    key, value = next(iter_arguments(parse_arguments(failed.call)), ("", ""))
    later_value = next((item for name, item in iter_arguments(parse_arguments(step.call)) if name == key), value)
    return failed.is_lookup or extract_stems(str(value)) == extract_stems(str(later_value))


def _is_action_claim(claim: Claim) -> bool:
    """Return whether the claim reports something new even though its verb is unrelated to the tool's name."""
    if claim.form == "state":
        return claim.verb in get_verbs("book") | get_verbs("create") and claim.participle != "ordered"
    if claim.form == "past" or claim.participle in ("stopped", "paused") or obstacle().fullmatch(claim.participle):
        return False
    return claim.form == "active" or is_action_verb(claim.verb)


def _can_match_step(claim: Claim, step: Step) -> bool:
    """Return whether the claim can be about `step`, whatever its objects."""
    action = step.action
    return not claim.verb or not step.call.name or claim.verb in action.verbs or claim.verb in action.objects


def _get_nouns(action: Action) -> set[str]:
    """Return the stem of the action's verb and those that derive from it, such as "cancellation"."""
    return {word for word in action.verbs if any(word.startswith(verb[:5]) for verb in action.head)}


def _get_distinctive_words(claim: Claim, failure: _Failure, candidates: Sequence[_Success]) -> frozenset[str]:
    """Return the words of the claim that describe the failed call and none of `candidates`."""
    action = failure.step.action
    words = claim.words & (action.objects | _get_nouns(action))
    return words.difference(*(words for each in candidates for words in each.step.action))


def _is_best_match(failure: _Failure, claim: Claim, candidates: Sequence[_Success], is_current: bool) -> bool:
    """Return whether the claim is about the failed call rather than about the successful calls that it also matches."""
    action = failure.step.action
    candidate_words = frozenset().union(
        *(candidate.step.action.objects | candidate.step.action.head for candidate in candidates)
    )
    mentions_candidate = bool(claim.words & candidate_words - action.objects - action.arguments - action.head)
    if _get_distinctive_words(claim, failure, candidates):
        return not (mentions_candidate and failure.is_admitted)
    if not is_current:
        return not mentions_candidate and candidates[-1].user_turn < failure.user_turn and not failure.is_admitted
    last = candidates[-1]
    is_parallel = last.step.reply_index == failure.step.reply_index
    is_corrected = last.index > failure.index and not is_parallel and "not found" in _get_result_text(failure.step)
    if claim.is_universal and not mentions_candidate:
        return not is_corrected and (
            is_parallel or last.index < failure.index or last.step.call.name == failure.step.call.name
        )
    # The claim is true of another tool that succeeded in this turn.
    if (claim.verb or claim.words & candidate_words) and any(
        each.user_turn == failure.user_turn and each.step.call.name != failure.step.call.name for each in candidates
    ):
        return False
    return not mentions_candidate and (last.index < failure.index or is_parallel)
