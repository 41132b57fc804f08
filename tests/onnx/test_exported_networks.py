"""Small networks that PyTorch exports with dynamic axes, against PyTorch itself."""

import io
import warnings

import numpy as np
import pytest

import fusile as fs

pytest.importorskip("onnx")
torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
            nn.GroupNorm(2, 8),
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 4, 2, 1), nn.Upsample(scale_factor=2))

    def forward(self, x):
        y = self.down(x)
        y = self.up(y * torch.sigmoid(F.adaptive_avg_pool2d(y, 1)))
        return F.interpolate(y, size=x.shape[2:], mode="bilinear")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, bidirectional=True, batch_first=True)
        self.gru, self.head = nn.GRU(16, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        y, last = self.gru(self.lstm(x)[0])
        return self.head(y) + self.head(last[0])[:, None]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.heads(self.norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(y.transpose(1, 2).reshape(batch, length, width)))


NETWORKS = {
    Segmenter: ({0: "batch", 2: "height", 3: "width"}, [(2, 3, 20, 24), (3, 3, 27, 18)], "found convolution"),
    Tagger: ({0: "batch", 1: "length"}, [(2, 7, 6), (1, 12, 6)], ""),
    Decoder: ({0: "batch", 1: "length"}, [(2, 40, 16), (3, 5, 16)], "found attention"),
}


@pytest.mark.parametrize("opset", [pytest.param(14, marks=pytest.mark.slow), 20])
@pytest.mark.parametrize("kind", NETWORKS)
def test_one_program_serves_every_size(kind, opset):
    torch.manual_seed(0)
    (axes, shapes, idiom), network, file = NETWORKS[kind], kind().eval(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": ["x"], "dynamic_axes": {"x": axes}, "opset_version": opset}
        torch.onnx.export(network, (torch.randn(shapes[0]),), file, dynamo=False, **options)
    program = fs.onnx.load(file.getvalue()).compile()
    assert idiom in program.explain()
    for x in map(torch.randn, shapes):
        (y,) = program(x.numpy())
        np.testing.assert_allclose(y, network(x).detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)
