"""The detector: the classifiers that the `[grounding]` settings select, with their calibration and version."""

import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from llmguard.errors import SettingsError
from llmguard.grounding.alignment import Alignment
from llmguard.grounding.features import ClaimFeatures, compute_weighted_sum, extract_features
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.prediction import MODELS_DIRECTORY, ClaimClassifier, ClaimPrediction, ModelName, load_manifest
from llmguard.settings import GroundingSettings


class Detector:
    """Loads each classifier on first use. Thread-safe."""

    def __init__(self, settings: GroundingSettings) -> None:
        self._settings = settings
        self.downloaded_models = _select_downloaded_models(settings)
        self.model_names: tuple[ModelName, ...] = ("english", *self.downloaded_models)
        self.version = "+".join(load_manifest()[name].version for name in self.model_names)
        self._classifiers: dict[ModelName, ClaimClassifier] = {}
        self._lock = threading.Lock()

    @property
    def is_multilingual(self) -> bool:
        return "multilingual" in self.downloaded_models

    def predict(
        self, alignments: Sequence[Alignment], sources: SourceIndex, prompt: SourceIndex, is_english: bool
    ) -> dict[int, ClaimPrediction]:
        """Return a calibrated prediction for each claim, by its index in `alignments`."""
        name: ModelName = "multilingual" if self.is_multilingual and not is_english else "english"
        predictions = self.load_classifier(name).predict(alignments, sources, prompt, range(len(alignments)))
        features = {
            index: extract_features(alignments[index], sources, prediction.log_odds, len(predictions))
            for index, prediction in predictions.items()
        }
        predictions = {index: _calibrate_prediction(each, features[index], name) for index, each in predictions.items()}
        if is_english and "english_large" in self.downloaded_models:
            ranking = sorted(predictions, key=lambda index: predictions[index].log_odds, reverse=True)
            classifier, weakest = self.load_classifier("english_large"), ranking[: self._settings.max_claims]
            for index, large in classifier.predict(alignments, sources, prompt, weakest).items():
                combined = features[index]._replace(large_model_log_odds=large.log_odds)
                predictions[index] = _calibrate_prediction(predictions[index], combined, "english_large")._replace(
                    tier=2
                )
        return predictions

    def load_classifier(self, name: ModelName) -> ClaimClassifier:
        # These import ONNX Runtime, which an answer with no sources doesn't need.
        from llmguard.grounding.classifier import OnnxClassifier, load_adapted_classifier

        with self._lock:
            if name not in self._classifiers and name == "english":
                paths = MODELS_DIRECTORY / "english.onnx", MODELS_DIRECTORY / "tokenizer.json"
                self._classifiers[name] = OnnxClassifier(*paths, self._settings.threads)
            elif name not in self._classifiers:
                self._classifiers[name] = load_adapted_classifier(name, self.locate_model(name), self._settings.threads)
            return self._classifiers[name]

    def locate_model(self, name: ModelName) -> Path:
        """Return the directory with the pretrained files of `name`, downloading them if they are not cached."""
        if not (find_spec("huggingface_hub") and find_spec("safetensors")):
            setting = "grounding.local_model" if name == "english_large" else f'grounding.model = "{name}"'
            raise SettingsError(f"{setting} needs an optional model: install llmguard-monitor[local-model]")
        if directory := self.downloaded_models[name]:
            return directory
        from huggingface_hub import hf_hub_download

        info = load_manifest()[name]
        try:
            paths = [
                hf_hub_download(info.repository or "", file_name, revision=info.revision)
                for file_name in ("tokenizer.json", "model.safetensors")
            ]
        except Exception as error:  # The hub's client raises its HTTP library's exceptions as well as its own.
            raise SettingsError(
                f"could not download {info.repository} ({type(error).__name__}); "
                "run `llmguard model download` where the Hugging Face hub is reachable"
            ) from None
        return Path(paths[0]).parent


@cache
def get_default_detector() -> Detector:
    return Detector(GroundingSettings())


def _calibrate_prediction(prediction: ClaimPrediction, features: ClaimFeatures, name: ModelName) -> ClaimPrediction:
    return prediction._replace(log_odds=compute_weighted_sum(features, ClaimFeatures(**load_manifest()[name].weights)))


def _select_downloaded_models(settings: GroundingSettings) -> dict[ModelName, Path | None]:
    """Return the selected models that are not in the package, each with its local directory, if it has one."""
    name, directory = _identify_model(settings.model)
    selected: dict[ModelName, Path | None] = {}
    if settings.local_model:
        selected["english_large"] = directory if name == "english_large" else None
    if name == "multilingual":
        selected[name] = directory
    return selected


def _identify_model(setting: str) -> tuple[ModelName, Path | None]:
    directory = Path(setting).expanduser()
    weights_path = directory / "model.safetensors"
    for name, info in load_manifest().items():
        if setting == info.repository or (setting.lower() == name and name != "english_large"):
            return name, None
        if weights_path.is_file() and weights_path.stat().st_size == info.weights_size:
            return name, directory
    repositories = " or ".join(info.repository for info in load_manifest().values() if info.repository)
    raise SettingsError(
        f'grounding.model must be "english", "multilingual", or a directory with a copy of {repositories}, '
        f"got {setting!r}"
    )
