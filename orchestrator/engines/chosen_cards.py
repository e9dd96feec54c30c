"""The variables with which an entry chooses its GPUs."""

from msgspec.structs import replace

from orchestrator.host.box import Box
from orchestrator.registry.schema import Model

CHOOSES_DEVICES = {
    "CUDA": ("CUDA_VISIBLE_DEVICES",),
    "ROCm": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    "Vulkan": ("GGML_VK_VISIBLE_DEVICES",),
}


def variables_that_choose(model: Model) -> list[str]:
    return [name for names in CHOOSES_DEVICES.values() for name in names if name in model.env]


def as_it_sees(model: Model, box: Box) -> Box:
    """A planned box with the cards that the entry chooses by number. A choice of none is about another machine."""
    by_index = {str(index): card for index, card in enumerate(box.cards)}
    for variable in variables_that_choose(model) if box.planned else ():
        words = dict.fromkeys(word.strip() for word in model.env[variable].split(","))
        if chosen := tuple(by_index[word] for word in words if word in by_index):
            return replace(box, cards=chosen)
    return box
