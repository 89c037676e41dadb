import torch
from torch import nn

from strata_vllm.engine.warmup.unlike_layers import skipping_repeats


class Layer(nn.Module):
    def __init__(self, number, kinds):
        super().__init__()
        self.number, self.mixer, self.experts = number, nn.Identity(), nn.Identity()
        self.mixer.kind, self.experts.kind = kinds

    def forward(self, ran):
        return [*ran, self.number]


def test_only_the_last_layer_and_those_with_a_new_kind_of_part_run():
    model = nn.Sequential(*(Layer(*each) for each in enumerate(["ax", "ax", "bx", "ay", "by", "az", "bx"])))

    with torch.inference_mode(), skipping_repeats(list(model), lambda part: getattr(part, "kind", None)):
        assert model([]) == model([]) == [0, 2, 3, 5, 6]
    assert model([]) == list(range(7))
