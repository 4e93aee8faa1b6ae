"""Ways to feed each family. A model gets the first that it accepts."""

import inspect

import torch
import transformers as hf


def text(model):
    tokens = torch.randint(5, 100, (2, 16))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _pixels(model):
    side = getattr(getattr(model.config, "vision_config", model.config), "image_size", 64)
    return torch.randn(2, 3, *((side, side) if isinstance(side, int) else side))


def images(model):
    return {"pixel_values": _pixels(model), "labels": torch.randint(2, (2,))}


def _with_placeholders(model, pictures):
    """As many image tokens in each row as the model makes of its picture."""
    with torch.no_grad():
        features = model.get_image_features(**pictures, return_dict=True).pooler_output
    count = features[0].numel() // features[0].shape[-1] if len(features) == 2 else features[..., 0].numel() // 2
    assert count < 300
    tokens = torch.cat([torch.full((2, count), model.config.image_token_id), text(model)["input_ids"]], 1)
    accepted = inspect.signature(model.forward).parameters
    kinds = {
        name: (tokens == tokens[0, 0]).long() for name in ("token_type_ids", "mm_token_type_ids") if name in accepted
    }
    return {"input_ids": tokens, "labels": tokens.clone(), **kinds, **pictures}


def text_and_images(model):
    return _with_placeholders(model, {"pixel_values": _pixels(model)})


def text_and_sized_images(model):
    pixels = _pixels(model)
    return _with_placeholders(model, {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * 2)})


def text_and_tiles(model):
    return _with_placeholders(model, {"pixel_values": _pixels(model)[:, None]})


def text_and_patches(model):
    vision = model.config.vision_config
    patches = torch.randn(32, 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2)
    return _with_placeholders(model, {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)})


def captions(model):
    assert "pixel_values" in inspect.signature(model.forward).parameters
    return text(model) | {"pixel_values": _pixels(model)}


def _transcripts():
    return {"labels": torch.randint(5, 30, (2, 3))}


def waveforms(model):
    return {"input_values": torch.randn(2, 4000), **_transcripts()}


def spectrograms(model):
    config = getattr(model.config, "encoder_config", model.config)
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "input_dim")
    bins = next(getattr(config, name) for name in names if hasattr(config, name))
    return {"input_features": torch.randn(2, 96, bins), "attention_mask": torch.ones(2, 96).long(), **_transcripts()}


def padded_spectrograms(model):
    features = torch.randn(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    return {"input_features": features, **_transcripts()}


WITH_IMAGES = [text_and_patches, text_and_images, text_and_sized_images, text_and_tiles, captions]
WITH_SOUND = [waveforms, padded_spectrograms, spectrograms]
FAMILIES = {
    "causal": (hf.AutoModelForCausalLM, [text]),
    "seq2seq": (hf.AutoModelForSeq2SeqLM, [text]),
    "masked": (hf.AutoModelForMaskedLM, [text]),
    "image": (hf.AutoModelForImageClassification, [images]),
    "vision-language": (hf.AutoModelForImageTextToText, [*WITH_IMAGES, text]),
    "speech": (hf.AutoModelForSpeechSeq2Seq, [*WITH_SOUND, text]),
    "ctc": (hf.AutoModelForCTC, WITH_SOUND),
}
