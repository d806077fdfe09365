import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file

import tiny
from carom import CaromError, load_model
from carom.data.dataset import open_data
from carom.loading import check_model
from carom.models import papers
from carom.models.inspect import class_names, class_synsets, input_channels, input_size, origins, weights_digest

NIPS = Path(__file__).parents[3] / "shared/data/nips2017-200"
SMALL = "test_resnet.r160_in1k"
IMAGES = tiny.images()


def normalised(images, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    return torchvision.transforms.functional.normalize(images, mean, std)


@pytest.fixture(autouse=True)
def hub(request, tmp_path, monkeypatch):
    """A scratch working folder, whose `hub/` stands in for huggingface.co. Anything else there is unreachable."""
    monkeypatch.chdir(tmp_path)
    if request.node.get_closest_marker("pretrained"):
        return

    def download(repository, name, **_):
        if not (path := tmp_path / "hub" / repository / name).is_file():
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)


def save_timm(folder, name=SMALL, **arguments):
    network = timm.create_model(name, **arguments).eval()
    Path(folder).mkdir(parents=True)
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return network


@pytest.mark.parametrize("name", [SMALL, "test_resnet", f"timm/{SMALL}", f"hf-hub:timm/{SMALL}", f"hub/timm/{SMALL}"])
def test_timm_by_name_hub_id_and_folder(name):
    network = save_timm(f"hub/timm/{SMALL}")
    state = torch.get_rng_state()
    with torch.inference_mode():
        model = load_model(name, size=32)
    assert torch.equal(state, torch.get_rng_state())
    assert not model.training and not next(model.parameters()).is_inference()
    settings = network.pretrained_cfg
    torch.testing.assert_close(model(IMAGES), network(normalised(IMAGES, settings["mean"], settings["std"])))
    assert (class_names(model)[1], class_synsets(model)[1]) == ("goldfish, Carassius auratus", "n01443537")
    assert input_size(load_model(name)) == (160, 160)


def test_a_short_name_records_its_weights():
    save_timm(f"hub/timm/{SMALL}")
    assert origins(load_model("jpeg+test_resnet")) == [f"timm/{SMALL}"]
    assert origins(load_model(f"hub/timm/{SMALL}")) == []


@pytest.mark.parametrize(("trained", "tested", "used"), [(176, 224, 224), (224, 288, 224)])
def test_weights_that_were_trained_small_run_at_their_test_size(trained, tested, used):
    sizes = {"input_size": (3, trained, trained), "test_input_size": (3, tested, tested)}
    save_timm("saved", pretrained_cfg_overlay=sizes)
    assert input_size(load_model("saved")) == (used, used)


def test_a_fine_tuned_timm_folder_has_its_own_classes():
    network = timm.create_model(SMALL, num_classes=2).eval()
    Path("lr=0.1").mkdir()
    timm.models._hub.save_for_hf(network, "lr=0.1", {"label_names": ["cat", "dog"]})
    model = load_model("lr=0.1(mean=0,std=1,size=32)")
    torch.testing.assert_close(model(IMAGES), network(IMAGES))
    assert (class_names(model), class_synsets(model)) == (["cat", "dog"], None)


def test_a_timm_transformer_is_rebuilt_for_another_size():
    save_timm("hub/timm/test_vit.r160_in1k", "test_vit.r160_in1k")
    assert load_model("test_vit(size=[32,64])")(IMAGES).shape == (4, 1000)


def test_a_timm_architecture_takes_classes_and_channels_from_the_checkpoint():
    network = timm.create_model(SMALL, num_classes=3, in_chans=1).eval()
    save_file({f"module.{key}": value for key, value in network.state_dict().items()}, "my model.safetensors")
    model = load_model("test_resnet(weights=my model.safetensors, mean=0.4, std=1/4, size=[28,20], names=[a,b,c])")
    gray = tiny.images(2, 28, 20, channels=1)
    torch.testing.assert_close(model(gray), network((gray - 0.4) * 4))
    assert (input_channels(model), class_names(model), class_synsets(model)) == (1, ["a", "b", "c"], None)
    with pytest.raises(CaromError, match="does not fit"):
        load_model("test_resnet(weights=my model.safetensors,classes=5,mean=0,std=1)")


def test_the_papers_names_are_timms_weights():
    assert {model.timm for model in papers.MODELS.values()} - {None} <= set(timm.list_pretrained())
    assert papers.find("inc_v3_ENS3").name == "Inc-v3-ens3"
    assert papers.find("Res-v2-101").name == "Res-101"
    network = save_timm("hub/timm/densenet121.tv_in1k", "densenet121.tv_in1k")
    assert weights_digest(load_model("dn121")) == weights_digest(network)


def test_torchvision_from_its_cache_and_from_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network = torchvision.models.squeezenet1_1().eval()
    cached = tmp_path / "hub/checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]

    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(CaromError, match="Check the network"):
        check_model("torchvision:squeezenet1_1")
    torch.save(network.state_dict(), cached)
    model = load_model("torchvision:squeezenet1_1.imagenet1k_v1", size=32)
    torch.testing.assert_close(model(IMAGES), network(normalised(IMAGES)))
    assert class_names(model)[1] == "goldfish"

    network = torchvision.models.squeezenet1_1(num_classes=4).eval()
    save_file(network.state_dict(), "own.safetensors")
    model = load_model("torchvision:squeezenet1_1(weights=own.safetensors,size=32)")
    torch.testing.assert_close(model(IMAGES), network(normalised(IMAGES)))


@pytest.mark.parametrize("processor_name", ["ViT", "MobileViT"])
def test_transformers_agrees_with_its_own_processor(processor_name):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"})
    network = transformers.ResNetForImageClassification(config).eval()
    settings = {
        "ViT": {"size": {"height": 32, "width": 32}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]},
        "MobileViT": {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},  # BGR, not normalised
    }
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**settings[processor_name])
    for part in (network, processor):
        part.save_pretrained("hub/me/pets")
    photos = [Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()) for image in IMAGES]
    expected = network(**processor(images=photos, return_tensors="pt")).logits
    for name in ("me/pets", Path("hub/me/pets")):
        model = load_model(name)
        torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=1e-4)
        assert (input_size(model), class_names(model)) == ((32, 32), ["cat", "dog"])

    headless = {key: value for key, value in network.state_dict().items() if "classifier" not in key}
    save_file(headless, "hub/me/pets/model.safetensors", {"format": "pt"})
    with pytest.raises(CaromError, match="lacks 2 weights"):
        load_model("me/pets")


def test_zero_shot_clip_gives_clips_own_logits():
    import transformers

    letters = [*"abcdefghijklmnopqrstuvwxyz."]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tower | {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    vision = tower | {"image_size": 32, "patch_size": 8}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).eval()
    resizer = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor = transformers.CLIPProcessor(resizer, tokenizer)
    for part in (clip, processor):
        part.save_pretrained("clip")
    photos = [Image.fromarray((image * 255).round().byte().permute(1, 2, 0).numpy()) for image in IMAGES]
    for option, prompt in (("", "a photo of a {}."), (',prompt="{} drawn"', "{} drawn")):
        prompts = [prompt.format(name) for name in ("cat", "sea lion", "dog")]
        expected = clip(**processor(text=prompts, images=photos, padding=True, return_tensors="pt")).logits_per_image
        model = load_model(f"clip(names=[cat,sea lion,dog]{option})")
        torch.testing.assert_close(model(IMAGES), expected, atol=1e-4, rtol=1e-4)
    assert class_names(model) == ["cat", "sea lion", "dog"]
    with pytest.raises(CaromError, match=r"names=\[cat,dog\]"):
        check_model("clip")


def test_factories_by_module_and_by_file():
    Path("my code (1)").mkdir()
    shutil.copy(tiny.__file__, "my code (1)/layers_beside_the_factory.py")
    Path("my code (1)/net.py").write_text(
        "import carom\n"
        "from layers_beside_the_factory import cnn\n"
        "def gray(num_classes=10): return cnn(channels=1, classes=num_classes).train()\n"
        "def wrapped(): return carom.Model(cnn(), mean=0.5, std=0.5, size=16)\n"
    )
    trained = tiny.cnn(seed=5, channels=1, classes=3)
    torch.save(trained.state_dict(), "w.pt")
    gray = load_model("my code (1)/net.py:gray(weights=w.pt,classes=3)")
    assert gray.channels == 1
    assert torch.equal(gray(IMAGES[:, :1]), trained(IMAGES[:, :1]))
    assert torch.equal(load_model("tiny:cnn")(IMAGES), tiny.cnn()(IMAGES))
    once = load_model("my code (1)/net.py:wrapped(std=0.25)", size=32)
    torch.testing.assert_close(once(IMAGES), tiny.cnn()((IMAGES - 0.5) * 4))


def test_defences_wrap_a_model_with_options():
    model = load_model("jpeg(quality=75)+tiny:cnn(size=16,names=[a,b])")
    assert (input_size(model), class_names(model)) == ((16, 16), ["a", "b"])
    assert weights_digest(model) == weights_digest(tiny.cnn())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("resnet5O", "Did you mean resnet50"),
        ("resnet50.tv_in1", r"Did you mean resnet50\.tv_in1k"),
        ("Inc-v3-ens5", "Did you mean Inc-v3-ens"),
        ("torchvision:resnet5", "Did you mean resnet50"),
        ("torchvision:resnet50.v9", "IMAGENET1K_V2"),
        ("resnet18(weight=a.pt)", "Did you mean weights"),
        ("resnet18(size=0)", "whole pixels"),
        ("resnet18(classes=10)", "add weights=FILE"),
        ("resnet18(weights=page.pth)", "web page"),
        ("resnet18(weights=absent.pth)", "Cannot open"),
        ("resnet18", "Check the name and the network"),
        ("google/vit-base-patch16-224", "Check the name and the network"),
        ("vit_small_patch16_224.dino", "no classifier"),
        ("torchvision.models:resnet18", "random weights"),
        ("Inc-v3-ens3", r"tf2torch_ens3_adv_inc_v3\.npy"),
        ("Inc-v4", "--stand-ins"),
        ("Res-101(weights=absent.npy)", r"no file absent\.npy.*--stand-ins"),
        ("tiny:cnn(prompt=a photo)", "where the class name goes"),
        ("own.pt", "need their architecture"),
        ("page.pth", "web page"),
        ("tiny:cnnn", "Did you mean cnn"),
        ("absent.py:build", "no file"),
        ("broken.py:build", "ZeroDivisionError"),
        ("broken.py", "Add the function"),
        ("./absent", "no folder"),
        ("backbone", "not an image classifier"),
        ("jpeg", "needs a model"),
        ("", "empty"),
    ],
)
def test_mistakes_are_named_before_anything_is_built(spec, message):
    Path("page.pth").write_text("<html>Quota exceeded</html>")
    Path("broken.py").write_text("1 / 0")
    torch.save({}, "own.pt")
    Path("backbone").mkdir()
    Path("backbone/config.json").write_text(json.dumps({"architectures": ["Dinov2Model"]}))
    with pytest.raises(CaromError, match=message):
        check_model(spec)


@pytest.mark.pretrained
@pytest.mark.skipif(not NIPS.is_dir(), reason="the NIPS 2017 images are not in ../shared")
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "microsoft/resnet-50"])
def test_published_weights_classify_real_photos(name):
    model, data = load_model(name), open_data(NIPS, limit=3)
    images = torch.stack([data.read(index, model.size) for index in range(3)]) / 255
    assert model.size == (224, 224)
    assert model.normalisation == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    with torch.no_grad():
        assert model(images).argmax(1).tolist() == [sample.label for sample in data.samples]
