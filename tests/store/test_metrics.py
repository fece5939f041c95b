from llmguard.records import Feedback, Labels
from llmguard.store import metrics
from llmguard.store.metrics import HOUR, TimeWindow
from llmguard.telemetry import catalog
from llmguard.telemetry.metrics import MetricBatch

LABELS = Labels("w", "m", "p")
ACCEPTED = Feedback("id", 0, LABELS, "accepted", fields=(("price", False),))
EDITED = Feedback("id", 0, LABELS, "edited", fields=(("price", True),))


def test_superseded_feedback_is_counted_once(any_store):
    first_hour, second_hour = MetricBatch(), MetricBatch()
    for _ in range(4):
        first_hour.add_feedback(LABELS, ACCEPTED, None)
    for batch in (first_hour, second_hour):
        batch.add_feedback(LABELS, EDITED, ACCEPTED)
    both_hours, last_hour = TimeWindow(HOUR, HOUR, 0, 2), TimeWindow(HOUR, HOUR, HOUR, 1)
    with any_store.write() as db:
        metrics.add_rollups(db, [(0, first_hour), (HOUR, second_hour)])
        assert metrics.sum_trends(db, both_hours, "workflow") == {
            ("w", 0): {"feedback": 4, "edited": 1, "corrected": 1, "rejected": 0},
            ("w", 1): {"feedback": 1, "edited": 1, "corrected": 1, "rejected": 0},
        }
        assert metrics.count_outcomes(db, catalog.FEEDBACK, both_hours)["w", ""]["accepted"] == 2
        fields = [metrics.count_outcomes(db, catalog.FIELD_FEEDBACK, window) for window in (both_hours, last_hour)]
    assert [counts["w", "price"] for counts in fields] == [{"kept": 2, "edited": 2}, {"kept": 0, "edited": 1}]
