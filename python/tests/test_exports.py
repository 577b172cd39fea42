"""The shared library exports what include/welter/ declares, what src/ marks for our own programs, and nothing else."""

import re
import subprocess
from pathlib import Path

import pytest

from welter import _core

ROOT = Path(__file__).resolve().parents[2]
HEADERS = sorted((ROOT / "include" / "welter").iterdir())


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def exported():
    (library,) = re.findall(r"libwelter\.so\.0 => (.+) \(", output_of("ldd", _core.__file__))
    symbols = output_of("nm", "--dynamic", "--defined-only", "--demangle", library)
    return [re.sub(r"^\w+ \w ((typeinfo|typeinfo name|vtable) for )?", "", line) for line in symbols.splitlines()]


@pytest.fixture(scope="module")
def declarations():
    private = "".join(header.read_text() for header in sorted((ROOT / "src").rglob("*.hpp")))
    marked = re.findall(r"(?s)#pragma GCC visibility push\(default\)(.*?)#pragma GCC visibility pop", private)
    return re.sub("//.*", "", "".join([*(header.read_text() for header in HEADERS), *marked]))


def test_the_public_headers_need_no_private_one():
    included = {name for header in HEADERS for name in re.findall(r'#include "(.*)"', header.read_text())}
    assert included and included <= {f"welter/{header.name}" for header in HEADERS}


def test_every_export_is_declared_as_one(exported, declarations):
    public = set(re.findall(r"\w+", declarations)) - set(re.findall(r"(?m)^ +(?:struct|class) (\w+);", declarations))
    names = {symbol: re.findall(r"\w+", re.split(r"[(\[<]", symbol)[0]) for symbol in exported}
    assert names
    assert not [name for name, parts in names.items() if not (parts[0].startswith("welter") and public >= {*parts})]


def test_every_declared_function_is_exported(exported, declarations):
    declared = set(re.findall(r"(?m)^(?!typedef|using)[\w\[][^(){};=#]* (\w+)\([^;{]*(?:\{\}[^;{]*)*\);", declarations))
    assert {"multiply", "tune", "welter_last_error"} <= declared
    assert declared <= {re.sub(r"^welter::(storage::)?|[(\[].*", "", symbol) for symbol in exported}
