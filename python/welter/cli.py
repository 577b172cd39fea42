"""The `welter` command: the subcommands that need Python, and the native program for all the others."""

import argparse
import functools
import math
import os
import platform
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from welter import Error, _core, _hub
from welter._versions import RANGES, complaint, require

NATIVE_PROGRAM = Path(__file__).parent / "bin" / "welter"


def main() -> int:
    arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in _COMMANDS:
            summary, command = _COMMANDS[arguments[0]]
            command(argparse.ArgumentParser(prog=f"welter {arguments[0]}", description=summary), arguments[1:])
            return 0
        if arguments in ([], ["-h"], ["--help"]):
            return _show_help(arguments)
        arguments = [*arguments, *_findings()] if arguments[0] == "doctor" else _with_hub_names_downloaded(arguments)
        _execute(str(NATIVE_PROGRAM), ["welter", *arguments])
    except (RuntimeError, OSError, ValueError) as error:
        for line in f"welter: {error}".splitlines():
            print(_core.printable(line.encode(errors="backslashreplace").decode()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _text(parser: argparse.ArgumentParser, arguments: list[str], is_chat: bool = False) -> None:
    """`generate` and `chat`."""
    add = parser.add_argument
    if not is_chat:
        add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for a batch")
        add("--raw", action="store_true", help="do not apply the model's chat template")
        add("--json", action="store_true", help="print the texts and figures as one JSON object")
    max_new_tokens = 1024 if is_chat else 128
    add("bundle", help="a bundle or an ordinary BF16 model: a folder, or a name on the Hugging Face Hub")
    add("--base", action="append", metavar="PATH", help="a delta's base, if it has moved; repeat it for a chain")
    add("--system", metavar="TEXT", help="a system message")
    add("--max-new-tokens", type=_at_least(1, int), default=max_new_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=_at_least(0, float), metavar="T", help="default: 0, the likeliest token")
    add("--top-k", type=_at_least(0, int), metavar="K", help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", type=_probability, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--model-defaults", action="store_true", help="take the defaults from the model's generation config")
    add("--seed", type=int, default=0, metavar="N", help="for sampling; default: 0")
    add("--layout", choices=("auto", *_core.LAYOUTS), default="auto")
    add("--memory", type=_amount_of_memory, metavar="SIZE", help="a budget for the weights, as in 11GiB")
    add("--offload", action="store_true", help="stream what exceeds --memory, or else all weights, from host memory")
    add("--plan", metavar="FILE", help="a plan from `welter tune`; default: the cached one")
    add("--decode-ahead", action="store_true", help="let the plan decode layers before their turn")
    add("--exact", action="store_true", help="make every product equal the BF16 model's, bit for bit")
    add("--kv-cache", choices=("bf16", "palette"), default="bf16", help="palette is a quarter smaller, but not graphed")
    add("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")
    add("--compile", action=argparse.BooleanOptionalAction, help="compile the decode step; default: on a GPU")
    add("--threads", type=_at_least(0, int), default=0, metavar="N", help="CPU threads; default: PyTorch's")

    options = parser.parse_args(arguments)
    if not is_chat and options.raw and options.system is not None:
        parser.error("--raw rules out --system, which the chat template applies")
    if options.memory is not None and options.layout != "auto" and not options.offload:
        parser.error("--memory chooses the layouts itself, so --layout must be auto")
    if options.offload and options.layout == "dense":
        parser.error("--offload rules out --layout dense")
    if options.exact and (options.plan is not None or options.decode_ahead):
        parser.error("--exact rules out --plan and --decode-ahead")
    if "@" in options.bundle:  # transformers downloads a plain name itself.
        options.bundle = str(_hub.resolve(options.bundle))

    try:
        for library in ("torch", "transformers", "accelerate"):
            require(library)
        from welter.generate import commands
    except ModuleNotFoundError as error:
        raise Error(f"this needs PyTorch and transformers: pip install 'welter[torch]' ({error})") from error
    except ImportError as error:
        raise Error(str(error)) from error
    (commands.chat if is_chat else commands.run)(options)


def _report(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("results", type=Path, nargs="+", help="JSON from bench, inspect, serving.py and peers.py")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: the first file's name, ending in .html")
    options = parser.parse_args(arguments)
    try:
        from welter.report._page import write_report
    except ImportError as error:
        raise Error(f"report needs Matplotlib and Jinja: pip install 'welter[report]' ({error})") from error
    output = options.output or options.results[0].with_suffix(".html")
    write_report(options.results, output)
    print(_core.printable(str(output).encode(errors="backslashreplace").decode()))


def _run(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("program", help="a command, or a Python script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    program = parser.parse_args(command[:1]).program  # The rest is not ours to parse.
    startup = str(Path(__file__).with_name("_startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [startup, os.environ.get("PYTHONPATH")]))
    if (programs := str(Path(sys.executable).parent)) not in os.get_exec_path():  # The environment is not activated.
        os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])
    if program.endswith(".py") and Path(program).is_file():
        program, command = sys.executable, [sys.executable, *command]
    _execute(program, command)


def _comfyui(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    from welter.integrations.comfyui.install import install

    parser.add_argument("folder", type=Path, help="ComfyUI's folder, which holds custom_nodes")
    link = install(parser.parse_args(arguments).folder)
    print(_core.printable(f"Made {link}. Restart ComfyUI.".encode(errors="backslashreplace").decode()))


# Name, summary and function. Each imports what it needs when it runs, so that the others start quickly.
_COMMANDS: dict[str, tuple[str, Callable[[argparse.ArgumentParser, list[str]], None]]] = {
    "generate": ("Generate text from a bundle, then print the speed and the memory used", _text),
    "chat": ("Hold a conversation with a bundle, a line at a time", functools.partial(_text, is_chat=True)),
    "report": ("Turn the results of bench, inspect and serving.py into one HTML page", _report),
    "comfyui": ("Add Welter's loader nodes to a ComfyUI that runs in this Python environment", _comfyui),
    "run": ("Run a Python program so that it can read bundles, as if it began with `import welter.torch`", _run),
}


def _at_least(minimum: int, parse: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not minimum <= parse(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number of at least {minimum}")
        return parse(text)

    return number


def _probability(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0 and at most 1")
    return float(text)


def _amount_of_memory(text: str) -> int:
    try:
        return _core.parse_bytes(text)
    except Error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _show_help(arguments: list[str]) -> int:
    native = subprocess.run([NATIVE_PROGRAM, "--help"], capture_output=True, text=True, check=False)
    ours = (f"  {name:<28}{summary}" for name, (summary, _) in _COMMANDS.items())
    print(native.stdout.rstrip() or native.stderr, *ours, sep="\n", file=sys.stdout if arguments else sys.stderr)
    return 0 if arguments else 2


def _findings() -> Iterator[str]:
    """What `welter doctor` finds on Python's side, as options of the native program."""
    yield from ("--finding", "python", platform.python_version(), "0")
    for name in RANGES:
        try:
            version = metadata.version(name)
            problem = complaint(name, version)
        except metadata.PackageNotFoundError:
            version, problem = "not installed", None
        yield from ("--finding", name, problem or version, "1" if problem else "0")


def _with_hub_names_downloaded(arguments: list[str]) -> list[str]:
    """Puts a downloaded folder in the place of each model that is named on the Hub."""
    command = arguments[0]
    if command not in ("pack", "unpack", "verify", "inspect", "bench", "tune") or {"-h", "--help"} & set(arguments):
        return arguments
    models = ("--base", "--source-base", "--against")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for option in (*models, "--only", "--threads", "--output", "--plan", "--revision"):  # Their values are no models.
        parser.add_argument(option, action="append", default=[], dest=option)
    try:
        parsed, others = parser.parse_known_args(arguments[1:])
    except argparse.ArgumentError:
        return arguments
    options = vars(parsed)
    paths = [value for value in others if value == "-" or not value.startswith("-")]
    is_in_place = "--in-place" in others
    if command in ("pack", "unpack"):
        is_taken = any(path != "-" and os.path.lexists(path) for path in paths[1:])
        if is_taken or len(paths) != (1 if is_in_place else 2) or (is_in_place and command == "pack"):
            return arguments  # Either there is nothing to download, or the native program has a mistake to report.
        paths = paths[:1]

    revision = (options.pop("--revision") or [None])[-1] if command == "pack" else None
    for path in () if is_in_place else paths:
        if revision is not None or _hub.is_repository_name(path):
            others[others.index(path)] = paths[0] = str(_hub.resolve(path, revision))
    for option in models:
        options[option] = _hub.resolve_bases(options[option])
    if command == "unpack" and "--salvage" not in others:
        options["--base"] = _hub.fetch_bases(options["--base"], [Path(paths[0])])
    return [command, *(f"{option}={value}" for option, values in options.items() for value in values), *others]


def _execute(program: str, command: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # The program would inherit that.
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(program, command)
    except OSError as error:
        raise Error(f"{program} cannot be run: {error.strerror}") from error
