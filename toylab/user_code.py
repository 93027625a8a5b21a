"""Which of the user's code is at work in this process, so that no result outlives an edit to it.

Code arrives in two ways: `code=FILE.py` runs a file, and a script or a notebook calls `register`. Either way a file
is known by its SHA-256, and so is each module of the user's that it imports. A run keeps those hashes, and no path.
A notebook has no file, so its classes are known by the text of their methods.
"""

import ast
import hashlib
import importlib.util
import inspect
import secrets
import site
import sys
import sysconfig
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

import psutil

from toylab.errors import UserError

PACKAGE = Path(__file__).resolve().parent
OUR_PACKAGES = (PACKAGE, PACKAGE.with_name("pretrained_bridge"))
MODULE_PREFIX = "toylab_code_"
Hashes = dict[Path, str]
"""A file and the user's modules that it imports, each with its SHA-256."""


@dataclass(frozen=True)
class Definition:
    """Something that a user has registered."""

    value: object
    shapes_runs: bool
    """True of a task and of a part of a model. A study only reads a run."""
    file: Path | None
    hashes: Hashes
    mark: str
    """Random if the files do not say all: it is from a notebook's cell, made in a function, or registered again."""
    text: str
    """The SHA-256 of a class's methods and constants."""

    @property
    def is_from_code_file(self) -> bool:
        return _module_of(self.value).startswith(MODULE_PREFIX)


_CODE_FILES: dict[Path, Hashes] = {}
_DEFINITIONS: dict[tuple[type | None, str], Definition] = {}


def run_file(path: Path) -> None:
    """Run a user's file as a module of its own, with the modules that it imports as they are now."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give code= a Python file.")
    file, source = path.resolve(), path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    _unload_if_edited(file)
    module = importlib.util.module_from_spec(ModuleSpec(MODULE_PREFIX + digest[:12], None, origin=str(file)))
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    # The very bytes that were hashed are run: cached bytecode can outlive an edit made within the same second.
    exec(compile(source, str(path), "exec"), vars(module))
    _CODE_FILES.pop(file, None)  # They stay in the order in which they last ran.
    _CODE_FILES[file] = _hashes(file) | {file: digest}


def note_definition(value: object, shapes_runs: bool) -> None:
    """Remember where something that is being registered comes from. It replaces whatever had its name."""
    name = getattr(sys.modules.get(_module_of(value)), "__file__", None)
    file = Path(name).resolve() if name and Path(name).is_file() else None
    if file and _is_inside(file, OUR_PACKAGES):
        return
    key, hashes = _kind_and_name(value), _hashes(file) if file else {}
    earlier = _DEFINITIONS.get(key)
    is_repeated = earlier is not None and earlier.hashes == hashes
    is_local = "<locals>" in getattr(value, "__qualname__", "")
    files_say_all = _module_of(value).startswith(MODULE_PREFIX) or (file and not is_repeated and not is_local)
    mark = "" if files_say_all else secrets.token_hex()
    _DEFINITIONS[key] = Definition(value, shapes_runs, file, hashes, mark, _hash_of_text(value))
    if earlier and earlier.file and all(other.file != earlier.file for other in _DEFINITIONS.values()):
        _CODE_FILES.pop(earlier.file, None)  # Another file has taken its place.


def file_hashes(used: Collection[str] = ()) -> list[str]:
    """What a run keeps: the hashes of each `code=` file, and of any other that registers a task or a model.

    Of a notebook's tasks and models, it keeps only those whose names are `used`.
    """
    shaping = {key: definition for key, definition in _DEFINITIONS.items() if definition.shapes_runs}
    of_cells = [each.text for (_, name), each in shaping.items() if name in used and not each.file]
    return _digests([*_CODE_FILES.values(), *(each.hashes for each in shaping.values())]) + sorted(of_cells)


def absent(hashes: Iterable[str]) -> set[str]:
    """Those of these files that are not at work: never run, or edited or replaced since."""
    return set(hashes) - {*_digests(_all_hashes()), *(definition.text for definition in _DEFINITIONS.values())}


def identity() -> list[str]:
    """Changes whenever the user's tasks or models may have. Every table depends on it."""
    shaping = [definition for definition in _DEFINITIONS.values() if definition.shapes_runs]
    return [*_digests(_CODE_FILES.values()), *_identity_of(shaping)]


def identity_of_studies() -> list[str]:
    """Changes whenever the user's studies may have. Only their own tables depend on it."""
    return _identity_of([definition for definition in _DEFINITIONS.values() if not definition.shapes_runs])


def has_live_studies() -> bool:
    """Whether a study comes from a script or a notebook, whose variables it may read, and which no hash can see."""
    return any(not each.shapes_runs and not each.is_from_code_file for each in _DEFINITIONS.values())


def code_files() -> list[Path]:
    """The `code=` files that have been run, in their order."""
    return list(_CODE_FILES)


def edited_files() -> list[Path]:
    """The files that are no longer as they were when this process ran them."""
    return [file for hashes in _all_hashes() for file, digest in hashes.items() if _hash(file) != digest]


def forget() -> None:
    _CODE_FILES.clear()
    _DEFINITIONS.clear()


def _all_hashes() -> list[Hashes]:
    return [*_CODE_FILES.values(), *(definition.hashes for definition in _DEFINITIONS.values())]


def _digests(several: Iterable[Hashes]) -> list[str]:
    return sorted({digest for hashes in several for digest in hashes.values()})


def _identity_of(definitions: list[Definition]) -> list[str]:
    """A module may have been reloaded without anything being registered again, so the files are read anew too."""
    then = _digests(definition.hashes for definition in definitions)
    now = sorted({_hash(file) for definition in definitions for file in definition.hashes})
    return [*then, *now, *(definition.mark for definition in definitions if definition.mark)]


def _module_of(value: object) -> str:
    return getattr(value, "__module__", None) or ""


def _kind_and_name(value: object) -> tuple[type | None, str]:
    """A task and a block may share a name, so a class is also known by the class of ours that it extends."""
    if not isinstance(value, type):
        return None, getattr(value, "__name__", repr(value))
    kind = next((base for base in value.__mro__ if base.__module__.startswith("toylab.")), None)
    return kind, vars(value).get("name") or value.__name__.lower()


def _unload_if_edited(code_file: Path) -> None:
    """Python imports a module once. If one of a file's has been edited since, have them all imported again."""
    now, known = _hashes(code_file), _CODE_FILES.get(code_file, {})
    del now[code_file]
    began = psutil.Process().create_time()
    edited = [file for file in now if (known[file] != now[file] if file in known else file.stat().st_mtime > began)]
    if not edited:
        return
    for file in edited:  # Bytecode is checked only by the second and the size of its source.
        Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
    for name, module in list(sys.modules.items()):
        location = getattr(module, "__dict__", {}).get("__file__")
        if location and name != "__main__" and Path(location).resolve() in now:
            del sys.modules[name]
    importlib.invalidate_caches()


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else ""


def _hash_of_text(value: object) -> str:
    """Comments and layout do not count, so a class that is moved into a file stays the same."""
    parts = []
    classes = [base for base in getattr(value, "__mro__", ()) if base.__module__ == _module_of(value)]
    for name, member in (pair for base in classes for pair in sorted(vars(base).items())):
        if isinstance(member, int | float | str) and not name.startswith("__"):
            parts.append(f"{name} = {member!r}")
        elif inspect.isfunction(member):
            with suppress(OSError, SyntaxError):  # Python keeps no source of what `exec` was given.
                parts.append(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(member)))))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _hashes(file: Path) -> Hashes:
    files = [file]
    for each in files:  # The list grows as it is read.
        files += [imported for imported in dict.fromkeys(_imported_by(each)) if imported not in files]
    return {each: _hash(each) for each in files}


def _imported_by(file: Path) -> Iterator[Path]:
    """The user's modules that its `import` statements name, also inside functions."""
    for level, name in _imports(file.read_bytes()):
        parts = name.split(".")
        for folder in [file.parents[level - 1]] if level else _folders_with(parts[0]):
            for depth in range(1, len(parts) + 1):
                stem = folder.joinpath(*parts[:depth])
                for candidate in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                    if candidate.is_file():
                        yield candidate.resolve()


@cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """Each imported name, after the number of dots in front of it."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Running it says what is wrong, with the file's name.
        return []
    found = [(0, alias.name) for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            found += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
    return found


def _folders_with(name: str) -> list[Path]:
    """Where Python finds a top-level module or package of the user's. Nothing is imported for this."""
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        return []
    locations = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    folders = [Path(str(location)).resolve().parent for location in locations]
    return [folder for folder in folders if _is_the_users(folder, name)]


@cache
def _is_the_users(folder: Path, module: str) -> bool:
    """It is not if it is ours or Python's, or if pip installed it, in whichever folder."""
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    if folder / module in OUR_PACKAGES or _is_inside(folder, (Path(each).resolve() for each in libraries)):
        return False
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return not any(line.startswith((f"{module}/", f"{module}.py,")) for text in records for line in text.splitlines())


def _is_inside(file: Path, folders: Iterable[Path]) -> bool:
    return any(file.is_relative_to(folder) for folder in folders)
