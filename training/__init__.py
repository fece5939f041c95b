"""Train, export and calibrate the hallucination detector. See MODEL_CARD.md."""
