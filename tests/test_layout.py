"""No module imports a higher layer, and only the CLI reads the command-line arguments."""

import ast

from support import ROOT

PACKAGE = ROOT / "keras_mcvsvm"
LAYERS = [
    {"formatting", "limits", "paths", "progress", "registration", "validation", "version"}
    | {"ops", "losses", "layers", "metrics", "migrations.manifests", "migrations.loss_functions"}
    | {"migrations.training_index"},
    {"data", "applications", "linear", "head_conversion", "optimizers", "distribute"},
    {"inference", "runs"},
    {"training", "export"},
    {"search", "evaluation", "migrations"},
    {"commands"},
    {"cli", "tuning", "__init__", "__main__"},
]
LAYER_INDICES = {name: index for index, names in enumerate(LAYERS) for name in names}


def find_component(parts):
    """Returns the longest prefix of a dotted name that `LAYERS` lists, or None."""
    prefixes = (".".join(parts[:2]), ".".join(parts[:1]))
    return next((prefix for prefix in prefixes if prefix in LAYER_INDICES), None)


def iter_imported_components(source):
    """Yields the components of the package that `source` imports, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "Relative imports would escape this check."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, *parts in (name.split(".") for name in names):
            if package == "keras_mcvsvm":
                yield find_component(parts) or "__init__"


def test_no_module_imports_a_higher_layer():
    imports = set()
    for file in PACKAGE.rglob("*.py"):
        importer = find_component(file.relative_to(PACKAGE).with_suffix("").parts)
        assert importer, f"Add {file} to LAYERS."
        source = file.read_text(encoding="utf-8")
        imports |= {(importer, imported) for imported in iter_imported_components(source)}
    assert {("commands", "training"), ("runs", "migrations.manifests")} <= imports
    assert {(a, b) for a, b in imports if LAYER_INDICES[b] > LAYER_INDICES[a]} == set()


def test_only_cli_reads_argv():
    readers = [file for file in PACKAGE.rglob("*.py") if "argv" in file.read_text(encoding="utf-8")]
    assert readers == [PACKAGE / "cli" / "__init__.py"]
