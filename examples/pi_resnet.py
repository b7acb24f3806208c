"""ResNet-50 written in pi, with the published weights. It needs `huggingface_hub`, and no PyTorch."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import confluir
from confluir.pi import nn
from confluir.pi.nn import functional as F

CHECKPOINT = "microsoft/resnet-50"


class ConvLayer(nn.Module):
    def __init__(self, inputs, outputs, size, stride=1, activated=True):
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        self.normalization = nn.BatchNorm2d(outputs)
        self.activation = nn.ReLU() if activated else nn.Identity()

    def forward(self, x):
        return self.activation(self.normalization(self.convolution(x)))


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.shortcut = nn.Identity() if inputs == outputs else ConvLayer(inputs, outputs, 1, stride, activated=False)
        self.layer = nn.Sequential(
            ConvLayer(inputs, outputs // 4, 1),
            ConvLayer(outputs // 4, outputs // 4, 3, stride),
            ConvLayer(outputs // 4, outputs, 1, activated=False),
        )

    def forward(self, x):
        y = self.layer(x)
        y += self.shortcut(x)
        return F.relu(y)


class ResNet(nn.Module):
    """The nesting gives the weights the names that they have in the published file."""

    def __init__(self, config):
        super().__init__()
        width, stages = config["embedding_size"], nn.ModuleList()
        stem = ConvLayer(3, width, 7, stride=2)
        for outputs, depth in zip(config["hidden_sizes"], config["depths"], strict=True):
            first = Bottleneck(width, outputs, stride=2 if stages else 1)
            layers = nn.Sequential(first, *(Bottleneck(outputs, outputs, 1) for _ in range(depth - 1)))
            stages.append(nn.ModuleDict({"layers": layers}))
            width = outputs
        embedder, encoder = nn.ModuleDict({"embedder": stem}), nn.ModuleDict({"stages": stages})
        self.resnet = nn.ModuleDict({"embedder": embedder, "encoder": encoder})
        self.classifier = nn.Sequential(nn.Flatten(), nn.Linear(width, len(config["id2label"])))
        self.labels = config["id2label"]

    def forward(self, pixel_values):
        x = F.max_pool2d(self.resnet.embedder.embedder(pixel_values), 3, stride=2, padding=1)
        for stage in self.resnet.encoder.stages:
            x = stage.layers(x)
        return self.classifier(F.adaptive_avg_pool2d(x, 1))


def load():
    model = ResNet(json.loads(Path(hf_hub_download(CHECKPOINT, "config.json")).read_text()))
    model.load_state_dict(hf_hub_download(CHECKPOINT, "model.safetensors"))
    return model.eval()


def picture():
    """A dark lattice on a light ground, scaled as the model expects."""
    rows, columns = np.indices((224, 224))
    is_wire = ((rows + columns) % 32 < 3) | ((rows - columns) % 32 < 3)
    return np.broadcast_to(np.where(is_wire, -1.5, 1.5), (1, 3, 224, 224)).astype(np.float32)


def main():
    model, image = load(), picture()
    logits = confluir.compile(model, (image,))(image)
    for label in np.argsort(-logits[0])[:3]:
        print(f"{logits[0, label]:6.2f}  {model.labels[str(label)]}")
    return logits


if __name__ == "__main__":
    main()
