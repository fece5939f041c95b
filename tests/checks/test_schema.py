import json
import socket
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from llmguard.checks import describe_validation_error
from tests.checks.helpers import assert_check_passes, get_failed_checks, run_checks


class Leg(BaseModel):
    model_config = ConfigDict(extra="forbid")
    side: Literal["buy", "sell"]
    quantity: int | None = None


class Trade(BaseModel):
    legs: list[Leg] = []
    owners: dict[str, int] = {}
    best: Leg | None = None
    note: str = ""

    @field_validator("note")
    @classmethod
    def reject_note(cls, note):
        raise (KeyError if note == "bug" else ValueError)(note)


def make_request_body(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def get_schema_outcome(value, schema):
    return run_checks(json.dumps(value), schema=schema)["schema"].outcome


def test_schema_precedence_is_scope_then_workflow_then_request():
    body, workflow = make_request_body({"type": "string"}), {"schema": {"type": "integer"}}
    assert get_failed_checks("1", body=body) == {"schema"}
    assert_check_passes("schema", "1", body=body, workflow=workflow)
    assert get_failed_checks("1", body=body, workflow=workflow, schema={"type": "null"}) == {"schema"}


def test_null_passes_where_the_schema_allows_it():
    assert_check_passes("schema", "null", body=make_request_body({"type": ["object", "null"], "required": ["a"]}))


@pytest.mark.parametrize("schema", [Trade, Trade.model_json_schema()], ids=["model", "json"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"legs": [{"side": "jane"}]}, ["$.legs[0].side", "buy", "sell"]),
        ({"legs": [{"side": "buy", "quantity": "jane"}]}, ["$.legs[0].quantity", "integer"]),
        ({"legs": [{"side": "buy", "jane": 1}]}, ["$.legs[0] has a field"]),
        ({"owners": {"jane": "jane"}}, ["$.owners.*", "integer"]),
        ({"owners": {"4155552671": "x"}}, ["$.owners", "*"]),
        ({"best": {}}, ["$.best", "side", "required"]),
    ],
)
def test_reason_names_the_path_and_rule_but_no_value_or_data_key(schema, value, expected):
    reason = run_checks(json.dumps(value), schema=schema)["schema"].reason
    assert all(part in reason for part in expected), reason
    assert "jane" not in reason
    assert "415" not in reason


def test_map_keys_are_treated_as_data():
    reason = run_checks('{"jane": "x"}', schema={"additionalProperties": {"type": "integer"}})["schema"].reason
    assert reason == "$.* must be of type integer (type)"


def test_validator_message_is_not_included():
    with pytest.raises(ValidationError) as caught:
        Trade.model_validate({"note": "jane"})
    assert describe_validation_error(caught.value) == "$.note: breaks the rule value_error"


def test_validator_exception_has_outcome_error():
    assert get_schema_outcome({"note": "bug"}, Trade) == "error"


@pytest.mark.parametrize("size", [10, 100_000])
def test_reason_length_is_bounded(size):
    assert len(run_checks(json.dumps([1] * size), schema={"items": {"type": "string"}})["schema"].reason) < 200


def test_remote_reference_is_never_fetched(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for uri in ((tmp_path / "any.json").as_uri(), f"http://127.0.0.1:{server.getsockname()[1]}/any.json"):
            result = run_checks("1", schema={"$ref": uri})["schema"]
            assert (result.outcome, "never fetched" in result.reason) == ("error", True)
            assert get_schema_outcome(1, {"$schema": uri}) in ("pass", "error")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "#/nowhere"}, {"pattern": "("}, "trade.json"])
def test_invalid_schema_has_outcome_error(schema):
    assert get_schema_outcome("x", schema) == "error"


def test_mutated_schema_is_not_served_from_the_cache():
    schema = {"type": "integer"}
    assert get_schema_outcome(1, schema) == "pass"
    schema["type"] = "string"
    assert get_schema_outcome(1, schema) == "fail"


def test_recursive_schemas_and_slow_patterns_terminate():
    nested = json.loads("[" * 500 + "]" * 500)
    assert get_schema_outcome(nested, {"type": "array", "items": {"$ref": "#"}}) in ("pass", "error")
    assert get_schema_outcome(1, {"$ref": "#"}) in ("pass", "error")
    assert get_schema_outcome("a" * 50_000 + "!", {"pattern": "^(a+)+$"}) == "fail"
    assert get_schema_outcome("a" * 200 + "!", {"pattern": r"^(?=a)(a+)+\1$"}) == "error"
