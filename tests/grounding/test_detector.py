"""The selection of models by the settings. Tests of the optional models download them from the Hugging Face hub."""

import json
import subprocess
import sys

import pytest

from llmguard.errors import SettingsError
from llmguard.grounding import Detector, assess
from llmguard.grounding.features import ClaimFeatures
from llmguard.grounding.prediction import MODELS_DIRECTORY, load_manifest
from llmguard.records import Source, Transcript
from llmguard.settings import GroundingSettings

POLICY = "Items can be returned within 30 days. Gift cards are not refundable."


def create_detector(**settings):
    return Detector(GroundingSettings(**settings))


def assess_answer(detector, answer, source):
    return assess(Transcript(answer, sources=(Source(source),)), detector=detector)


def run_download(**environment):
    command = [sys.executable, "-m", "llmguard", "model", "download", "--json"]
    return subprocess.run(
        ["env", *(f"{name}={value}" for name, value in environment.items()), *command], capture_output=True, text=True
    )


def test_the_packaged_models_are_under_60_megabytes():
    assert sum(path.stat().st_size for path in MODELS_DIRECTORY.iterdir()) < 60e6


def test_every_model_has_a_weight_for_every_feature():
    assert {tuple(info.weights) for info in load_manifest().values()} == {ClaimFeatures._fields}


def test_each_selection_of_models_has_its_own_version():
    versions = {
        create_detector(model=model, local_model=flag).version
        for model in ("english", "multilingual")
        for flag in (False, True)
    }
    assert len(versions) == 4
    assert assess(Transcript("Hello.")).detector_version == create_detector().version


def test_an_unknown_model_is_an_error_that_names_the_options():
    with pytest.raises(
        SettingsError, match=r"""must be "english", "multilingual", or a directory .* got 'multilingal'"""
    ):
        create_detector(model="multilingal")


def test_the_default_settings_download_nothing():
    process = run_download(HF_HUB_OFFLINE=1)
    assert (process.returncode, json.loads(process.stdout)["models"]) == (0, {})


def test_a_failed_download_names_the_model(tmp_path):
    process = run_download(HF_HUB_OFFLINE=1, HF_HOME=tmp_path, LLMGUARD_GROUNDING__MODEL="multilingual")
    assert process.returncode == 2
    assert "could not download MoritzLaurer/mDeBERTa-v3-base-mnli-xnli" in process.stderr


@pytest.fixture(scope="module")
def locate_model():
    def locate(name):
        try:
            return create_detector(model="multilingual", local_model=True).locate_model(name)
        except SettingsError as error:
            pytest.skip(str(error))

    return locate


def test_the_multilingual_model_checks_other_languages(locate_model):
    detector = create_detector(model=str(locate_model("multilingual")))
    for source, faithful, wrong in [
        (
            "Die Rückgabe ist innerhalb von 30 Tagen möglich.",
            "Sie können die Ware innerhalb von 30 Tagen zurückgeben.",
            "Sie können die Ware innerhalb von 90 Tagen zurückgeben.",
        ),
        (
            "Las tarjetas de regalo no son reembolsables.",
            "No se pueden reembolsar las tarjetas de regalo.",
            "Sí, las tarjetas de regalo son reembolsables.",
        ),
        (
            "返品は購入から30日以内に可能です。",
            "購入から30日以内なら返品できます。",
            "購入から90日以内なら返品できます。",
        ),
    ]:
        assert assess_answer(detector, faithful, source).verdict == "safe"
        assert assess_answer(detector, wrong, source).verdict in ("review", "reject")


def test_the_local_model_is_the_second_tier(locate_model):
    detector = create_detector(model=str(locate_model("english_large")), local_model=True)
    result = assess_answer(detector, "You have 30 days to return an item. Gift cards are refundable.", POLICY)
    assert [(claim.tier, claim.supported) for claim in result.claims] == [(2, True), (2, False)]
