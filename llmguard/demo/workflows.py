"""The demo application's workflows without tools, trade extraction and support, and its simulated users.

All text is model-written. All random choices are seeded, so every process generates the same requests.
"""

import json
import random
import tomllib
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llmguard.records import Source

T = TypeVar("T")

TRADE_WORKFLOW = "trade_extraction"
GOOD_TEMPLATE, BAD_TEMPLATE = "extract-v7", "extract-v8"

TRADE_SCHEMA = {
    "type": "object",
    "properties": {
        "side": {"enum": ["buy", "sell"]},
        "symbol": {"type": "string"},
        "quantity": {"type": "integer"},
        "limit_price": {"type": ["number", "null"]},
    },
    "required": ["side", "symbol", "quantity", "limit_price"],
    "additionalProperties": False,
}

_TASK = (
    "Extract the order in a client's message as JSON with the keys side (buy or sell), symbol, "
    "quantity (a number of shares) and limit_price (null for a market order). "
)
TRADE_PROMPTS = {
    GOOD_TEMPLATE: _TASK + "Reply with the JSON object alone, without Markdown.",
    BAD_TEMPLATE: _TASK + "Be friendly: greet the client, and explain how you read the message.",
}
# Each prompt has a one-shot example, which small models need.
_EXAMPLE = '{"side": "sell", "symbol": "IBM", "quantity": 40, "limit_price": 181.5}'
_EXAMPLE_MESSAGE = "Please sell 40 IBM, limit 181.50."
_EXAMPLE_REPLIES = {GOOD_TEMPLATE: _EXAMPLE, BAD_TEMPLATE: f"Hello! I read that as a limit order:\n{_EXAMPLE}"}

_PRICES = {"AAPL": 230, "AMZN": 190, "BA": 170, "CSCO": 55, "DIS": 105, "JPM": 220, "KO": 65, "MSFT": 420, "NKE": 80}
_LIMIT_ORDERS = (
    "{side} {size} {symbol}, limit {price}",
    "Could you {side} {size} shares of {symbol} at ${price} or better? Good for the day.",
    "Morning. We would like to {side} {size} {symbol} with a limit of {price}. Thanks.",
    "{symbol}: {side} {size} @ {price}, please confirm when done",
    "As agreed on the call, {side} {size} {symbol} for the growth fund. Our limit is ${price}.",
)
_MARKET_ORDERS = (
    "Please {side} {size} {symbol} at market.",
    "{side} {size} {symbol} now, whatever the price",
    "We are rebalancing today, so {side} {size} shares of {symbol} at the market, please.",
)

SUPPORT_WORKFLOW = "support_rag"
SUPPORT_TEMPLATE = "support-v3"
QUESTION_LABEL = "Question: "

_SUPPORT_PROMPT = "You answer a shop's customers in one or two sentences, from the help pages that you are given."

_USER_COUNT = 400
_FEEDBACK_PROBABILITY = 0.6


def cycle_shuffled(items: Sequence[T], seed: str) -> Iterator[T]:
    """Yield all items in a shuffled order, repeatedly."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(items, len(items))


def cycle_booleans(true_count: int, period: int, seed: str) -> Iterator[bool]:
    """Yield True exactly `true_count` times in each cycle of `period` values."""
    return cycle_shuffled([index < true_count for index in range(period)], seed)


class Trade(NamedTuple):
    message: str
    order: dict[str, Any]  # The correct extraction.
    in_thousands: bool  # The quantity has a suffix, as in "5k".


def _build_trade_messages(trade: Trade, template: str) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": TRADE_PROMPTS[template]},
        {"role": "user", "content": _EXAMPLE_MESSAGE},
        {"role": "assistant", "content": _EXAMPLE_REPLIES[template]},
        {"role": "user", "content": trade.message},
    ]


@cache
def generate_trades() -> dict[str, Trade]:
    """Return the trades, keyed by message. A provider in another process generates the same ones."""
    rng = random.Random("trades")
    return {trade.message: trade for trade in (_generate_trade(rng) for _ in range(1200))}


def _generate_trade(rng: random.Random) -> Trade:
    side, symbol = rng.choice(("buy", "sell")), rng.choice(list(_PRICES))
    in_thousands, has_limit = rng.random() < 0.25, rng.random() < 0.7
    quantity = rng.randint(2, 30) * 1000 if in_thousands else rng.randint(1, 120) * 25
    price = round(_PRICES[symbol] * rng.uniform(0.95, 1.05), 1)
    size = f"{quantity // 1000}k" if in_thousands else f"{quantity:,}"
    template = rng.choice(_LIMIT_ORDERS if has_limit else _MARKET_ORDERS)
    order = {"side": side, "symbol": symbol, "quantity": quantity, "limit_price": price if has_limit else None}
    return Trade(template.format(side=side, size=size, symbol=symbol, price=f"{price:.2f}"), order, in_thousands)


class Question(NamedTuple):
    text: str
    topic: str
    sources: tuple[Source, ...]
    faithful_answer: str
    hallucinated_answer: str

    @property
    def message(self) -> str:
        pages = "\n\n".join(source.text for source in self.sources)
        return f"Help pages:\n{pages}\n\n{QUESTION_LABEL}{self.text}"


def _build_support_messages(question: Question) -> list[dict[str, str]]:
    return [{"role": "system", "content": _SUPPORT_PROMPT}, {"role": "user", "content": question.message}]


@cache
def load_questions() -> dict[str, Question]:
    """Return the questions, keyed by message. Each has one relevant and one irrelevant source."""
    topics = tomllib.loads(Path(__file__).with_name("support.toml").read_text(encoding="utf-8"))
    pages = [Source(" ".join(topic["page"].split()), name) for name, topic in topics.items()]
    questions = [
        Question(text, name, (pages[index], pages[index - 1]), faithful, hallucinated)
        for index, (name, topic) in enumerate(topics.items())
        for text, faithful, hallucinated in topic["questions"]
    ]
    return {question.message: question for question in questions}


class Visit(NamedTuple):
    workflow: str
    prompt_template: str
    messages: list[dict[str, Any]]
    sources: tuple[Source, ...]
    user_id: str
    tag: str
    streamed: bool = False
    submitted_order: dict[str, Any] | None = None  # The corrected order that the user submits as feedback.
    tenant: str | None = None
    tools: tuple[dict[str, Any], ...] = ()

    def get_submitted_order(self, output: str) -> dict[str, Any] | None:
        """Return the user's feedback. There is none if `output` is not JSON, because the form cannot display it."""
        try:
            json.loads(output)
        except ValueError:
            return None
        return self.submitted_order


class SimulatedUsers:
    def __init__(self) -> None:
        self._rng = random.Random("visitors")
        self._trades = cycle_shuffled(list(generate_trades().values()), "trades")
        self._questions = cycle_shuffled(list(load_questions().values()), "questions")

    def generate_visits(self, template: str, order_count: int, question_count: int) -> list[Visit]:
        """Return one minute's visits in random order. `template` is the active extraction prompt."""
        visits = [self._generate_order_visit(template) for _ in range(order_count)]
        visits += [self._generate_question_visit() for _ in range(question_count)]
        self._rng.shuffle(visits)
        return visits

    def _generate_order_visit(self, template: str) -> Visit:
        trade = next(self._trades)
        tag = "market" if trade.order["limit_price"] is None else "limit"
        order = trade.order if self._rng.random() < _FEEDBACK_PROBABILITY else None
        messages, sources = _build_trade_messages(trade, template), (Source(trade.message, "message"),)
        return Visit(TRADE_WORKFLOW, template, messages, sources, choose_user_id(self._rng), tag, submitted_order=order)

    def _generate_question_visit(self) -> Visit:
        question = next(self._questions)
        messages = _build_support_messages(question)
        return Visit(
            SUPPORT_WORKFLOW,
            SUPPORT_TEMPLATE,
            messages,
            question.sources,
            choose_user_id(self._rng),
            question.topic,
            True,
        )


def choose_user_id(rng: random.Random) -> str:
    return f"user-{rng.randrange(_USER_COUNT):03}"
