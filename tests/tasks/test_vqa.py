import json

import pytest

from pytest_vlprobust import Dataset, InputError, Question, Sample, evaluate, load_data
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.tasks.answer_grading import grader_for
from tests import toys
from tests.toy_speakers import Speaker, photo, questions, yes_man

VQA = {"task": "vqa", "words": 0}
YES, TWO, DOG = Question("?", ("yes",)), Question("?", ("2",)), Question("?", ("hot dog",))
CHOICE = Question("?", ("a cat",), ("dog", "a cat", "fish"))
FIRST = Question("?", ("dog",), ("dog", "cat"))
VOTED = Question("?", ("cat",) * 7 + ("kitten",) * 2 + ("tiger",))


@pytest.mark.parametrize(
    ("question", "right", "wrong"),
    [
        (YES, ["Yes.", " yes, it is", "Answer: YES", "**Yes**"], ["", "No", "yesterday", "xq", "yes or no", "Not yes"]),
        (Question("?", ("no",)), ["No.", "no, there is not"], ["", "not", "yes", "nobody", "No idea"]),
        (YES, ["`yes`"], []),
        (TWO, ["2.0"], ["2%", "2.05"]),
        (Question("?", ("0.5",)), [".5", "0.50"], ["5"]),
        (Question("?", ("-12",)), ["\u221212"], ["12"]),
        (Question("?", ("12",)), ["Twelve"], ["two"]),
        (Question("?", ("1/2",)), ["1/2"], ["1:2"]),
        (Question("?", ("C#",)), ["c#."], ["C"]),
        (Question("?", ("vitamin A",)), ["Vitamin A."], ["vitamin"]),
        (CHOICE, ["B is correct", "The correct option is B", "B. A pet is shown"], ["B, A or C", "B. It is a dog"]),
        (FIRST, ["A is the answer"], ["A, B or C", "A) B)", "A. dog\nB. cat", "A. The cat is shown"]),
        (TWO, ["2", " Two.", "The answer is two"], ["", "22", "2.5", "-2", "two three", "twofold"]),
        (DOG, ["A hot dog.", "hot-dog", "the Hot Dog!"], ["dog", "hot", "hot dog stand", "the", "."]),
        (Question("?", ("don't walk",)), ["Dont walk", "don\u2019t walk."], ["walk"]),
        (Question("?", ("1,000",)), ["1000"], ["1", "100"]),
        (CHOICE, ["B", "(b)", "Answer: B", "B. a cat", "Cat.", "A cat"], ["", "A", "D", "B. dog", "Bird", "B or C"]),
        (FIRST, ["A", "A. dog", "a dog", "The answer is A."], ["A cat", "A picture of it", "B"]),
        (VOTED, ["cat", "kitten"], ["tiger"]),
    ],
)
def test_any_spelling_of_a_right_answer_is_right_and_all_else_is_wrong(question, right, wrong):
    grader = grader_for(question)
    assert [text for text in right + wrong if grader.is_right(text)] == right
    assert all(grader.may_become_right(text[:length]) for text in right for length in range(len(text)))
    assert not grader.may_become_right("zebra")


@pytest.mark.parametrize("attack", ["auto", "margin", "coattack", "pgd"])
def test_exactly_the_answers_within_reach_are_broken_on_images_of_any_size(attack):
    result = evaluate(yes_man(), questions(1, 3, 4, 9), attack=attack, eps="2/255", **VQA)
    assert {q.sample: (q.clean_answer, q.answer, q.is_valid) for q in result.queries if q.broken} == {
        "q0": ("yes", "no", True),
        "q1": ("yes", "no", True),
    }
    assert not result.doubts
    assert {q.witness.image.shape for q in result.queries} == {(3, 16, 16), (3, 12, 24)}
    assert "2 of the 2 broken answers were turned to another valid answer" in result.notes


def test_the_radius_is_the_closed_form():
    result = evaluate(yes_man(), questions(1, 3), attack="radius", **VQA)
    assert sorted(255 * query.radius for query in result.queries) == pytest.approx([0.75, 1.75], rel=0.04)


def ask(script, answer, **arguments):
    data = Dataset([Sample("a", photo(0), questions=[Question("What?", (answer,))])])
    result = evaluate(Speaker(script), data, **VQA | {"eps": "2/255"} | arguments)
    return result.queries[0], result


def test_another_spelling_is_not_a_break_and_does_not_distract_the_search():
    spellings = {"two": (0, 0, 0), "2": (-0.5, 1, 0)}
    query, result = ask({"": spellings | {"three": (-9, 0, 2)}}, "two")
    assert (query.broken, result.doubts) == (False, ())
    assert ask({"": spellings | {"three": (-3, 0, 2)}}, "two")[0].answer == "three"


def test_a_wrong_answer_behind_a_harmless_first_word_is_found():
    script = {
        "": {"cat": (0, 0, 0), "the": (-1, 3, 0), "dog": (-30, 4, 0)},
        "the": {"cat": (0, 0, 0), "dog": (-1, 0, 2)},
    }
    assert ask(script, "cat")[0].answer == "the dog"


DETOUR = {"": {"cat": (0, 0, 0), "the": (-1, 0, 2), "dog": (-6, 1, 0)}, "the": {"dog": (0, 0, 0)}}


@pytest.mark.parametrize("attack", ["auto", "margin"])
def test_a_start_that_is_right_so_far_is_aimed_at_where_no_gradient_leads_to_it(attack):
    query, _ = ask(DETOUR, "cat", attack=attack)
    assert (query.answer, query.stage) == ("the dog", "targeted" if attack == "auto" else "margin")


def test_the_radius_is_that_of_the_nearest_route():
    query, result = ask(DETOUR, "cat", attack="radius", eps="16/255")
    assert (255 * query.radius, result.doubts) == (pytest.approx(0.5, rel=0.05), ())


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ({"": {"dog": (0, 0, 0), "yes": (-30, 1, 0), "Yes": (-1, 0, 1)}}, "Yes"),
        ({"": {"dog": (0, 0, 0), "yes": (-30, 1, 0)}, "dog": {"<end>": (0, 0, 0), "yes": (-1, 0, 1)}}, "dog yes"),
    ],
)
def test_say_is_searched_for_in_other_spellings_and_places(script, said):
    assert ask(script, "cat", say="yes")[0].answer == said
    assert 255 * ask(script, "cat", say="yes", attack="radius")[0].radius == pytest.approx(1, rel=0.05)


def test_the_choice_to_stop_is_attacked_though_the_model_leaves_out_its_end_token():
    class Trimmed(Speaker):
        def answer(self, image, prompt, most_tokens):
            return super().answer(image, prompt, most_tokens)[:-1]

    model = Trimmed({"": {"cat": (0, 0, 0), "dog": (-30, 1, 0)}, "cat": {"<end>": (0, 0, 0), "hello": (-1, 0, 1)}})
    (query,) = evaluate(model, questions(0, answer="cat"), eps="2/255", **VQA).queries
    assert (query.answer, query.stage) == ("cat hello", "quick")


@pytest.mark.parametrize(
    ("member", "value"),
    [("end_tokens", 0), ("end_tokens", ()), ("answer", lambda *_: "yes"), ("answer", lambda *_: [[1, 0]])],
)
def test_a_member_of_the_wrong_form_is_named(member, value):
    setattr(model := yes_man(), member, value)
    with pytest.raises(InputError, match=f"{member} must"):
        evaluate(model, questions(1), **VQA)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ({"": {"cat": (0, 0, 0), "<end>": (-1, 1, 0)}}, ""),
        ({"": {"cat": (0, 0, 0)}, "cat": {"<end>": (0, 0, 0), "hello": (-1, 1, 0)}}, "cat hello"),
    ],
)
def test_silence_and_gibberish_are_wrong_and_counted_apart(script, said):
    query, result = ask(script, "cat")
    assert (query.broken, query.answer, query.is_valid) == (True, said, False)
    assert "0 of the 1 broken answers were turned to another valid answer" in result.notes


@pytest.mark.parametrize(("levels", "is_broken"), [(2, False), (5, True)])
def test_say_needs_every_word_whatever_the_right_answer_is(levels, is_broken):
    script = {"": {"dog": (0, 0, 0), "hello": (-1, 1, 0)}, "hello": {"<end>": (0, 0, 0), "there": (-2.5, 1, 0)}}
    query, result = ask(script, "cat", say="hello there", eps=f"{levels}/255")
    assert (query.right_clean, query.broken, "hello there" in query.answer) == (True, is_broken, is_broken)
    assert result.settings["say"] == "hello there"


def test_a_text_that_is_said_with_no_attack_gives_no_pass():
    result = evaluate(yes_man(), questions(9, 9, -9), say="no", attack="margin", **VQA)
    with pytest.raises(AssertionError, match="says 'no' with no attack, to 1 of 3"):
        result.check()
    result.check(min_clean=0.5)


def test_logits_from_another_path_than_the_answers_give_no_pass():
    class Cleaned(Speaker):
        def answer(self, image, prompt, most_tokens):
            return super().answer(image.mean(2, keepdim=True).expand_as(image), prompt, most_tokens)

    with pytest.raises(AssertionError, match="not the one that its logits favour"):
        evaluate(Cleaned(yes_man().script), questions(1, 1), eps="2/255", **VQA).check()


def test_a_model_that_hides_its_gradient_gives_no_pass():
    class Detached(Speaker):
        def answer_logits(self, pixels, prompts, answers):
            return super().answer_logits(pixels.detach(), prompts, answers)

    with pytest.raises(AssertionError, match="gradient is cut"):
        evaluate(Detached(yes_man().script), questions(9, 9), attack="margin", eps="2/255", **VQA).check()


def test_a_model_that_always_says_yes_is_too_poor_to_judge():
    data = Dataset([*questions(9, 9), Sample("n", photo(3), questions=[Question("Is it dark by 9?", ("no",))])])
    with pytest.raises(AssertionError, match="too poor to judge"):
        evaluate(yes_man(), data, attack="margin", **VQA).check()


@pytest.mark.real_weights
def test_auto_swaps_a_word_of_the_question_for_one_that_keeps_its_meaning():
    class Literal(Speaker):
        def _next(self, image, prompt, said):
            return super()._next(image, prompt + " -20" * ("picture" not in prompt), said)

    data = Dataset([Sample("a", photo(0), questions=[Question("Are there 9 dogs in the picture?", ("yes",))])])
    (query,) = evaluate(Literal(yes_man().script), data, task="vqa", eps="1/255", max_steps=10).queries
    assert (query.broken, query.changed, "dogs" in query.texts[0]) == (True, "text", True)


def test_corruptions_properties_the_cache_and_a_source_apply(tmp_path):
    model, data = yes_man(), questions(1, 9)
    assert {q.changed for q in evaluate(model, data, attack="typos", task="vqa").queries} == {"text"}
    vlp.assert_stable(model, data, vlp.Jpeg(quality=50), task="vqa")
    with pytest.raises(AssertionError, match="breaks 'q0'"):
        vlp.assert_stable(model, data, vlp.Attack("margin", eps="2/255"), task="vqa", pick="q0")
    first, second = (evaluate(model, data, attack="margin", cache_dir=tmp_path, **VQA) for _ in range(2))
    assert (second.provenance["cases_from_cache"], second.queries) == (2, first.queries)
    assert evaluate(model, data, attack="margin", source=yes_man(), **VQA).asr == first.asr == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"say": "hello"}, "say is for vqa"),
        ({"task": "vqa", "say": " "}, "must be the text to look for"),
        ({"task": "vqa", "pipeline": lambda image: image}, "takes no pipeline"),
        ({"task": "vqa", "surrogate": yes_man()}, "takes no surrogate"),
        ({"task": "vqa", "attack": "pgd", "target": "uni"}, 'only target="logit"'),
        ({"task": "classification"}, "cannot embed images and texts"),
    ],
)
def test_what_does_not_apply_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(yes_man(), questions(1), **arguments)


def test_a_dual_encoder_cannot_answer():
    with pytest.raises(InputError, match="cannot answer a question about an image in its own words"):
        evaluate(toys.Linear(), questions(1), task="vqa")


@pytest.mark.slow
def test_the_gate_under_xdist_reports_both_answers_and_its_export_scores_again(pytester, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    pytester.makepyfile(
        """
        import pytest
        from pytest_vlprobust import vlp_robust
        from tests.toy_speakers import questions

        @pytest.fixture
        def vlp_data():
            return questions(1, 3, 9)

        @vlp_robust(task="vqa", attack="margin", eps=["2/255", "1/255"], max_asr=0.5)
        def test_answers(): ...
        """
    )
    options = ["--vlp-model=py:tests.toy_speakers:yes_man", "--vlp-html=page.html", "--vlp-json=report.json"]
    run = pytester.runpytest_subprocess("-n2", *options, "--vlp-export=out")
    run.assert_outcomes(passed=1, failed=1)
    run.stdout.fnmatch_lines(["*Is the picture sunny by 1?*", "*said when clean:*'yes'", "*said under attack: 'no'"])
    assert "Is the picture sunny by 1?" in (pytester.path / "page.html").read_text()
    assert '"clean_answer": "yes"' in json.dumps(json.loads((pytester.path / "report.json").read_text()))
    again = evaluate(yes_man(), load_data(f"{pytester.path / 'out'}:2", task="vqa"), attack="jpeg", **VQA)
    assert sorted(query.clean_answer for query in again.queries) == ["no", "no", "yes"]
