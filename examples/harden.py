"""Harden the image tower of a CLIP or SigLIP model on unlabelled photos, and save a PEFT adapter.

    python examples/harden.py google/siglip-base-patch16-224 photos/ hardened/
    pytest suites/ --vlp-model=hf:hardened

As in FARE (Schlarmann et al. 2024), an attacked photo must give what the stock model gives for the clean one. Here that
is asked of every token half way up the tower, and not of the one embedding: a photo then teaches far more, at half the
cost. docs/hardening.md has what it gains and costs.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import peft
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import normalize
from torchvision import transforms
from tqdm import trange

from pytest_vlprobust import craft, load_model

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
ADAPTED_LAYERS = r"vision_model\.encoder\.layers\..*(_proj|fc1|fc2)"


def harden(options: argparse.Namespace) -> None:
    photos = sorted(path for path in options.photos.rglob("*") if path.suffix.lower() in PHOTO_SUFFIXES)
    if not photos:
        raise SystemExit(f"there are no photos in {options.photos}.")
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_bfloat16 = torch.cuda.is_bf16_supported(False) if device == "cuda" else torch.cpu._is_avx512_bf16_supported()

    encoder = load_model(f"hf:{options.model}").float().to(device)
    if device == "cpu":
        encoder.model.set_attn_implementation("eager")  # The quicker one there.
    # Only the adapter is saved, so the upper half can be dropped for the while.
    tower = encoder.model.vision_model
    tower.encoder.layers = tower.encoder.layers[: max(len(tower.encoder.layers) // 2, 1)]
    tower.post_layernorm, tower.use_head = torch.nn.Identity(), False
    # By name, since a pattern would match the upper half too when the adapter is loaded.
    adapted = [name for name, _ in encoder.model.named_modules() if re.fullmatch(ADAPTED_LAYERS, name)]
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules="|".join(adapted), modules_to_save=["patch_embedding"])
    tuned = peft.get_peft_model(encoder.model, config)
    groups = [
        {"params": [weight for weight in part.parameters() if weight.requires_grad]}
        for part in (tower.encoder, tower.embeddings)
    ]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, [options.rate, options.rate / 15], total_steps=options.steps, pct_start=0.1, cycle_momentum=False
    )
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(encoder.image_size, scale=(0.4, 1)), transforms.RandomHorizontalFlip()]
    )

    def read(path: Path) -> Tensor:
        return encoder.preprocess(augment(ImageOps.exif_transpose(Image.open(path)).convert("RGB")))

    def tokens(images: Tensor) -> Tensor:
        """`craft` works on pixels in [0, 1], so they are normalised here."""
        with torch.autocast(device, torch.bfloat16, enabled=has_bfloat16):
            states = tower((images - encoder.pixel_mean) / encoder.pixel_std).last_hidden_state
        return normalize(states.float(), dim=2)

    def drift(targets: Tensor, images: Tensor) -> Tensor:
        return (tokens(images) - targets).square().sum(2).mean(1)

    for _ in (bar := trange(options.steps, desc="hardening", unit="step")):
        clean = torch.stack([read(photos[at]) for at in torch.randint(len(photos), (options.batch,))]).to(device)
        with torch.no_grad(), tuned.disable_adapter():
            loss = partial(drift, tokens(clean))
        attacked_drift = loss(craft(loss, clean, eps=options.eps, steps=options.attack_steps)).mean()
        attacked_drift.backward()
        torch.nn.utils.clip_grad_norm_(tuned.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        bar.set_postfix(drift=f"{attacked_drift.item():.3f}", refresh=False)
    tuned.save_pretrained(options.out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id, or a folder that save_pretrained wrote")
    parser.add_argument("photos", type=Path, help="a folder of photos that your gates do not use")
    parser.add_argument("out", help="the folder to save the adapter in")
    parser.add_argument("--eps", default="2/255", help="more gains more robustness, and costs more clean accuracy")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=4, help="photos in a step")
    parser.add_argument("--attack-steps", type=int, default=3)
    parser.add_argument("--rate", type=float, default=1.5e-3, help="the peak learning rate")
    harden(parser.parse_args())
