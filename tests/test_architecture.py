"""Holds the source to what `docs/architecture.rst` says. `lint-imports` holds its layers."""

import ast
import re
from pathlib import Path

import pytest
from django.db import connection

import django_zmsched

ROOT = Path(django_zmsched.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in ROOT.rglob("*.py")
}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}


def files_with(test, *, but=()):
    return {
        name
        for name, tree in TREES.items()
        if not name.startswith(but) and any(map(test, ast.walk(tree)))
    }


def is_on_a_connection(node):
    owner = ast.unparse(node.value) if isinstance(node, ast.Attribute) else ""
    return bool(re.search(r"(connection|connection\(\)\)?|\bown|callers)$", owner))


def test_only_the_lifecycle_and_the_engines_change_the_state_of_a_job():
    def changes_state(node):
        match node:
            case ast.Attribute(attr="state" | "stage", ctx=ast.Store()):
                return ast.unparse(node.value) not in ("self", "batch")
            case ast.Call(func=ast.Attribute(attr="update")):
                given = {each.arg: ast.unparse(each.value) for each in node.keywords}
                of_jobs = "'(pending|running|published|done|dead|cancelled)'"
                return "stage" in given or re.fullmatch(of_jobs, given.get("state", ""))
            case ast.Constant(value=str(text)):
                return re.search(r"(SET\s+|^)(state|stage) = ('\w+',|CASE|'ready')", text)

    found = files_with(changes_state)
    assert {name for name in found if not name.startswith("store/engines/")} == {
        "store/jobs/lifecycle.py"
    }
    assert {"store/engines/portable.py", "store/engines/postgres/stages.py"} <= found


def test_only_the_vendors_and_the_schema_ask_which_database_it_is():
    def asks(node):
        named = isinstance(node, ast.Name) and node.id in ("PostgreSQL", "MySQL", "SQLite")
        return named or (is_on_a_connection(node) and node.attr == "vendor")

    assert files_with(asks, but="store/vendors/") == {
        "store/engines/__init__.py",
        "models/schema.py",
        "migrations/_online.py",
    }


def test_only_compat_and_the_vendors_look_inside_a_connection():
    #: What Django documents, and what every database backend has to provide.
    interface = {
        *("alias", "vendor", "display_name", "settings_dict", "timezone", "features", "ops"),
        *("introspection", "cursor", "ensure_connection", "is_usable", "close", "execute_wrapper"),
        *("on_commit", "set_rollback", "savepoint", "savepoint_commit", "savepoint_rollback"),
    }
    inner = {*dir(connection._connections["default"]), "pool"} - interface - {"connect"}

    def looks_inside(node):
        return is_on_a_connection(node) and node.attr in inner

    assert files_with(looks_inside, but=("store/vendors/", "migrations/")) == {"compat.py"}


def test_private_names_of_other_libraries_are_in_three_files():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    ours = {
        getattr(node, "name", None) or getattr(node, "attr", None) or node.id
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        or (isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store))
    }
    documented = {
        "_meta",
        "_default_manager",
        "_getframe",
        "_fields",
        "_make",
        "_replace",
        "_asdict",
    }

    def is_foreign(node):
        name = node.attr if isinstance(node, ast.Attribute) else ""
        return re.match("_[a-z]", name) and name not in ours and name not in documented

    allowed = {"compat.py", "contrib/celery/internals.py", "execution/workflows/internals.py"}
    assert {"compat.py"} <= files_with(is_foreign) <= allowed


def test_one_attribute_of_ours_is_set_on_a_connection():
    def sets_attribute(node):
        return is_on_a_connection(node) and isinstance(node.ctx, ast.Store)

    assert files_with(sets_attribute, but="compat.py") == {"store/vendors/state.py"}


def test_the_stored_options_are_read_and_written_in_one_place():
    def codes_them(node):
        is_coding = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("payloads.")
        return is_coding and re.search("options_json|'options'", ast.unparse(node))

    assert files_with(codes_them) == {"declare/stored_options.py"}


@pytest.mark.parametrize("adapter", ["contrib/celery/", "backend/"])
def test_an_adapter_extends_the_core_through_its_interface_alone(adapter):
    core = {
        node.name
        for name, tree in TREES.items()
        if not name.startswith(("contrib/", "backend/"))
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    bases = {
        ast.unparse(base)
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if name.startswith(adapter) and isinstance(node, ast.ClassDef)
        for base in node.bases
    }
    assert bases & core == {"Adapter", "DeclaredJob"}


def test_no_two_public_classes_share_a_name():
    names = [
        node.name
        for name, tree in TREES.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and "migrations/" not in name
    ]
    assert {name for name in names if names.count(name) > 1} == {"Command"}


def test_every_file_that_the_contributors_pages_name_exists():
    pages = [ROOT.parent / "docs/architecture.rst", ROOT.parent / "CONTRIBUTING.rst"]
    named = {each for page in pages for each in re.findall(r"``([\w/]+\.py)``", page.read_text())}
    tests = [f"/{each.relative_to(ROOT.parent)}" for each in ROOT.parent.glob("tests/**/*.py")]
    paths = [*(f"/{name}" for name in SOURCES), *tests]
    assert named and {n for n in named if not any(p.endswith(f"/{n}") for p in paths)} == set()
