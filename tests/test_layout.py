"""The layered import order that docs/contributing.md specifies."""

import ast
import sys
from pathlib import Path

import pytest

PACKAGE_DIRECTORY = Path(__file__).parents[1] / "pseudodiff"
SOURCE_FILES = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
# A component is a top-level module or subpackage. It may import only the components of later layers.
UTILITY_LAYERS = [
    {"_options"},
    {"_devices", "_files", "_kinetics", "_logs", "_memory", "_precision", "_progress"},
    {"_errors"},
]
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"_report"},
    {"pl", "tl", "pp", "get", "datasets", "training"},
    {"_inference", "_expression", "simulation"},
    {"_results"},
    {"_io"},
    {"_input", "_stats"},
    {"_models"},
    {"_preprocessing"},
    *UTILITY_LAYERS,
]
LAYER_INDEX = {component: index for index, layer in enumerate(LAYERS) for component in layer}
SIMULATION_IMPORTERS = {"__init__", "cli", "datasets", "training", "simulation"}
TENSOR_COMPONENTS = {"_models", "_preprocessing", "simulation", "training"}.union(*UTILITY_LAYERS)
TENSOR_LIBRARIES = {"torch", "numpy", "scipy", "safetensors", "tqdm", *sys.stdlib_module_names}
# These import other libraries inside functions: to read a user's AnnData, and to query the available memory.
FILES_WITH_LAZY_DEPENDENCIES = ("train.py", "_memory.py")


def get_component(file):
    return file.relative_to(PACKAGE_DIRECTORY).parts[0].removesuffix(".py")


def iter_imports(node, *, include_lazy):
    """Yield the dotted names that are imported at run time. `include_lazy` adds the imports inside functions."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, "imports must be absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif include_lazy or not isinstance(node, ast.FunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from iter_imports(child, include_lazy=include_lazy)


def find_dependencies(file, *, include_lazy):
    """Return the other components and the external libraries that `file` imports."""
    names = [name.split(".") for name in iter_imports(ast.parse(file.read_text()), include_lazy=include_lazy)]
    components = {name[1] for name in names if name[0] == "pseudodiff" and name[1:] not in ([], ["__version__"])}
    libraries = {name[0] for name in names}
    return components - {get_component(file)}, libraries - {"pseudodiff"}


def is_import_allowed(importer, imported):
    if imported == "simulation" and importer not in SIMULATION_IMPORTERS:
        return False
    return LAYER_INDEX[imported] > LAYER_INDEX[importer]


def test_components_import_only_later_layers():
    violations = [
        f"{file.relative_to(PACKAGE_DIRECTORY)} imports {component}"
        for file in SOURCE_FILES
        for component in find_dependencies(file, include_lazy=True)[0]
        if not is_import_allowed(get_component(file), component)
    ]
    assert violations == []


@pytest.mark.parametrize("component", sorted(TENSOR_COMPONENTS))
def test_tensor_components_import_only_tensor_libraries(component):
    for file in (file for file in SOURCE_FILES if get_component(file) == component):
        components, libraries = find_dependencies(file, include_lazy=file.name not in FILES_WITH_LAZY_DEPENDENCIES)
        assert components <= TENSOR_COMPONENTS, file
        assert libraries <= TENSOR_LIBRARIES, file
