"""The manual, held against the product."""

import os
import re
import signal

import click
import pytest
import yaml

from service import cli
from service.api import crd_manifest
from tests.cli.running import PROGRAMS, Cli, finished
from tests.support.controller import ROOT

PAGES = {path: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}


def anchors(text):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall("^#+ (.*)", text, re.M)
    }


def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def fields(schema):
    for name, each in schema.get("properties", {}).items():
        yield name
        if not each.get("items", {}).get("x-kubernetes-preserve-unknown-fields"):
            yield from fields(each.get("items", each))


def test_every_field_of_a_policy_is_in_the_reference():
    (version,) = yaml.safe_load(crd_manifest())["spec"]["versions"]
    schema = version["schema"]["openAPIV3Schema"]["properties"]
    text = "".join(PAGES[ROOT / "docs" / name] for name in ("encryptionpolicy.md", "datastore.md"))
    in_code = set(re.findall(r"\w+", " ".join(re.findall("```.*?```|`[^`]+`", text, re.S))))
    assert {*fields(schema["spec"]), *schema["status"]["properties"]} - in_code == {
        "conditions",
        "observedGeneration",
    }


def commands(group):
    context = click.Context(group)
    for command in (group.get_command(context, name) for name in group.list_commands(context)):
        yield from commands(command) if isinstance(command, click.Group) else [command]


def test_every_flag_that_a_command_is_shown_with_exists():
    known = {flag for each in commands(cli.main) for param in each.params for flag in param.opts} | {"--help"}
    lines = re.findall(r"(?:^\s*\$? ?|`)planekeeper ([^`|\n#]*)", "\n".join(PAGES.values()), re.M)
    shown = {flag for line in lines for flag in re.findall(r"(?<!\S)--?[a-zA-Z][-a-z]*", line)}
    assert len(shown) > 15
    assert shown - known == set()


@pytest.mark.long
async def test_the_tutorial_works_as_typed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PAGES[ROOT / "docs" / "tutorial.md"]
    env = dict(os.environ) | {"PATH": f"{PROGRAMS}{os.pathsep}{os.defpath}"}
    (start,) = re.findall("^planekeeper (sandbox .*)", text, re.M)
    script = "\n".join(["set -e", "trap 'kill %1; wait' EXIT", *re.findall(r"^\$ (.*)", text, re.M)])
    async with Cli().start(*start.split(), env=env) as sandbox:
        assert b"ready" in await sandbox.stdout.readline()
        done = await Cli()("-c", script, program="bash", env=env)
        sandbox.send_signal(signal.SIGINT)
        assert (await finished(sandbox)).code == 0
    assert done.code == 0, done.out + done.err
    before, after = (row[1] for row in done.rows if row[:1] == ["secrets"] and len(row) == 4)
    assert (before, after.startswith("secretbox:")) == ("plaintext", True)
    assert "d29ybGQ=" in done.out
    assert "is terminating" in done.out
