"""Running the code of a user's correction, and recording the Python files that this code consists of."""

import ast
import importlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import ClassVar
from weakref import WeakKeyDictionary

import xxhash

from sbg.core.digests import digest, digest_bytes
from sbg.core.errors import UserError
from sbg.metrics.scorer import is_built_in

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_OTHER_FOLDERS = {Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1]}


class UserCode:
    """The file of a class, and the local modules that it imports. Installed packages do not count.

    Attributes:
        files: The digest of each file, taken when the file was imported. It is empty for a class that has no
            file, such as a class in a notebook.
        file: The file that defines the class, or None.
    """

    _by_class: ClassVar[WeakKeyDictionary[type, "UserCode"]] = WeakKeyDictionary()

    def __init__(self, file: Path | None, is_script: bool = False) -> None:
        self.files: dict[Path, str] = {}
        self.file, self._is_script = file, is_script
        self._modules: dict[str, ModuleType] = {}
        self._search_path = [str(file.parent)] if file and is_script else []
        self._imports: set[str] = set()
        if file:
            self._add(file, None)

    @classmethod
    def of(cls, kind: type) -> "UserCode":
        """Return the code of the class `kind`. The first call reads its files."""
        if kind not in cls._by_class:
            code = cls._by_class[kind] = cls(_file_of(sys.modules.get(kind.__module__)))
            if code.file:
                code._add(code.file, sys.modules[kind.__module__].__package__)
                code._add_imported()
        return cls._by_class[kind]

    @classmethod
    def load_script(cls, path: Path) -> ModuleType:
        """Run a file as Python runs a script, but not as `__main__`, and return its module.

        The script can import the other modules in its folder.
        """
        if not path.is_file():
            raise UserError(f"{path}: no such file; give --method the path of a Python file")
        code = cls(script := path.resolve(), is_script=True)
        module = ModuleType(f"sbg_method_{xxhash.xxh32_hexdigest(bytes(script))}")
        module.__file__, code._modules[module.__name__] = str(script), module
        try:
            compiled = compile(path.read_bytes(), script, "exec")
        except SyntaxError as error:
            raise UserError(f"{path}, line {error.lineno}: {error.msg}; fix the file") from None
        importlib.invalidate_caches()
        with code.running():
            exec(compiled, vars(module))
        for kind in vars(module).values():
            if isinstance(kind, type) and kind.__module__ in code._modules:
                cls._by_class[kind] = code
        return module

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the code run within the block, and then record the modules that it has imported.

        A script's modules are in `sys.modules` only within the block, because two scripts may each have a
        different module called `helper`.
        """
        if not self._is_script or self._modules.keys() <= sys.modules.keys():
            yield
            self._add_imported()
            return
        search_path, writes_no_bytecode, loaded = list(sys.path), sys.dont_write_bytecode, set(sys.modules)
        sys.path[:0] = self._search_path
        sys.modules.update(self._modules)
        # Python's bytecode cache misses an edit that keeps the file's size and falls in the same second.
        sys.dont_write_bytecode = True
        try:
            yield
        finally:
            added = sys.modules.keys() - loaded
            own = [name for name in added if name in self._modules or _is_local(sys.modules[name])]
            self._imports.update(own)
            self._add_imported()
            self._modules = {name: sys.modules.pop(name) for name in own}
            self._search_path += [
                place for place in sys.path if place not in (*search_path, *self._search_path)
            ]
            sys.path[:], sys.dont_write_bytecode = search_path, writes_no_bytecode

    def _add(self, file: Path, package: str | None) -> None:
        if file not in self.files:
            self.files[file] = digest_file(file)
        for node in ast.walk(_parse_code(file) or ast.Pass()):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._imports.update(_imported_names(node, package))

    def _add_imported(self) -> None:
        """Add the local modules that the files import. An import inside a function counts once it has run."""
        while loaded := self._imports & sys.modules.keys():
            self._imports -= loaded
            for module in (sys.modules[name] for name in loaded):
                if (file := _file_of(module)) and file not in self.files and _is_local(module):
                    self._add(file, module.__package__)


def running_code_of(kind: type) -> AbstractContextManager[None]:
    """Return the context in which the methods of the class `kind` are called."""
    return nullcontext() if is_built_in(kind) else UserCode.of(kind).running()


def digest_file(path: Path) -> str:
    """Return a digest of a file, or of all files in a folder. In Python code, only the statements count."""
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.is_file() and file.suffix != ".pyc")
        return digest([[file.relative_to(path).as_posix(), digest_file(file)] for file in files])
    tree = _parse_code(path)
    return digest_bytes(path) if tree is None else xxhash.xxh3_64_hexdigest(ast.unparse(tree).encode())


def _parse_code(path: Path) -> ast.Module | None:
    """Parse a Python file without its docstrings. Return None for other files, and after a syntax error."""
    with suppress(SyntaxError, ValueError):
        if path.suffix == ".py":
            tree = ast.parse(path.read_bytes())
            for node in ast.walk(tree):
                if isinstance(body := getattr(node, "body", None), list):
                    body[:] = [line for line in body if not _is_without_effect(line)]
            return tree
    return None


def _is_without_effect(line: ast.AST) -> bool:
    return isinstance(line, ast.Pass) or (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))


def _imported_names(node: ast.Import | ast.ImportFrom, package: str | None) -> Iterator[str]:
    """Yield the names of the modules that an import statement may load, and of their packages."""
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        if node.level and not package:
            return
        parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        names = [f"{parent}.{name}" for name in names]
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _file_of(module: object) -> Path | None:
    name = getattr(module, "__dict__", {}).get("__file__")
    return Path(name).resolve() if isinstance(name, str) and Path(name).is_file() else None


def _is_local(module: object) -> bool:
    """Return whether a module is the user's. A package without `__init__.py` is judged by its folders."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [file] if (file := _file_of(module)) else getattr(spec, "submodule_search_locations", None) or ()
    paths = (Path(place).resolve() for place in places)
    return any(
        _LIBRARY_FOLDERS.isdisjoint(path.parts) and _OTHER_FOLDERS.isdisjoint(path.parents) for path in paths
    )
