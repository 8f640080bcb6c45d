import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rl
from tests.run.conftest import command, own_folder_and_one_thread

__all__ = ["command", "own_folder_and_one_thread"]

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text() and page.stem != "tutorial"],
    ids=lambda page: page.name,
)
def test_the_code_on_each_page_runs(page, tmp_path, monkeypatch):
    if page.name == "screen-games.md" and not shutil.which("tesseract"):
        pytest.skip("not installed: tesseract")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("RL_HOST_TOKEN", "a-token-that-is-only-for-this-test")
    names = {"__name__": "docs"}
    for block in PYTHON_BLOCK.findall(page.read_text()):
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("name", ["README.md", "docs/guide.md", "docs/environments.md"])
def test_the_commands_on_the_first_pages_run(name, tmp_path, command):
    text = (ROOT / name).read_text()
    (tmp_path / "corridor.py").write_text(PYTHON_BLOCK.findall(text)[0])  # as the page on environments says
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^rl (.*)", text, re.MULTILINE)]
    assert commands
    for words in commands:
        command(*words, *["--steps", "100" if words[1] == "auto" else "1600"] * (words[0] == "train"))


def test_the_tutorial_runs_from_start_to_end(tmp_path, command):
    text = (ROOT / "docs/tutorial.md").read_text()
    environment, use = PYTHON_BLOCK.findall(text)
    (tmp_path / "battery.py").write_text(environment)
    shorter = {"10_000": "100", "0 1 2 3": "0", "--trials 12": "--trials 2 --trial-seeds 1 --final-seeds 1"}
    for line in re.findall(r"^rl (.*)", text, re.MULTILINE):
        command(*re.sub("|".join(shorter), lambda found: shorter[found[0]], line).split())
    alone = "import sys; sys.modules.update(rl=None, torch=None)\n" + use
    assert re.fullmatch(
        rb"profit in a day: -?\d\.\d\d\s+", subprocess.check_output([sys.executable, "-c", alone], cwd=tmp_path)
    )


def test_the_config_file_on_the_page_of_runs_trains(tmp_path, command):
    (block,) = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs/runs.md").read_text(), re.MULTILINE | re.DOTALL)
    (tmp_path / "my.toml").write_text(block)
    command("train", "ppo", "Pendulum-v1", "--config", "my.toml", "--steps", 1, "--out", "run")
    assert rl.load_policy(tmp_path / "run").observation_space.shape == (2, 3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
