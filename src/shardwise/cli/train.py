"""`shardwise train`. Its flags are the fields of `Options`."""

import difflib
import inspect
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from shardwise.errors import ShardwiseError, UsageError
from shardwise.train.options import Options

_FLAGS = inspect.signature(Options).parameters
_EXTRA = ("transformers", "datasets", "chardet", "peft", "matplotlib", "tensorboard")


def _use_config(context: typer.Context, path: Path | None) -> None:
    """Make a file's settings the defaults, so that they are checked like flags and flags override them."""
    if path is None:
        return
    try:
        content = path.read_bytes()
        table = tomllib.loads(content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: a TOML file must be saved as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path}: this is not valid TOML: {error}") from None
    context.default_map = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name in context.default_map:
            raise UsageError(f"{path}: {key!r} is set twice")
        context.default_map[name] = _as_typed(name, value, f"{path}: {key!r}")


def _as_typed(name: str, value: Any, place: str) -> str | list[str]:
    """A setting's value as it would be typed after its flag."""
    if isinstance(value, dict):
        raise UsageError(f"{place} is a table, and settings go at the top of the file, outside any [table]")
    if name not in _FLAGS:
        near = "".join(f"; did you mean {match!r}?" for match in difflib.get_close_matches(name, _FLAGS, 1))
        raise UsageError(f"{place} is not a setting{near.replace('_', '-')}")
    if any(get_origin(kind) is list for kind in get_args(get_args(_FLAGS[name].annotation)[0])):
        return [str(item) for item in (value if isinstance(value, list) else [value])]
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def train(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(
            help="A TOML file of these settings. Flags override it.",
            metavar="FILE",
            callback=_use_config,
            is_eager=True,
        ),
    ] = None,
    **settings: Any,
) -> int:
    """Fine-tune a Hugging Face model, fully sharded.

    Run the same command again to resume, on any number of ranks.

    With no arguments, a small Llama learns Python's manual.
    """
    length = ("steps", "epochs")
    typed = [name for name in length if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"]
    if typed:  # Either flag replaces whichever of the two the file has.
        settings |= {name: None for name in length if name not in typed}
    options = Options(**settings)
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        raise ShardwiseError(f"training needs {', '.join(missing)}: pip install 'shardwise[train]'")
    optional = [*(options.report_to or ())]
    if options.quantize or options.optimizer == "adamw8bit":
        optional.append("bitsandbytes")
    if missing := [name for name in optional if find_spec(name) is None]:
        raise ShardwiseError(f"these flags need {', '.join(missing)}: pip install {' '.join(missing)}")

    from shardwise.train.launch import launch

    return launch(options)


# Typer makes flags from a function's signature, so `**settings` is spelled out there.
_parameters = [*list(inspect.signature(train).parameters.values())[:-1], *_FLAGS.values()]
train.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
