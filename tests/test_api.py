"""What is public must keep working for good, so `public_api.txt` pins every name, signature, command and flag.

After adding to the API, write the file again with `python -m tests.test_api`, and see that its diff only adds.
"""

import re
from pathlib import Path

import griffe
import typer.main

import shardwise
from shardwise import cli

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/public_api.txt"
MODULES = ["shardwise", "shardwise.lightning", "shardwise.pipeline", "shardwise.transformers", "shardwise.xla"]

# The source is read and not imported, since no one environment has all the frameworks.
PACKAGE = griffe.load("shardwise", search_paths=[ROOT / "src"], allow_inspection=False)


def public():
    for path in MODULES:
        module = PACKAGE.modules_collection[path]
        yield from ((f"{path}.{name}", module[name]) for name in sorted(map(str, module.exports)))


def signature(function):
    parts = []
    for parameter in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        parts.append(f"{stars}{parameter.name}{default}")
    return f"({', '.join(part for part in parts if part not in ('self', 'cls'))})"


def describe(path, item):
    if item.is_function:
        yield path + signature(item)
    elif item.is_class:
        yield path + (signature(item["__init__"]) if "__init__" in item.members else "")
        # An adapter's methods are its framework's.
        if not path.startswith(("shardwise.lightning", "shardwise.transformers")):
            for name in sorted(name for name in item.members if not name.startswith("_")):
                yield from describe(f"{path}.{name}", item[name])
    else:
        yield path


def current_api():
    lines = [line for path, item in public() for line in describe(path, item)]
    for name, command in sorted(typer.main.get_command(cli._app()).commands.items()):
        words = [word for option in command.params for word in (*option.opts, *option.secondary_opts)]
        lines.append(" ".join(["$ shardwise", name, *(word.upper() for word in words if word[0] != "-")]))
        lines += [f"$ shardwise {name} {word}" for word in sorted(words) if word[0] == "-"]
    return lines


def test_the_public_api_is_the_pinned_one():
    assert current_api() == PINNED.read_text().splitlines()


def test_each_name_imports_as_the_object_that_type_checkers_see():
    found = {name: getattr(shardwise, name) for name in shardwise.__all__}
    assert {name: f"{value.__module__}.{value.__name__}" for name, value in found.items()} == {
        name: PACKAGE[name].canonical_path for name in found
    }


def test_the_manual_documents_every_public_name():
    documented = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(path for path, _ in public())
    assert [path for path, item in public() if not item.docstring] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in current_api()))
