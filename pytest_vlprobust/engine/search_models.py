"""The ways to run a model for searching. Each quicker one is used only if it agrees with the model itself."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from pytest_vlprobust.capabilities import HasTwin, can
from pytest_vlprobust.engine.gradient_probe import Probe
from pytest_vlprobust.runtime.devices import DTYPES
from pytest_vlprobust.runtime.int8_products import IntegerProducts
from pytest_vlprobust.runtime.mixed_precision import mixed_precision, plain_autocast
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.runtime.straight_through_gradient import StraightThrough

# The cosine with the model's own gradient. Half precision moves the forward pass too, and with it the gradient.
LEAST_AGREEMENT = 0.7
LEAST_INTEGER_AGREEMENT = 0.97
LEAST_TEXT_AGREEMENT = 0.995


class SearchModels:
    def __init__(self, model: Any, judge: Runner, probe: Probe, precision: str, paper: bool, notes: list[str]) -> None:
        self.model, self.judge, self.probe = model, judge, probe
        self.precision, self.paper, self.notes = precision, paper, notes
        self._twin_products: IntegerProducts | None = None

    def _runner(self, model: Any, **options: Any) -> Runner:
        options.setdefault("prepare", self.judge.prepare)
        options.setdefault("label", self.judge.label)
        return Runner(model, self.judge.task, self.judge.needs, self.judge.device, self.judge.batch, **options)

    @cached_property
    def plain(self) -> Runner:
        """The model itself, as it is judged, with a gradient made for it if it hides its own."""
        if self.probe.masking and not self.probe.is_random:
            bridge = StraightThrough()
            prepare: Callable[[Tensor], Tensor] = self.judge.prepare
            bridged = self._runner(
                self.model, prepare=lambda pixels: bridge.hand_over(prepare(pixels)), around=bridge.around
            )
            if self.probe.gradients_of(bridged):
                return bridged
            return self._runner(self.model, prepare=lambda pixels: prepare(pixels.detach()))
        return self._runner(self.model, padded=True) if self.paper else self.judge

    @cached_property
    def judging(self) -> Runner:
        """On a CPU: the judge's own forward pass, which saves judging the same image again."""
        if self.probe.masking or self.paper:
            return self.plain
        runner = self._with_integers(self.model, IntegerProducts(self.model, same_bits=True), "int8") or self.plain
        runner.last_seen = self.judge.last_seen = {}
        return runner

    @cached_property
    def fast(self) -> Runner:
        dtype = DTYPES[self.precision]
        if self.probe.masking or self.paper or self.probe.is_coarse:
            return self.plain
        if self.judge.generates:
            # Nothing finer than autocast, which alone is in force again when a layer is recomputed.
            around = partial(plain_autocast, self.judge.device, dtype)
            narrow = self._runner(self.model, around=around, label=self.precision)
            return self.plain if dtype == torch.float32 else self._if_it_agrees(narrow)
        twin = self.model.for_search(dtype) if can(self.model, HasTwin) else None
        model, suffix = (self.model, "") if twin is None else (twin, " twin")
        products = IntegerProducts(model, same_bits=False)
        if runner := self._with_integers(model, products, "int8" + suffix):
            self._twin_products = products
            return runner
        label = "fp32" if dtype == torch.float32 else self.precision
        if twin is not None:
            runner = self._runner(model, label=label + suffix)
        elif dtype == torch.float32:
            return self.plain
        else:
            runner = self._runner(model, around=partial(mixed_precision, self.judge.device, dtype), label=label)
        return self._if_it_agrees(runner)

    def _if_it_agrees(self, runner: Runner) -> Runner:
        if self.probe.agreement_with(runner) > LEAST_AGREEMENT:
            return runner
        self.notes.append(f"searched in plain float32, since the faster {runner.precision} path changed the gradient")
        return self.plain

    @cached_property
    def fast_for_swaps(self) -> Runner:
        """`fast`, which may round a dual encoder's texts as well. A fused model's are part of each image's pass."""
        runner = self.fast
        if (products := self._twin_products) and not runner.fused:
            products.rounds_texts = True
            products.rounds_texts = self.probe.text_agreement_with(runner) > LEAST_TEXT_AGREEMENT
        return runner

    def _with_integers(self, model: Any, products: IntegerProducts, label: str) -> Runner | None:
        if self.precision != "int8" or not products.applies:
            return None
        runner = self._runner(model, around=products.around, label=label)
        return runner if self.probe.agreement_with(runner) > LEAST_INTEGER_AGREEMENT and products.used else None
