"""What the tasks of a generative model share: `generate` judges, and one teacher-forced pass gives the margin."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import zip_longest
from math import inf
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor
from xxhash import xxh32_intdigest

from pytest_vlprobust.capabilities import Generates, NamesImageTower, can
from pytest_vlprobust.data import Sample
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.recomputing import remembering_last_call
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.answer_grading import Grader, grader_for
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import NOBODY, STAND_IN, Case, Contest, Outcome, QueryId

# How far behind its own logits' best token a generated one may be. One half-precision rounding is up to 0.25.
MOST_BEHIND = 1.0
# The margin of an answer that is wrong for a reason that the logits do not show.
PLAINLY_WRONG = -1.0
OFF_THE_GRID = 0.9999
DISAGREES = (
    "the model's generated text is not the one that its logits favour, so the search followed another model than "
    "the judge. Turn off sampling and any rule that bans or forces tokens, and give both the same preprocessing"
)


def forced_logits(
    runner: Runner, seen: Seen, counts: Sequence[int], prompts: list[str], answers: list[list[int]]
) -> list[Tensor]:
    """L x V for each prompt, where each image has so many prompts."""

    def call(pixels: Tensor, some: slice) -> list[Tensor]:
        logits, lengths = runner.model.answer_logits(pixels, prompts[some], answers[some]), [*map(len, answers[some])]
        if not (torch.is_tensor(logits) and logits.dim() == 3 and logits.shape[:2] == (len(pixels), max(lengths))):
            raise InputError(
                f"answer_logits must return a tensor of {len(pixels)} x {max(lengths)} x V here: "
                "a row of logits for each token of the longest answer."
            )
        return [rows[:length].float().to(runner.device) for rows, length in zip(logits, lengths, strict=True)]

    return [rows for part in runner.with_each_text(call, seen, counts) for rows in part]


def leads_of(tokens: Sequence[int], logits: Tensor) -> Tensor:
    """How far each token is ahead of the best other one in its row."""
    rows, columns = logits[: len(tokens)], torch.tensor(tokens, device=logits.device)[:, None]
    return rows.gather(1, columns)[:, 0] - rows.scatter(1, columns, -inf).amax(1)


class GenerativeTask(Task):
    """A route is a start of an answer that the search holds the model to. As a rival, it is a stand-in."""

    name = head = checkpoint = "vqa"
    temperature = 1.0
    needs = (Generates,)
    text_noun = "question"
    slow_to_judge = True
    judges_noise = 0.5
    spare_tokens: ClassVar[int]
    """How many more than the text that is looked for the model may say."""

    @classmethod
    def check_model(cls, model: Any) -> None:
        super().check_model(model)
        if not (isinstance(ends := model.end_tokens, Collection) and len(ends)):
            raise InputError(f"end_tokens must be a list or a set of at least one token, and is {ends!r}.")

    @classmethod
    def texts(cls, sample: Sample) -> tuple[str, ...]:
        return tuple(question.text for question in sample.questions)

    @classmethod
    def labels(cls, sample: Sample) -> dict[str, Any]:
        return {"questions": [question._asdict() for question in sample.questions]}

    @classmethod
    def probed(cls, runner: Runner, seen: Seen, text: str) -> Tensor:
        count, end = len(seen.tokens), min(runner.model.end_tokens)
        # An 8-bit image is rounded again as it is resized, which would drown a probe's small steps.
        unrounded = Seen(seen.embedding, seen.tokens * OFF_THE_GRID)
        logits = forced_logits(runner, unrounded, [1] * count, [text] * count, [[end]] * count)
        return torch.cat(logits).nan_to_num(torch.nan, inf, 0)

    @property
    def judged_at_once(self) -> int:
        return 1  # Alone, a question gets one answer, which anyone can repeat.

    @cached_property
    def _graders(self) -> dict[QueryId, Grader]:
        return {}

    def grader(self, query: QueryId) -> Grader:
        if query not in self._graders:
            self._graders[query] = grader_for(self.data[query.sample].questions[query.slot or 0])
        return self._graders[query]

    def tokens_of(self, text: str) -> list[int]:
        return list(self.judge.model.tokenizer.encode(text, add_special_tokens=False))

    def text_of(self, tokens: Sequence[int]) -> str:
        spoken = [token for token in tokens if token not in self.judge.model.end_tokens]
        return str(self.judge.model.tokenizer.decode(spoken, skip_special_tokens=True))

    @abstractmethod
    def prompt(self, query: QueryId, text: str) -> str: ...

    def laid_out(self, cases: Sequence[Case]) -> tuple[list[QueryId], list[str], list[int]]:
        """The cases' queries, a prompt for each, and how many each case has."""
        queries = [query for case in cases for query in self.queries(case)]
        texts = [text for case in cases for text in case.texts]
        return queries, list(map(self.prompt, queries, texts, strict=True)), [len(case.texts) for case in cases]

    @abstractmethod
    def looked_for(self, query: QueryId) -> Sequence[str]:
        """The texts that an answer must have room for."""

    @abstractmethod
    def is_right(self, query: QueryId, said: str) -> bool: ...

    @abstractmethod
    def judged_contest(self, query: QueryId, seen: Seen, prompt: str, said: list[int], logits: Tensor) -> Contest:
        """One row, given what the model said and the logits that it was chosen from."""

    def _generate(self, query: QueryId, image: Tensor, prompt: str) -> list[int]:
        most = self.spare_tokens + max(len(self.tokens_of(text)) for text in self.looked_for(query))
        said = self.judge.model.answer(image.clone(), prompt, most)
        said = said.tolist() if hasattr(said, "tolist") else said
        if not (isinstance(said, list | tuple) and all(isinstance(each, Integral) for each in said)):
            raise InputError(f"answer must return a flat list of token numbers, and returned {said!r:.80}.")
        # With no end token, the choice to stop would never be attacked.
        return self.ended(list(map(int, said)))[:most]

    def ended(self, tokens: list[int]) -> list[int]:
        ends = self.judge.model.end_tokens
        return next((tokens[: at + 1] for at, token in enumerate(tokens) if token in ends), [*tokens, min(ends)])

    @cached_property
    def _routes(self) -> dict[int, list[int]]:
        return {}

    def as_rival(self, route: list[int]) -> int:
        """Seeds follow it, so it depends on the tokens alone."""
        self._routes[rival := STAND_IN - xxh32_intdigest(str(route).encode())] = route
        return rival

    def routes_among(self, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None) -> list[list[int]]:
        """For each query, the route that is aimed at or that last broke it. It is empty if there is none."""
        pairs = zip(cases, leads or [()] * len(cases), strict=True)
        return [self._routes.get(next(iter(theirs), NOBODY), []) for case, theirs in pairs for _ in case.slots]

    @abstractmethod
    def other_routes(self, query: QueryId) -> list[list[int]]:
        """Those that a search from the clean answer does not see, the nearest to a break first."""

    def targets(self, query: QueryId, outcome: Outcome, count: int) -> list[list[int]]:
        if not count:
            return []
        routes = self.gallery.memory.once(("routes", query), partial(self.other_routes, query))
        in_turn = zip_longest(map(self.as_rival, routes), outcome.rivals, fillvalue=NOBODY)
        return [[rival] for pair in in_turn for rival in pair if rival != NOBODY][:count]

    def clean_logits(self, query: QueryId, tokens: list[int]) -> Tensor:
        prompt = self.prompt(query, self.grader(query).question.text)
        return forced_logits(self.judge, self.gallery.seen([query.sample]), [1], [prompt], [tokens])[0]

    @cached_property
    def _clean_answers(self) -> dict[QueryId, list[int]]:
        return self.gallery.memory.tables.setdefault("clean answers", {})  # type: ignore[no-any-return]

    def _clean_inputs(self, query: QueryId) -> tuple[Tensor, str]:
        return self.gallery.pixels([query.sample])[0], self.prompt(query, self.grader(query).question.text)

    def said_when_clean(self, query: QueryId) -> list[int]:
        if query not in self._clean_answers:
            self._clean_answers[query] = self._generate(query, *self._clean_inputs(query))
        return self._clean_answers[query]

    @cached_property
    def _disagreeing(self) -> set[int]:
        return self.gallery.memory.tables.setdefault("disagreeing", set())  # type: ignore[no-any-return]

    def outcomes(self, cases: Sequence[Case], seen: Seen) -> list[dict[QueryId, Outcome]]:
        tower = self.judge.model.tower_to_run_once() if can(self.judge.model, NamesImageTower) else None
        with nullcontext() if tower is None else remembering_last_call(tower):
            return [
                {
                    query: self._outcome(query, seen[row : row + 1], self.prompt(query, text))
                    for query, text in zip(self.queries(case), case.texts, strict=True)
                }
                for row, case in enumerate(cases)
            ]

    def _outcome(self, query: QueryId, seen: Seen, prompt: str) -> Outcome:
        said = self._generate(query, seen.tokens[0], prompt)
        if query not in self._clean_answers:
            image, clean_prompt = self._clean_inputs(query)
            if prompt == clean_prompt and image.equal(seen.tokens[0]):
                self._clean_answers[query] = said
        (logits,) = forced_logits(self.judge, seen, [1], [prompt], [said])
        # What follows a control token, such as an image's placeholder, cannot be fed back as it was generated.
        silent = next((at for at, token in enumerate(said) if not self.text_of([token])), len(said))
        if leads_of(said[: silent + 1], logits).min() < -MOST_BEHIND:
            self._disagreeing.add(query.sample)
        outcome = next(self.rule.outcomes(self.judged_contest(query, seen, prompt, said, logits)))
        # The text alone says which side of zero the margin is on.
        if is_right := self.is_right(query, text := self.text_of(said)):
            margin = max(outcome.margin, self.rule.tie)
        else:
            margin = min(outcome.margin, -self.rule.tie) if outcome.margin < self.judges_noise else PLAINLY_WRONG
        return Outcome(margin, int(not is_right), outcome.rivals, text.strip())

    def describe(self, query: QueryId, answer: int) -> str:
        raise NotImplementedError("every outcome has what the model said")

    def doubt_about_gradient(self, held: Sequence[int]) -> str | None:
        return DISAGREES if self._disagreeing.intersection(held) else None
