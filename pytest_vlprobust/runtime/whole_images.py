"""A data set's images at their own sizes, for a model that does its own resizing and tiling."""

from collections.abc import Hashable, Sequence
from math import prod

import torch
from PIL import Image
from torch import Tensor

from pytest_vlprobust.data.images import image_size, open_image
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.model_input_images import Pixels, levels_of

# A search holds some 25 float copies of an image, which is 5 GB at this size.
MOST_PIXELS = 16_000_000
OVERVIEW_SIZE = (64, 64)


class WholeImages(Pixels):
    vary_in_size = True

    def _images_kept(self) -> int:
        return 0  # Beside such a model's pass, decoding costs nothing.

    def batch_key(self, position: int) -> Hashable:
        sample = self.data[position]
        if prod(size := image_size(sample.image)) > MOST_PIXELS:
            raise InputError(
                f"{sample.id!r} has {prod(size):,} pixels. For a generative model, the limit is {MOST_PIXELS:,}. "
                "Use smaller images."
            )
        return size

    def overview(self, positions: Sequence[int]) -> Tensor:
        images = (open_image(self.data[position].image) for position in positions)
        return torch.stack([levels_of(image.resize(OVERVIEW_SIZE, Image.Resampling.NEAREST)) for image in images])

    def serve(self, image: Image.Image) -> Tensor:
        return levels_of(image)
