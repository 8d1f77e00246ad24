"""A look at the model before it is attacked: what it is, and whether its gradient can be trusted."""

from collections.abc import Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from pytest_vlprobust.capabilities import Embeds
from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.runtime.devices import is_out_of_memory
from pytest_vlprobust.runtime.fingerprints import digest, plain_tensors
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.gallery import check_finite
from pytest_vlprobust.units import LEVELS

TEXTS = ("A Dog, running; past 2 caf\u00e9s!", "a very " + "long and winding " * 30 + "road")
# In levels. Real encoders bend within a hundredth of one.
SMALLEST_STEP = 0.003
# A step must take about this many values across a rounding boundary, or rounding would go unseen.
VALUES_CROSSING = 100
TOLERATED_ERROR = 0.5
COARSE_STEPS = (0.03, 0.01, 0.1, 0.3, 1)
VALUES_MOVED = (256, 32)
LEAST_EXPLAINED = 0.6
ROUNDING = 1e-6
BATCH_ERROR = 1e-4
RANDOM = "the model's outputs are random, so each step of a search is only a guess"
UNPREDICTED = "the gradient does not predict the outputs (part of the model is hidden from it, or saturated)"
# In torch's words.
NO_GRADIENT = "does not require grad"
SIGNS_OF_A_CUT = (NO_GRADIENT, "not have been used in the graph", "numpy()")


class Probe:
    """Runs one real image, moved off the 8-bit grid, through each path from the pixels to a score."""

    def __init__(self, runner: Runner, task: type[Task], image: Tensor, *, takes_gradients: bool = True) -> None:
        self.runner, self.task, self.takes_gradients = runner, task, takes_gradients
        self.is_coarse = runner.precision != "fp32"
        """Whether the model's own rounding drowns all but the steps along its gradient."""
        self._generator = torch.Generator().manual_seed(0)
        self.point = image.clamp(2 / LEVELS, 253 / LEVELS) + (self._random(image.shape) - 0.5) / LEVELS
        self._directions = (self._random((2, *image.shape[1:])) - 0.5).sign()
        self.outputs = [check_finite(output, "outputs") for output in self._first_run()]
        self._texts = check_finite(self.read(runner), "text embeddings")
        if Embeds in task.needs and (width := self.outputs[0].shape[1]) != self._texts.shape[1]:
            raise InputError(
                f"encode_image gives {width} values and encode_text {self._texts.shape[1]}. "
                "Project both into the space that they are compared in."
            )
        # At once, since each later use of the model starts from the same seed.
        again = zip([*self._run(runner, self.point), self.read(runner)], [*self.outputs, self._texts], strict=True)
        self.is_random = any((second - first).norm() > 1e-5 * first.norm() for second, first in again)
        self._weights = [self._random(output.shape[1:]) - 0.5 for output in self.outputs]
        self.bytes_per_image = 0
        self._gradient_error = ""
        self.gradients = self._gradients_and_their_size() if takes_gradients else None

    def _first_run(self) -> list[Tensor]:
        try:
            return self._run(self.runner, self.point)
        except RuntimeError as error:
            if NO_GRADIENT not in str(error):
                raise
            raise InputError(
                "the model takes a gradient inside its forward pass, as some defences do, and it is scored with "
                "gradients switched off. Put those steps inside `with torch.enable_grad():`."
            ) from error

    def _random(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator).to(self.runner.device)

    def read(self, runner: Runner, texts: Sequence[str] = TEXTS) -> Tensor:
        if runner.aligned:
            return runner.encode_texts(texts)
        return runner.text_tokens(texts)[0] if runner.fused else self.point.new_empty(len(texts), 0)

    def depends_on_batch(self, in_pairs: Runner) -> bool:
        """As when integer activations are scaled to the largest value in the batch. Our own runner's batch is 1."""
        together = [*self._run(in_pairs, torch.cat([self.point, 1 - self.point])), self.read(in_pairs)]
        pairs = zip(together, [*self.outputs, self._texts], strict=True)
        return any((both[: len(alone)] - alone).norm() > BATCH_ERROR * alone.norm() for both, alone in pairs)

    def _run(self, runner: Runner, images: Tensor) -> list[Tensor]:
        seen = runner.see(images)
        if runner.joint:
            return [self.task.probed(runner, seen, TEXTS[0])]
        outputs = [seen.embedding] if Embeds in self.task.needs or not runner.fused else []
        if runner.fused:
            head = partial(self.task.fused_scores, runner.model)
            texts = runner.pair([TEXTS[:1]] * len(images))
            outputs.append(runner.over_pairs(lambda *inputs: head(runner.pooled(*inputs)), seen.tokens, texts))
        return [output.reshape(len(images), -1) for output in outputs]

    def _gradients_and_their_size(self) -> list[Tensor] | None:
        saved: dict[int, int] = {}

        def count(tensor: Tensor) -> tuple[Tensor, int]:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach(), tensor._version

        def unchanged(packed: tuple[Tensor, int]) -> Tensor:
            if packed[0]._version != packed[1]:  # Torch leaves this check to whoever hooks in.
                raise RuntimeError("a saved tensor was overwritten")
            return packed[0]

        with torch.autograd.graph.saved_tensors_hooks(count, unchanged):
            gradients = self.gradients_of(self.runner)
        if gradients is None:  # It may be the counting that the model cannot bear, as with `torch.func`.
            return self.gradients_of(self.runner)
        weights = {tensor.untyped_storage().data_ptr() for tensor in plain_tensors(self.runner.model.parameters())}
        self.bytes_per_image = sum(saved[at] for at in saved.keys() - weights)
        return gradients

    def gradients_of(self, runner: Runner) -> list[Tensor] | None:
        """For each path, the gradient of a fixed mix of its outputs. None if a path has none."""
        point = self.point.clone().requires_grad_()
        try:
            with torch.enable_grad():
                scores = [output @ mix for output, mix in zip(self._run(runner, point), self._weights, strict=True)]
                return [torch.autograd.grad(score.sum(), point, retain_graph=True)[0] for score in scores]
        except (RuntimeError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            # The same pass has run with no gradient, so the gradient is what failed.
            if runner is self.runner:
                self._gradient_error = first_line(error)
            return None

    def agreement_with(self, runner: Runner) -> float:
        """The least cosine between our gradients and those from another way of running the model."""
        theirs = self.gradients_of(runner)
        if theirs is None or self.gradients is None:
            return 0.0
        pairs = zip(theirs, self.gradients, strict=True)
        cosines = [torch.cosine_similarity(a.flatten(), b.flatten(), 0, eps=1e-30) for a, b in pairs]
        return float(torch.stack(cosines).min())

    def text_agreement_with(self, runner: Runner) -> float:
        return float(torch.cosine_similarity(self.read(runner), self._texts).min())

    @cached_property
    def behaviour(self) -> str:
        """A digest of what the model does, which shows changes to its code that its weights do not."""
        # A GPU adds up gradients in no fixed order, so they are compared to three digits.
        gradients = [
            [f"{value:.2e}" for value in (self._directions * gradient).sum((1, 2, 3)).tolist()]
            for gradient in self.gradients or ()
        ]
        reranking = [getattr(self.runner.model, name, None) for name in ("rerank_depth", "rerank_adds_cosine")]
        return digest(*self.outputs, self._texts, gradients, reranking)

    @cached_property
    def masking(self) -> str | None:
        """Why a gradient attack cannot be trusted on this model, if there is a reason."""
        if self.is_random:
            return RANDOM
        if self.gradients is None and not any(each in self._gradient_error for each in SIGNS_OF_A_CUT):
            return f"the gradient cannot be taken ({self._gradient_error})"
        if self.gradients is None:
            return "the gradient is cut before it reaches the pixels (by detach, no_grad, NumPy or a JPEG step)"
        if not all(gradient.isfinite().all() for gradient in self.gradients):
            return "the gradient is NaN or infinite"
        if not all(gradient.any() for gradient in self.gradients):
            return "the gradient is zero (the input is rounded, or the outputs are saturated)"
        if self.is_coarse:
            return None if self._rises_as_predicted(self.gradients[0]) else UNPREDICTED
        directions = torch.cat([*(gradient.sign() for gradient in self.gradients), self._directions])
        small = min(max(SMALLEST_STEP, VALUES_CROSSING / self.point.numel()), 0.1)

        @cache
        def at(levels: float) -> list[Tensor]:
            return self._run(self.runner, self.point + levels / LEVELS * directions) if levels else self.outputs

        for path, before in enumerate(self.outputs):
            if all(_is_saturated(before[0], at(levels)[path][path]) for levels in (small, 1)):
                return "the outputs are saturated, so most of them have no gradient"
        # Longer steps are for outputs that move too little to measure, and for a model that rounds its input to
        # whole levels but supplies the gradient itself.
        for behind, ahead in ((0, small), (-10 * small, 10 * small), (-1, 1)):
            pairs = zip(at(ahead), at(behind), strict=True)
            if self._predicts(directions, [(one - other) * LEVELS / (ahead - behind) for one, other in pairs]):
                return None
        return UNPREDICTED

    def _rises_as_predicted(self, gradient: Tensor) -> bool:
        for step in (levels / LEVELS for levels in COARSE_STEPS):
            (moved,) = self._run(self.runner, self.point + step * gradient.sign())
            rise = ((moved - self.outputs[0]) @ self._weights[0]).sum()
            if abs(rise / (step * gradient.abs().sum()) - 1) <= TOLERATED_ERROR:
                return True
        return False

    def is_true_at(self, runner: Runner, image: Tensor, levels: int) -> bool:
        """Whether the gradient at an image predicts what a step of whole levels does to the outputs.

        Real encoders bend within a fraction of a level when all values move, and hardly at all when a few do.
        """
        generator = torch.Generator().manual_seed(int(digest(image)[:15], 16))
        for count in VALUES_MOVED:
            step, moved = torch.zeros(image.numel()), torch.randperm(image.numel(), generator=generator)[:count]
            step[moved] = (torch.rand(len(moved), generator=generator) - 0.5).sign() * levels / LEVELS
            ends = torch.cat([image + side * step.view_as(image).to(image) for side in (1, -1)]).clamp(0, 1)
            changes = [output[0] - output[1] for output in self._run(runner, ends)]
            with torch.enable_grad():
                point = image.clone().requires_grad_()
                along = [output[0] @ change for output, change in zip(self._run(runner, point), changes, strict=True)]
                slopes = [torch.autograd.grad(each, point, retain_graph=True, materialize_grads=True) for each in along]
            predicted = torch.stack([(slope * (ends[0] - ends[1])).sum() for (slope,) in slopes])
            seen = torch.stack([change @ change for change in changes])
            # A change at the level of float32's rounding says nothing.
            noise = torch.stack([(ROUNDING * output.norm()) ** 2 for output in self.outputs])
            if ((predicted + noise >= LEAST_EXPLAINED * seen) & (LEAST_EXPLAINED * predicted <= seen + noise)).all():
                return True
        return False

    def _predicts(self, directions: Tensor, slopes: list[Tensor]) -> bool:
        for path, (gradient, slope) in enumerate(zip(self.gradients or (), slopes, strict=True)):
            errors = (slope @ self._weights[path] - (directions * gradient).sum((1, 2, 3))).abs()
            along, across = errors[path] / gradient.abs().sum(), errors[-len(self._directions) :] / gradient.norm()
            if not max(along, across.max()) <= TOLERATED_ERROR:
                return False
        return True


def _is_saturated(before: Tensor, after: Tensor) -> bool:
    """Whether most outputs changed only by the common factor that scaling to unit length brings."""
    ratios = (after / before)[before != 0]
    return len(ratios) >= 4 and bool(((ratios - ratios.median()).abs() < 3e-7).float().mean() > 0.6)
