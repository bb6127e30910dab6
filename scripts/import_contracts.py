"""Contract types that import-linter lacks. pyproject.toml registers and configures them."""

import sys
from graphlib import CycleError, TopologicalSorter
from typing import Any

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class AcyclicModulesContract(Contract):
    """Forbid import cycles between modules.

    The built-in `acyclic_siblings` ignores imports between a package's `__init__.py` and its
    descendants, and so misses a cycle through that file.
    """

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        importers_by_module = {
            module: sorted(graph.find_modules_that_directly_import(module)) for module in sorted(graph.modules)
        }
        try:
            TopologicalSorter(importers_by_module).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(f"Import cycle: {' -> '.join(check.metadata['cycle'])}")


class StandardLibraryOnlyContract(Contract):
    """Allow the modules of `package` to import only each other and the standard library."""

    package = fields.StringField()

    def check(self, graph: ImportGraph, verbose: bool, **kwargs: Any) -> ContractCheck:
        package_modules = {str(self.package), *graph.find_descendants(str(self.package))}
        illegal_imports = sorted(
            (importer, imported)
            for importer in package_modules
            for imported in graph.find_modules_directly_imported_by(importer)
            if imported not in package_modules and imported not in sys.stdlib_module_names
        )
        return ContractCheck(kept=not illegal_imports, metadata={"illegal_imports": illegal_imports})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for importer, imported in check.metadata["illegal_imports"]:
            output.print_error(f"{importer} imports {imported}, which is not in the standard library.")
