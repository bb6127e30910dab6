"""The import-linter contract types of scripts/import_contracts.py."""

import pytest
from grimp import ImportGraph

from scripts.import_contracts import AcyclicModulesContract, StandardLibraryOnlyContract


def check_contract(contract_type, imports, **options):
    graph = ImportGraph()
    graph.add_module("app.core")
    for importer, imported in imports:
        graph.add_import(importer=importer, imported=imported)
    return contract_type("contract", {}, options).check(graph, verbose=False)


def test_cycle_through_package_init_is_reported():
    imports = [("app.core", "app.core.a"), ("app.core.a", "app.core.b")]
    assert check_contract(AcyclicModulesContract, imports).kept
    check = check_contract(AcyclicModulesContract, [*imports, ("app.core.b", "app.core")])
    assert not check.kept
    assert check.metadata["cycle"] == ["app.core", "app.core.a", "app.core.b", "app.core"]


@pytest.mark.parametrize("importer", ["app.core", "app.core.a"])
@pytest.mark.parametrize(
    ("imported", "is_allowed"), [("json", True), ("app.core.b", True), ("redis", False), ("app.web", False)]
)
def test_only_standard_library_and_own_modules_are_allowed(importer, imported, is_allowed):
    assert check_contract(StandardLibraryOnlyContract, [(importer, imported)], package="app.core").kept == is_allowed
