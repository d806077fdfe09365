"""The names that the transfer-attack papers give their models."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class PaperModel:
    """Where a paper's model is published: under a timm name, as a file converted from TensorFlow, or both."""

    name: str
    timm: str | None = None
    file: str | None = None
    scope: str | None = None  # what the file's keys begin with


MODELS = {
    model.name: model
    for model in (
        PaperModel("Inc-v3", "inception_v3.tf_in1k", "tf2torch_inception_v3.npy", "InceptionV3"),
        PaperModel("Inc-v3-adv", "inception_v3.tf_adv_in1k", "tf2torch_adv_inception_v3.npy", "AdvInceptionV3"),
        PaperModel("Inc-v3-ens3", None, "tf2torch_ens3_adv_inc_v3.npy", "Ens3AdvInceptionV3"),
        PaperModel("Inc-v3-ens4", None, "tf2torch_ens4_adv_inc_v3.npy", "Ens4AdvInceptionV3"),
        PaperModel("Inc-v4", "inception_v4.tf_in1k"),
        PaperModel("IncRes-v2", "inception_resnet_v2.tf_in1k"),
        PaperModel("IncRes-v2-ens", "inception_resnet_v2.tf_ens_adv_in1k"),
        PaperModel("Res-101", None, "tf2torch_resnet_v2_101.npy", "resnet_v2_101"),
        PaperModel("Res-152", None, "tf2torch_resnet_v2_152.npy", "resnet_v2_152"),
        PaperModel("Res50", "resnet50.tv_in1k"),
        PaperModel("DN121", "densenet121.tv_in1k"),
        PaperModel("ViT", "vit_base_patch16_224.augreg2_in21k_ft_in1k"),
        PaperModel("Swin-B", "swin_base_patch4_window7_224.ms_in22k_ft_in1k"),
    )
}


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower()).replace("resv21", "res1")  # Res-v2-101 is Res-101


def find(name: str) -> PaperModel | None:
    """Look up a name in any letter case, with hyphens or underscores."""
    return next((model for model in MODELS.values() if _plain(model.name) == _plain(name)), None)
