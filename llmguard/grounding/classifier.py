"""Run a trained claim classifier on ONNX Runtime. training/MODEL_CARD.md describes the models."""

from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from numpy.typing import NDArray

from llmguard.grounding.alignment import Alignment
from llmguard.grounding.encoding import InputEncoder, Token
from llmguard.grounding.index import SourceIndex
from llmguard.grounding.prediction import MODELS_DIRECTORY, ClaimPrediction, ModelName

ERROR_SPAN_MARGIN = 1.5  # A token is marked if its log-odds are within this of the claim's highest.
EMBEDDING_NAME = "deberta.embeddings.word_embeddings.weight"
EMBEDDING_CHUNK_ROWS = 16_384
# Seven bits, because the 8-bit kernels overflow on processors without VNNI.
MAX_WEIGHT, MAX_EMBEDDING = 63, 127


class OnnxClassifier:
    """A ClaimClassifier. Thread-safe. `weights` supplies the initializers that the file at `model_path` omits."""

    def __init__(
        self,
        model_path: Path,
        tokenizer_path: Path,
        thread_count: int = 1,
        weights: Mapping[str, NDArray[np.generic]] | None = None,
    ) -> None:
        self._encoder = InputEncoder(tokenizer_path)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.enable_mem_pattern = False  # It would keep a memory plan for each input length.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (weights or {}).values()]
        if weights:
            options.add_external_initializers(list(weights), values)
        self._session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])

    def predict(
        self, alignments: Sequence[Alignment], sources: SourceIndex, prompt: SourceIndex, required: Container[int]
    ) -> dict[int, ClaimPrediction]:
        predictions = {}
        for model_input in self._encoder.encode_answer(alignments, sources, prompt):
            if not any(statement.index in required for statement in model_input.statements):
                continue
            inputs = {
                "token_ids": np.array([model_input.token_ids], np.int64),
                "feature_ids": np.array([model_input.feature_ids], np.int64),
                "answer_start": np.array(model_input.answer_start, np.int64),
            }
            logits = self._session.run(None, inputs)[0][0]
            for statement in model_input.statements:
                if alignments[statement.index].statement.role == "claim" and statement.tokens:
                    token_logits = logits[statement.token_start : statement.token_start + len(statement.tokens)]
                    predictions[statement.index] = _build_prediction(statement.tokens, token_logits)
        return predictions


def _build_prediction(tokens: Sequence[Token], logits: NDArray[np.float32]) -> ClaimPrediction:
    claim_logits, error_logits, contradiction_logits = logits.T
    peak = int(error_logits.argmax())
    unmarked = np.flatnonzero(error_logits < error_logits[peak] - ERROR_SPAN_MARGIN)
    first, last = unmarked[unmarked < peak].max(initial=-1) + 1, unmarked[unmarked > peak].min(initial=len(tokens)) - 1
    return ClaimPrediction(
        log_odds=float(np.logaddexp.reduce(claim_logits)),
        error_start=tokens[first][1],
        error_end=tokens[last][2],
        contradiction_log_odds=float(contradiction_logits[first : last + 1].mean()),
    )


def load_adapted_classifier(name: ModelName, pretrained_directory: Path, thread_count: int) -> OnnxClassifier:
    """Add the package's low-rank adapter to the pretrained weights, and quantize them for the package's graph."""
    from safetensors import safe_open  # In the `local-model` extra.

    weights: dict[str, NDArray[np.generic]] = {}
    with (
        np.load(MODELS_DIRECTORY / f"{name}_adapter.npz") as adapter,
        safe_open(pretrained_directory / "model.safetensors", "numpy") as pretrained,
    ):
        for weight_name in (key.removesuffix(".down") for key in adapter if key.endswith(".down")):
            update = adapter[f"{weight_name}.down"].astype(np.float32) @ adapter[f"{weight_name}.up"].astype(np.float32)
            quantized, scale = quantize_rows(pretrained.get_tensor(weight_name) + update.T, MAX_WEIGHT)
            weights |= {f"{weight_name}_quantized": np.ascontiguousarray(quantized.T), f"{weight_name}_scale": scale}
        embeddings = pretrained.get_tensor(EMBEDDING_NAME)
        chunks = np.array_split(embeddings, len(embeddings) // EMBEDDING_CHUNK_ROWS + 1)
        # The layer normalization that follows cancels each row's scale.
        weights[EMBEDDING_NAME] = np.concatenate([quantize_rows(chunk, MAX_EMBEDDING)[0] for chunk in chunks])
    return OnnxClassifier(
        MODELS_DIRECTORY / f"{name}.onnx", pretrained_directory / "tokenizer.json", thread_count, weights
    )


def quantize_rows(matrix: NDArray[np.floating], max_value: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    matrix = matrix.astype(np.float32)
    scale = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / np.float32(max_value)
    return np.rint(matrix / scale[:, None]).astype(np.int8), scale
