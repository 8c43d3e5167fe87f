"""Run the snippets of the README and of each page in docs/, in order, in a copy of examples/.

- The `python` blocks of a page share a namespace.
- In an `sh` block, each line that starts with `lyapcert` is run. It must exit with 0, unless its
  comment names another outcome: `# refuted`, `# bad input` or `# unknown`. `attraction -o`, which
  trains for as long as it gains, is given a timeout.
- A block opened as ```yaml title="name.yaml" is saved under that name, in any language.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from lyapcert.cli import main
from lyapcert.console import STATUS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r'^ *```(?P<language>\w*)(?: title="(?P<file>[^"]+)")?[^\n]*\n(?P<body>.*?)^ *```', re.M | re.S
)


def run_page(page):
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        body = textwrap.dedent(block["body"])
        if block["file"]:
            Path(block["file"]).write_text(body, encoding="utf-8")
        elif block["language"] == "python":
            lines_above = "\n" * text.count("\n", 0, block.start("body"))
            exec(compile(lines_above + body, page, "exec"), namespace)
        elif block["language"] == "sh":
            for line in body.replace("\\\n", " ").splitlines():
                if line.startswith("lyapcert "):
                    run_line(line)


def run_line(line):
    command, _, comment = line.partition(" #")
    expected = next((code for name, code in STATUS.items() if comment.strip().startswith(name)), 0)
    if command.startswith("lyapcert attraction") and " -o " in command:
        command += " --timeout 10"
    if re.search(r"[|<>&;$*]", command):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(shell, capture_output=True, env=os.environ | {"PATH": path})
        status, output = done.returncode, done.stderr.decode()
    else:
        result = CliRunner().invoke(main, shlex.split(command)[1:])
        status, output = result.exit_code, result.output
    assert status == expected, f"{line}\n{output}"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The examples, both in the current folder and under examples/, as in a checkout."""
    for folder in (tmp_path, tmp_path / "examples"):
        shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.filterwarnings(  # The quicker of the two ONNX exporters of torch is the older.
    "ignore:You are using the legacy TorchScript", "ignore:The feature will be removed"
)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_snippet_of_a_page_runs(page, scratch):
    run_page(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_of_a_page_leads_to_a_file_and_heading(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", prose):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def anchors(page):
    """The headings of a page, as GitHub spells them in links."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1\n```\n\n```python\nassert x == 2\n```\n",
        "```sh\nlyapcert no-such-command\n```\n",
        "```sh\nlyapcert --help  # refuted\n```\n",
    ],
)
def test_a_broken_snippet_fails_its_page(text, scratch):
    page = scratch / "page.md"
    page.write_text(text)
    with pytest.raises(AssertionError):
        run_page(page)
