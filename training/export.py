"""Export a trained detector to 8-bit ONNX, with PyTorch's exporter and ONNX Runtime's quantizer."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from llmguard.grounding.classifier import EMBEDDING_NAME, MAX_EMBEDDING, quantize_rows
from training.network import Detector, Projection

OPSET = 20


def export_model(model: Detector, output_path: Path) -> None:
    """Write the graph with its weights. For a model with an adapter, write the adapter and omit pretrained weights."""
    projections = {f"{name}.weight": module for name, module in model.named_modules() if isinstance(module, Projection)}
    adapter = {}
    if any(module.down is not None for module in projections.values()):
        for module in projections.values():
            input_size, output_size = module.weight.shape  # A frozen layer gets an adapter of rank 0.
            down, up = (
                (torch.empty(input_size, 0), torch.empty(0, output_size))
                if module.down is None
                else (module.down, module.up)
            )
            adapter[f"{module.pretrained_name}.down"] = down.detach().half().numpy()
            adapter[f"{module.pretrained_name}.up"] = up.detach().half().numpy()
    model.word_embeddings = torch.from_numpy(quantize_rows(model.word_embeddings.numpy(), MAX_EMBEDDING)[0])
    names = {name: module.pretrained_name for name, module in projections.items()} | {"word_embeddings": EMBEDDING_NAME}
    graph = _quantize_graph(_rename_initializers(_trace_model(model), names), set(names.values()))
    if adapter:
        _omit_initializers(graph, set(names.values()))
        np.savez_compressed(output_path.with_name(f"{output_path.stem}_adapter.npz"), **adapter)
    output_path.write_bytes(graph.SerializeToString())


def _trace_model(model: Detector) -> onnx.ModelProto:
    token_ids = torch.ones(1, 40, dtype=torch.long)
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(
            model.eval(),
            (token_ids, token_ids.clone(), torch.tensor(25)),
            f"{directory}/model.onnx",
            input_names=["token_ids", "feature_ids", "answer_start"],
            output_names=["logits"],
            dynamic_axes={"token_ids": {1: "tokens"}, "feature_ids": {1: "tokens"}, "logits": {1: "answer_tokens"}},
            opset_version=OPSET,
            dynamo=False,
        )
        return onnx.load(f"{directory}/model.onnx")


def _rename_initializers(graph: onnx.ModelProto, names: dict[str, str]) -> onnx.ModelProto:
    for initializer in graph.graph.initializer:
        initializer.name = names.get(initializer.name, initializer.name)
    for node in graph.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return graph


def _quantize_graph(graph: onnx.ModelProto, weight_names: set[str]) -> onnx.ModelProto:
    nodes = [node.name for node in graph.graph.node if node.op_type == "MatMul" and node.input[1] in weight_names]
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        quantize_dynamic(graph, path, ["MatMul"], True, True, QuantType.QInt8, nodes_to_quantize=nodes)
        return onnx.load(path)


def _omit_initializers(graph: onnx.ModelProto, weight_names: set[str]) -> None:
    """Mark the pretrained weights as external data, which `load_adapted_classifier` supplies."""
    for initializer in graph.graph.initializer:
        if initializer.name.removesuffix("_quantized").removesuffix("_scale") in weight_names:
            initializer.ClearField("raw_data")
            initializer.ClearField("float_data")
            initializer.data_location = onnx.TensorProto.EXTERNAL
            initializer.external_data.add(key="location", value="pretrained")
