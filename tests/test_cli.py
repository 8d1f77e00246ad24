"""`vlprobust init` and `vlprobust prefetch`, and the commands of docs/release-gates.md."""

import json
import re
import shlex
import shutil
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
import yaml

from pytest_vlprobust import cli, load_model
from pytest_vlprobust.perturbations import language_models
from tests import tiny
from tests.tiny import scenes

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[1] / "docs" / "release-gates.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    """pytester unloads what a test imports, and parts of torch cannot be imported twice."""
    load_model(tiny.PLAIN)


def steps():
    return yaml.safe_load(cli.WORKFLOW.read_text())["jobs"]["gate"]["steps"]


@pytest.fixture
def shell(pytester):
    def run(command):
        program, *arguments = shlex.split(command, comments=True)
        return {"vlprobust": cli.main, "pytest": lambda words: pytester.runpytest(*words).ret}[program](arguments)

    return run


def test_the_page_leads_from_init_to_a_gate_in_github_actions(pytester, shell):
    for name, spec in {"shipped": tiny.ROBUST, "candidate": tiny.PLAIN}.items():
        shutil.copytree(Path(spec.removeprefix("albef:")).parent, f"models/{name}")
    scenes.write("data", 6)
    commands = [line for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]
    assert len(commands) == 5
    for command in commands:
        # The page's checkpoints are transformers folders. The small trained ones here are ALBEF's.
        command = re.sub(r"hf:(models/\w+)", r"albef:\1/model.pth", command)
        assert shell(command) == (1 if "# fails" in command else 0), command
    for step in [step for step in steps() if "run" in step][1:]:
        assert shell(step["run"]) == 0
    assert Path(steps()[-1]["with"]["path"]).exists()
    assert re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1] in (cli.FOLDER / cli.SUITE).read_text()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", "[tool.pytest.ini_options]\npython_functions = ['check_*']\n"),
        ("setup.cfg", "[tool:pytest]\npython_functions = check_*\n"),
    ],
)
def test_init_leaves_the_projects_own_tests_as_they_were(pytester, name, text):
    Path(name).write_text(text)
    pytester.makepyfile(test_own="def check_it(): ...")
    assert cli.main(["init"]) == 0
    assert Path(name).read_text() == text
    pytester.runpytest().assert_outcomes(passed=1)


@pytest.mark.parametrize(("options", "direction"), [([], "both"), (["--direction=IR"], "IR")])
def test_init_gates_both_directions_unless_told_and_says_what_they_are(pytester, capsys, options, direction):
    assert cli.main(["init", *options]) == 0
    suite = (cli.FOLDER / cli.SUITE).read_text()
    assert f'direction="{direction}"' in suite
    for text in (suite, capsys.readouterr().out):
        assert " gated: IR, text to image, where a text must find its image, as in photo search" in text
        assert ("NOT gated: TR, image to text" in text) == (direction == "IR")


def test_init_overwrites_nothing(pytester):
    cli.main(["init"])
    files = [cli.WORKFLOW, *cli.FOLDER.iterdir()]
    for path in files:
        path.write_text("mine")
    assert cli.main(["init", "--model=clip-vit"]) == 0
    assert [path.read_text() for path in files] == ["mine"] * 3


def test_init_keeps_out_of_a_folder_in_use(pytester, capsys):
    pytester.makepyfile(**{"suites/test_own": "def test_it(): ..."})
    assert [cli.main(["init", *more]) for more in ([], ["--dir=."], ["--dir=../elsewhere"])] == [1, 1, 1]
    assert "Name a new --dir" in capsys.readouterr().err
    assert not cli.WORKFLOW.exists()
    assert cli.main(["init", "--dir=my gates"]) == 0
    assert steps()[-2]["run"].startswith("pytest 'my gates' ")


GIT = {"vcs_info": {"vcs": "git", "commit_id": "abc123"}}
FROM_VARIABLE = "${VLPROBUST_SOURCE:?Set this repository variable to a URL or path of pytest-vlprobust}"


@pytest.mark.parametrize(
    ("origin", "requirements", "expected"),
    [
        (
            {"url": "https://git.example/a.git", **GIT},
            None,
            ["pytest-vlprobust @ git+https://git.example/a.git@abc123"],
        ),
        ({"url": "https://files.example/a.whl"}, None, ["pytest-vlprobust @ https://files.example/a.whl"]),
        ({"url": "https://token@git.example/a.git", **GIT}, None, [FROM_VARIABLE]),
        ({"url": "PROJECT/third%20party/a.whl"}, None, ["./third party/a.whl"]),
        ({"url": "file:///elsewhere"}, None, [FROM_VARIABLE]),
        (None, "torch\n# pytest-vlprobust\n", ["-r", "requirements.txt", FROM_VARIABLE]),
        (None, "./wheels/pytest_vlprobust-0.1.0-py3-none-any.whl\n", ["-r", "requirements.txt"]),
    ],
)
def test_the_workflow_never_installs_by_bare_name(pytester, monkeypatch, tmp_path, origin, requirements, expected):
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin).replace("PROJECT", pytester.path.as_uri()))
    if requirements:
        Path("requirements.txt").write_text(requirements)
    (tmp_path / "METADATA").write_text("Name: pytest-vlprobust\nVersion: 0.1.0\n")
    monkeypatch.setattr(cli, "distribution", lambda name: PathDistribution(tmp_path))
    cli.main(["init"])
    step = next(step for step in steps() if step.get("name") == "Install")
    assert shlex.split(step["run"]) == ["pip", "install", *expected]
    assert step.get("env") == (
        {"VLPROBUST_SOURCE": "${{ vars.VLPROBUST_SOURCE }}"} if FROM_VARIABLE in expected else None
    )


@pytest.fixture
def asked_for(monkeypatch):
    """The names asked for. The real ones take long to load."""
    asked = []
    for loader in ("MaskedLanguageModel", "InferenceModel"):
        monkeypatch.setattr(language_models, loader, lambda name, device: asked.append(name))
    return asked


def test_prefetch_loads_what_markers_and_options_name_and_runs_no_test(pytester, asked_for, capsys):
    labels = scenes.write("data", 2)
    pytester.makeini(f"[pytest]\nvlp_model = {tiny.PLAIN}\nvlp_compare = not-yet.json\naddopts = -n2")
    pytester.makepyfile(f"""
        from pytest_vlprobust import vlp_robust
        @vlp_robust(attack="coattack", masked_lm="our/bert", source={tiny.ROBUST!r})
        @vlp_robust(attack="auto", words=0, task="grounding")
        def test_gate(): open("ran", "w")
    """)
    assert cli.main(["prefetch", f"--vlp-data=grounding={labels}"]) == 0
    assert set(re.findall("ready: (.*)", capsys.readouterr().out)) == {
        f"model {tiny.PLAIN} for retrieval",
        f"model {tiny.ROBUST} for retrieval",
        f"model {tiny.PLAIN} for grounding",
        f"data {labels.resolve()} for grounding",
        "language model our/bert",
    }
    assert (asked_for, Path("ran").exists()) == (["our/bert"], False)


def test_prefetch_with_no_tests_follows_the_options(pytester, asked_for):
    assert cli.main(["prefetch", f"--vlp-model={tiny.PLAIN}"]) == 0
    assert asked_for == [language_models.MASKED_LM, *language_models.NLI_MODELS]


def test_prefetch_fails_on_what_it_cannot_get(pytester, capsys):
    assert cli.main(["prefetch", "--vlp-model=albef:missing.pth"]) == pytest.ExitCode.USAGE_ERROR
    assert "missing.pth" in capsys.readouterr().err
