"""Two kinds of contract for `lint-imports`, which pyproject.toml configures."""

from graphlib import CycleError, TopologicalSorter

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class _ListsFaults(Contract):
    def render_broken_contract(self, check: ContractCheck) -> None:
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class NoCycles(_ListsFaults):
    """import-linter's own check compares siblings only, and so misses a cycle through a package's `__init__.py`."""

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        def is_python(importer: str, imported: str) -> bool:
            # The extension `welter._core` is no part of the graph, so an import of it counts as one of `welter`.
            lines = (each["line_contents"] for each in graph.get_import_details(importer=importer, imported=imported))
            return not all(
                line == "from welter import _core" or line.startswith("from welter._core ") for line in lines
            )

        imports = {
            module: [each for each in graph.find_modules_directly_imported_by(module) if is_python(module, each)]
            for module in graph.modules
        }
        try:
            TopologicalSorter(imports).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"faults": [" -> ".join(reversed(error.args[1]))]})
        return ContractCheck(kept=True)


class PrivateModules(_ListsFaults):
    """A module of `package` whose name starts with an underscore is imported only from within that package."""

    package = fields.StringField()

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        faults = [
            f"{importer} -> {module}"
            for module in sorted(graph.find_children(self.package))
            if module.startswith(f"{self.package}._")
            for importer in graph.find_modules_that_directly_import(module)
            if not f"{importer}.".startswith(f"{self.package}.")
        ]
        return ContractCheck(kept=not faults, metadata={"faults": faults})
