"""The detector's network: a DeBERTa-v3 encoder with a feature embedding and three outputs per answer token.

It departs from the pretrained encoder in two ways, which together cut the CPU time by about a third. Distant relative
positions share buckets, and the layers above `joint_layer_count` update only the answer's tokens. The features
are added above the frozen layers.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from llmguard.grounding.alignment import TokenFeature

HEAD_SIZE = 64
LAYER_NORM_EPSILON = 1e-7
PRETRAINED_BUCKET_COUNT = 256  # For each direction.
EXACT_DISTANCE, BUCKET_STRIDE = 48, 8
MAX_DISTANCE = 511
# The feature embedding starts at zero, and must reach the size of the hidden states.
FEATURE_SCALE = 10.0


def build_bucket_table() -> tuple[Tensor, Tensor]:
    """Return the rows of the pretrained position embedding that are used, and the index into them for each distance."""
    distances = torch.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)
    magnitudes, middle = distances.abs().float(), PRETRAINED_BUCKET_COUNT // 2
    logarithmic = torch.ceil(torch.log(magnitudes / middle) / math.log(MAX_DISTANCE / middle) * (middle - 1)) + middle
    buckets = torch.where(magnitudes <= middle, magnitudes, logarithmic)
    buckets = torch.where(buckets <= EXACT_DISTANCE, buckets, (buckets / BUCKET_STRIDE).round() * BUCKET_STRIDE)
    rows = (distances.sign() * buckets.long() + PRETRAINED_BUCKET_COUNT).clamp(0, 2 * PRETRAINED_BUCKET_COUNT - 1)
    return rows.unique(return_inverse=True)


class Projection(nn.Module):
    """A linear layer whose weight is stored transposed, as ONNX needs it, with an optional low-rank adapter."""

    def __init__(self, weights: dict[str, Tensor], name: str, adapter_rank: int) -> None:
        super().__init__()
        self.pretrained_name = f"{name}.weight"
        self.weight = nn.Parameter(weights[self.pretrained_name].T.contiguous(), requires_grad=not adapter_rank)
        self.bias = nn.Parameter(weights[f"{name}.bias"])
        input_size, output_size = self.weight.shape
        self.down = nn.Parameter(torch.randn(input_size, adapter_rank) / input_size**0.5) if adapter_rank else None
        self.up = nn.Parameter(torch.zeros(adapter_rank, output_size)) if adapter_rank else None

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            # Dynamic quantization has one scale per tensor, so one token's outliers would erase the other tokens.
            scale = hidden.abs().amax(-1, keepdim=True) + 1e-6
            return (hidden / scale) @ self.weight * scale + self.bias
        output = functional.linear(hidden, self.weight.T, self.bias)
        return output if self.down is None else output + hidden @ self.down @ self.up


def build_layer_norm(weights: dict[str, Tensor], name: str) -> nn.LayerNorm:
    norm = nn.LayerNorm(len(weights[f"{name}.weight"]), LAYER_NORM_EPSILON)
    norm.load_state_dict({"weight": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]})
    return norm


def split_heads(hidden: Tensor, head_count: int) -> Tensor:
    return hidden.reshape(hidden.shape[0], -1, head_count, HEAD_SIZE).transpose(1, 2)


class Layer(nn.Module):
    def __init__(self, weights: dict[str, Tensor], name: str, adapter_rank: int) -> None:
        super().__init__()
        self.query = Projection(weights, f"{name}.attention.self.query_proj", adapter_rank)
        self.key = Projection(weights, f"{name}.attention.self.key_proj", adapter_rank)
        self.value = Projection(weights, f"{name}.attention.self.value_proj", adapter_rank)
        self.attention_output = Projection(weights, f"{name}.attention.output.dense", adapter_rank)
        self.attention_norm = build_layer_norm(weights, f"{name}.attention.output.LayerNorm")
        self.intermediate = Projection(weights, f"{name}.intermediate.dense", adapter_rank)
        self.output = Projection(weights, f"{name}.output.dense", adapter_rank)
        self.output_norm = build_layer_norm(weights, f"{name}.output.LayerNorm")
        self.head_count = len(self.query.bias) // HEAD_SIZE

    def forward(self, hidden: Tensor, memory: Tensor, positions: Tensor, buckets: Tensor) -> Tensor:
        """Update `hidden`, which is the last part of `memory`. `buckets` has an entry for each head, query and key."""
        scale = (3 * HEAD_SIZE) ** -0.5
        query = split_heads(self.query(hidden) * scale, self.head_count)
        key = split_heads(self.key(memory), self.head_count).transpose(2, 3)
        value = split_heads(self.value(memory), self.head_count)
        with torch.no_grad():  # Saves a tenth of the training time.
            position_query = split_heads(self.query(positions) * scale, self.head_count)
            position_key = split_heads(self.key(positions), self.head_count).transpose(2, 3)
        scores = query @ key + (query @ position_key).gather(3, buckets) + (position_query @ key).gather(2, buckets)
        context = (scores.softmax(-1) @ value).transpose(1, 2).reshape(hidden.shape)
        hidden = self.attention_norm(hidden + self.attention_output(context))
        return self.output_norm(hidden + self.output(functional.gelu(self.intermediate(hidden))))


class Detector(nn.Module):
    """The outputs are log-odds that the token's claim is unsupported, that the token is part of the error, and that
    the error is a contradiction. A claim's log-odds are the log-sum-exp of the first output over its tokens.
    """

    def __init__(
        self, weights: dict[str, Tensor], joint_layer_count: int, adapter_rank: int = 0, frozen_layer_count: int = 0
    ) -> None:
        super().__init__()
        weights = {name: tensor.float() for name, tensor in weights.items()}
        self.joint_layer_count, self.frozen_layer_count = joint_layer_count, frozen_layer_count
        self.register_buffer("word_embeddings", weights["deberta.embeddings.word_embeddings.weight"])
        hidden_size = self.word_embeddings.shape[1]
        self.embedding_norm = build_layer_norm(weights, "deberta.embeddings.LayerNorm")
        self.feature_embeddings = nn.Parameter(torch.zeros(len(TokenFeature), hidden_size))
        rows, bucket_table = build_bucket_table()
        position_norm = build_layer_norm(weights, "deberta.encoder.LayerNorm")
        self.register_buffer(
            "positions", position_norm(weights["deberta.encoder.rel_embeddings.weight"])[None, rows].detach()
        )
        self.register_buffer("bucket_table", bucket_table)
        layer_count = sum(name.endswith("query_proj.weight") for name in weights)
        self.layers = nn.ModuleList(
            Layer(weights, f"deberta.encoder.layer.{index}", adapter_rank if index >= frozen_layer_count else 0)
            for index in range(layer_count)
        )
        self.head = nn.Linear(hidden_size, 3)
        nn.init.normal_(self.head.weight, std=0.01)
        self.head.bias.data = torch.tensor([-5.0, -3.0, 0.0])
        for module in (self.embedding_norm, *self.layers[:frozen_layer_count]):
            module.requires_grad_(False)

    def forward(self, token_ids: Tensor, feature_ids: Tensor, answer_start: Tensor) -> Tensor:
        """Return the outputs for the answer's tokens of one unpadded input."""
        indexes = torch.arange(token_ids.shape[1])
        distances = (indexes[:, None] - indexes).clamp(-MAX_DISTANCE, MAX_DISTANCE)
        buckets = self.bucket_table[distances + MAX_DISTANCE].expand(1, self.layers[0].head_count, -1, -1)
        hidden = self.embedding_norm(functional.embedding(token_ids, self.word_embeddings).float())
        for layer in self.layers[: self.frozen_layer_count]:
            hidden = layer(hidden, hidden, self.positions, buckets)
        hidden = hidden + FEATURE_SCALE * functional.embedding(feature_ids, self.feature_embeddings)
        for layer in self.layers[self.frozen_layer_count : self.joint_layer_count]:
            hidden = layer(hidden, hidden, self.positions, buckets)
        evidence, hidden, buckets = hidden[:, :answer_start], hidden[:, answer_start:], buckets[:, :, answer_start:]
        for layer in self.layers[self.joint_layer_count :]:
            hidden = layer(hidden, torch.cat([evidence, hidden], 1), self.positions, buckets)
        return self.head(hidden)
