"""`llmguard model download`."""

from enum import StrEnum
from typing import Annotated

import typer

from llmguard.cli import output
from llmguard.grounding import Detector
from llmguard.runtime import get_default_monitor


class ModelAction(StrEnum):
    download = "download"


def run_model(
    action: Annotated[ModelAction, typer.Argument(help="The only action is download.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Download the models that the `grounding` settings select, for a container image or a host with no network."""
    detector = Detector(get_default_monitor().settings.grounding)
    directories = {name: str(detector.locate_model(name)) for name in detector.downloaded_models}
    if as_json:
        output.print_json({"detector_version": detector.version, "models": directories})
    elif directories:
        print("\n".join(f"{name}: {directory}" for name, directory in directories.items()))
    else:
        print(
            "Nothing to download: the English model is in the package. To get another, set "
            "LLMGUARD_GROUNDING__MODEL=multilingual or LLMGUARD_GROUNDING__LOCAL_MODEL=true."
        )
