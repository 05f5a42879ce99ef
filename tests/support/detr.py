"""A small DETR-style network, whose ONNX export has the shape arithmetic that is typical of the family."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16
QUERY_COUNT = 4


class TinyDetr(nn.Module):
    """Position codes, attention, top-k query selection and deformable sampling, with 17 heatmaps as the output."""

    def __init__(self, infers_group_count=False):
        super().__init__()
        self.infers_group_count = infers_group_count
        self.stem = nn.Conv2d(3, WIDTH, 8, 8)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.norm = nn.LayerNorm(WIDTH)
        self.score = nn.Linear(WIDTH, 1)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.offsets = nn.Linear(WIDTH, 4)
        self.head = nn.Conv2d(WIDTH, 17, 1)

    def forward(self, image):
        features = self.stem(image)
        batch, channels, height, width = features.shape
        rows, columns = torch.meshgrid(torch.arange(height) / height, torch.arange(width) / width, indexing="ij")
        centres = torch.stack([columns, rows], -1).reshape(1, -1, 2)
        angles = (centres[..., None] * torch.arange(1, WIDTH // 4 + 1)).flatten(2)
        tokens = features.flatten(2).transpose(1, 2) + torch.cat([angles.sin(), angles.cos()], -1)
        tokens = self.norm(tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0])
        indices = self.score(tokens).squeeze(-1).topk(QUERY_COUNT, 1).indices[..., None]
        queries = tokens.gather(1, indices.expand(-1, -1, WIDTH))
        group_count = -1 if self.infers_group_count else channels // WIDTH
        # The exporter cannot infer this shape, so it writes an If for `squeeze`.
        queries = self.project(queries.reshape(batch, QUERY_COUNT, WIDTH, group_count).squeeze(-1))
        anchors = centres.expand(batch, -1, -1).gather(1, indices.repeat(1, 1, 2))
        grid = anchors[:, :, None] + self.offsets(queries).unflatten(-1, (2, 2)).tanh() / width
        memory = tokens.transpose(1, 2).reshape(batch, -1, height, width)
        context = functional.grid_sample(memory, 2 * grid - 1, align_corners=False).mean((2, 3), keepdim=True)
        return self.head(memory + context).sigmoid()
