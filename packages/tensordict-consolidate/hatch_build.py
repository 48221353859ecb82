"""Pins the siblings of a wheel to its own sources. Each package has a copy, for its sdist."""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PinSiblings(BuildHookInterface):
    """PyPI refuses a version with a local label, so no package there can meet such a pin."""

    def initialize(self, version: str, build_data: dict[str, list[str]]) -> None:
        """Add the pins, unless the install is editable and so follows the checkout."""
        if version != "editable":
            label = self.metadata.version.partition("+")[2]
            for each in self.metadata.core.dependencies:
                if each.startswith("tensordict-"):
                    build_data["dependencies"].append(f"{each}+{label}")
