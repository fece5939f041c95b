"""The settings models and their loader."""

from llmguard.settings.grounding import GroundingSettings
from llmguard.settings.judge import Criterion, JudgeSettings
from llmguard.settings.loader import get_config_path, load_settings, load_settings_file
from llmguard.settings.models import MIN_SECRET_LENGTH, DriftSettings, Price, Settings
from llmguard.settings.workflow import PRESETS, Gates, ReviewSettings, SignalName, Workflow

__all__ = [
    "MIN_SECRET_LENGTH",
    "PRESETS",
    "Criterion",
    "DriftSettings",
    "Gates",
    "GroundingSettings",
    "JudgeSettings",
    "Price",
    "ReviewSettings",
    "Settings",
    "SignalName",
    "Workflow",
    "get_config_path",
    "load_settings",
    "load_settings_file",
]
