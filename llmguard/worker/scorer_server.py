"""The scorer process: it holds the detector for the background process that started it, and exits when its pipe closes.

It assesses one answer at a time, at low priority and within `limits.cpu_share`. As a separate process, it does not
compete with the store's writes for the GIL, its failure loses no call, and its memory is freed when it is idle.
"""

import ctypes
import os
import sys
from contextlib import suppress
from typing import assert_never

from msgspec import msgpack

from llmguard._utils.channel import Channel, PipeChannel
from llmguard.errors import LLMGuardError
from llmguard.records import Assessment
from llmguard.scoring import LocalGrounding
from llmguard.settings import GroundingSettings
from llmguard.worker.scorer_client import ApplyVerdictsRequest, AssessRequest, RecalibrateRequest, Request, Response
from llmguard.worker.throttling import CpuLimiter

_NICENESS = 10


class ScorerServer:
    def __init__(self, settings: GroundingSettings) -> None:
        self._grounding = LocalGrounding(settings)
        self._limiter = CpuLimiter()

    def serve(self, channel: Channel) -> None:
        with suppress(OSError):
            while True:
                request = msgpack.decode(channel.receive(), type=Request)
                channel.send(msgpack.encode(self._handle_request(request)))
                _release_free_memory()

    def _handle_request(self, request: Request) -> Response:
        try:
            return Response(self._run_request(request), self._limiter.capacity)
        except LLMGuardError as error:
            return Response(str(error))
        except Exception as error:  # Another library's message may quote the transcript.
            return Response(f"grounding failed: {type(error).__name__}")

    def _run_request(self, request: Request) -> Assessment:
        match request:
            case AssessRequest():
                with self._limiter.limit_cpu(request.cpu_share):
                    return self._grounding.assess(request.transcript)
            case ApplyVerdictsRequest():
                return self._grounding.apply_judge_verdicts(request.assessment, request.transcript, request.verdicts)
            case RecalibrateRequest():
                return self._grounding.recalibrate(request.assessment, request.slope, request.intercept)
            case _:
                assert_never(request)


def _release_free_memory() -> None:
    """Return the heap's free pages to the system. Loading a model leaves as many as the size of its file."""
    with suppress(AttributeError, OSError, TypeError):  # Only glibc has this function.
        ctypes.CDLL(None).malloc_trim(0)


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    ScorerServer(GroundingSettings.model_validate_json(sys.argv[1])).serve(PipeChannel.from_standard_streams())


if __name__ == "__main__":
    main()
