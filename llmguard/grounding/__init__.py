"""Check an answer's claims against its sources. See docs/hallucination.md."""

from llmguard.grounding.assessment import apply_judge_verdicts, assess
from llmguard.grounding.detector import Detector
from llmguard.grounding.index import select_passages
from llmguard.grounding.risk import recalibrate_assessment

__all__ = ["Detector", "apply_judge_verdicts", "assess", "recalibrate_assessment", "select_passages"]
