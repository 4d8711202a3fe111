"""Which changes make a program another one."""

import shutil

import pytest

from afm.core.errors import InvalidInput
from afm.recipe.program import ProgramSpec
from afm_trainers.core.programs import identity
from afm_trainers.core.programs.identity import program_digest
from afm_trainers.core.programs.sources import shell_scripts_with_crlf

FILES = {
    "agent.py": "\ufeffimport json, tools.search\r\n\r\ndef late():\r\n    from prompts import SYSTEM\r\n",
    "prompts.py": "import agent",
    "unused.py": "",
    "tools/__init__.py": "",
    "tools/__main__.py": "",
    "tools/search.py": "from . import index",
    "tools/index.py": "not Python (",
    "sub dir/a.py": "import b",
    "sub dir/b.py": "",
    "bin/start": '#!/bin/sh\n# It\'s ours.\nexec node "$(dirname "$0")/main.js" >> out.txt\n',
    "bin/main.js": "",
    "out.txt": "",
    "lib/prompt.txt": "",
    "lib/run.log": "",
    "lib/.git/HEAD": "",
    "lib/node_modules/x/index.js": "",
    "lib/env/pyvenv.cfg": "",
    "lib/env/site.py": "",
}
IMPORTED = {"agent.py", "prompts.py", "tools/__init__.py", "tools/search.py", "tools/index.py"}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "ours" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ours" / name).write_bytes(text.encode())
    return tmp_path / "ours"


@pytest.mark.parametrize(
    ("command", "listed", "counted"),
    [
        ("python agent.py|tee out.txt", (), IMPORTED),
        (["python", "-m", "agent"], (), IMPORTED),
        ("python -m tools", (), {"tools/__init__.py", "tools/__main__.py"}),
        ("cd 'sub dir' && python a.py", (), {"sub dir/a.py", "sub dir/b.py"}),
        (["python", "sub dir/a.py"], (), {"sub dir/a.py", "sub dir/b.py"}),
        ("bash -c 'bin/start; true'", (), {"bin/start", "bin/main.js"}),
        (f"echo 'unclosed {'x' * 5000}.py", ("lib", "out.txt"), {"lib/prompt.txt", "out.txt"}),
    ],
    ids=["imports", "module", "package", "cd", "space", "shell script", "listed"],
)
def test_its_code_counts_and_what_it_writes_or_installs_does_not(folder, command, listed, counted):
    spec = ProgramSpec(command=command, folder=folder, files=[folder / name for name in listed])

    def counts(name):
        before = program_digest(spec)
        (folder / name).write_bytes(f"{FILES[name]}\n# Edited.".encode())
        return program_digest(spec) != before

    assert set(filter(counts, FILES)) == counted


def test_a_files_name_counts_and_its_folders_place_does_not(folder):
    def digest_in(place):
        return program_digest(ProgramSpec(command="python agent.py", folder=place, files=[place / "lib"]))

    copy = shutil.copytree(folder, folder.with_name("copy"))
    assert digest_in(copy) == digest_in(folder)
    (copy / "lib/prompt.txt").rename(copy / "lib/other.txt")
    assert digest_in(copy) != digest_in(folder)


@pytest.mark.parametrize("limit", ["MAX_LISTED_FILES", "MAX_LISTED_BYTES"])
def test_too_much_to_be_code_is_refused(folder, monkeypatch, limit):
    monkeypatch.setattr(identity, limit, 3)
    with pytest.raises(InvalidInput, match="List only the agent's code"):
        program_digest(ProgramSpec(command="true", files=[folder]))


def test_windows_line_endings_matter_only_in_a_shell_script(folder):
    spec = ProgramSpec(command="bin/start; python agent.py", folder=folder)
    assert shell_scripts_with_crlf(spec) == []
    (folder / "bin/start").write_text(FILES["bin/start"], newline="\r\n")
    assert shell_scripts_with_crlf(spec) == [folder / "bin/start"]
